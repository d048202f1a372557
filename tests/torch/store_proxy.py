"""Counts the requests that reach torch's TCPStore, as a proxy on loopback that reads its protocol."""

import contextlib
import socket
import struct
import threading
from typing import BinaryIO

# What follows each request's first byte: a word of 32 or 64 bits, a string, or a list of strings.
_ARGUMENTS = {0: "4", 1: "ss", 2: "sss", 3: "s", 4: "s8", 5: "l", 6: "l", 10: "l", 12: "", 13: "4"}


class StoreProxy:
    """Forwards connections from `port` to the store, and lists the first key of each request, or "", in `keys`."""

    def __init__(self, store_port: int) -> None:
        self.keys: list[str] = []
        self._store_port = store_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            client = self._listener.accept()[0]
            server = socket.create_connection(("127.0.0.1", self._store_port))
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pass_requests, args=(client, server), daemon=True).start()
            threading.Thread(target=_pass_replies, args=(server, client), daemon=True).start()

    def _pass_requests(self, client: socket.socket, server: socket.socket) -> None:
        with contextlib.suppress(OSError), client.makefile("rb") as stream:
            while request := stream.read(1):
                strings: list[bytes] = []
                request += b"".join(_read(stream, kind, strings) for kind in _ARGUMENTS[request[0]])
                self.keys.append(strings[0].decode() if strings else "")
                server.sendall(request)


def _read(stream: BinaryIO, kind: str, strings: list[bytes]) -> bytes:
    """Returns the bytes of one argument, and adds the strings in it to `strings`."""
    if kind.isdigit():
        return stream.read(int(kind))
    head = stream.read(8)
    [count] = struct.unpack("Q", head)
    if kind == "l":
        return head + b"".join(_read(stream, "s", strings) for _ in range(count))
    strings.append(stream.read(count))
    return head + strings[-1]


def _pass_replies(server: socket.socket, client: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while reply := server.recv(1 << 16):
            client.sendall(reply)
        client.shutdown(socket.SHUT_RDWR)
