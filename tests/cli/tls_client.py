"""A client for Colligo's handshake that shares no code with it. Python's ssl has no pre-shared keys before 3.13."""

import ctypes
import hmac
import socket
from ctypes import CFUNCTYPE, c_char_p, c_int, c_long, c_uint, c_void_p

HELLO = b"colligo3"
GREETING_BYTES = 16
GET_NEGOTIATED_GROUP, X25519 = 134, 1034  # From OpenSSL's headers.

KeyCallback = CFUNCTYPE(c_uint, c_void_p, c_char_p, c_void_p, c_uint, c_void_p, c_uint)
libssl = ctypes.CDLL("libssl.so.3")
for name, result, *arguments in [
    ("TLS_client_method", c_void_p),
    ("SSL_CTX_new", c_void_p, c_void_p),
    ("SSL_new", c_void_p, c_void_p),
    ("SSL_set_fd", c_int, c_void_p, c_int),
    ("SSL_set_psk_client_callback", None, c_void_p, KeyCallback),
    ("SSL_connect", c_int, c_void_p),
    ("SSL_ctrl", c_long, c_void_p, c_int, c_long, c_void_p),
    ("SSL_get_current_cipher", c_void_p, c_void_p),
    ("SSL_CIPHER_get_name", c_char_p, c_void_p),
    ("SSL_read", c_int, c_void_p, c_void_p, c_int),
    ("SSL_write", c_int, c_void_p, c_char_p, c_int),
]:
    getattr(libssl, name).restype, getattr(libssl, name).argtypes = result, arguments


class TlsClient:
    """Runs the handshake with a store whose address the user chose. Has the `sendall` and `recv` of a socket."""

    def __init__(self, connection: socket.socket, token: bytes) -> None:
        key = hmac.digest(token, HELLO + b"store \0", "sha256")

        def offer_key(_ssl: int, _hint: bytes, identity: int, _room: int, secret: int, _secret_room: int) -> int:
            ctypes.memmove(identity, b"colligo\0", 8)
            ctypes.memmove(secret, key, len(key))
            return len(key)

        connection.setblocking(True)
        connection.sendall(HELLO)
        assert connection.recv(GREETING_BYTES, socket.MSG_WAITALL).startswith(HELLO)
        self._ssl = libssl.SSL_new(libssl.SSL_CTX_new(libssl.TLS_client_method()))
        self._callback = KeyCallback(offer_key)
        libssl.SSL_set_psk_client_callback(self._ssl, self._callback)
        libssl.SSL_set_fd(self._ssl, connection.fileno())
        self.admitted = False
        if libssl.SSL_connect(self._ssl) == 1:
            assert libssl.SSL_CIPHER_get_name(libssl.SSL_get_current_cipher(self._ssl)) == b"TLS_AES_128_GCM_SHA256"
            assert libssl.SSL_ctrl(self._ssl, GET_NEGOTIATED_GROUP, 0, None) == X25519
            self.sendall(b"\x05-1 me".ljust(256, b"\0"))
            self.admitted = self.recv(1) == b"+"

    def sendall(self, data: bytes) -> None:
        assert libssl.SSL_write(self._ssl, data, len(data)) == len(data)

    def recv(self, length: int) -> bytes:
        buffer = ctypes.create_string_buffer(length)
        count = libssl.SSL_read(self._ssl, buffer, length)
        return buffer.raw[: max(count, 0)]
