// All of Colligo's cryptography, which is OpenSSL's. The library is initialised on first use.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "util/bytes.hpp"

struct ssl_st;

namespace colligo::control {

/// Derives a token for `purpose` from `secret`: their HMAC-SHA-256, in hexadecimal. It reveals nothing about `secret`.
std::string derive_token(std::string_view secret, std::string_view purpose);

/// One end of a TLS 1.3 connection on a socket that it does not own. There are no certificates: each end proves that it
/// has a pre-shared key. An ephemeral X25519 exchange goes into the traffic keys too, so a listener cannot decrypt even
/// if it knows that key. The cipher is AES-128-GCM.
///
/// OpenSSL reads and writes this object's buffers, not the socket, so that one system call moves many records. No
/// method blocks or raises SIGPIPE. Not thread-safe.
class TlsStream {
 public:
  enum class Role : std::uint8_t { client, server };

  enum class Status : std::uint8_t {
    pending,  ///< Call `handshake` again when the socket is readable.
    done,
    rejected,     ///< The peer has sent an alert, as a server does if the keys differ.
    invalid,      ///< The peer has broken the protocol, or has not proved that it has the key.
    closed,       ///< The connection has ended. errno says why, or is 0.
    unavailable,  ///< OpenSSL cannot be initialised, or the exiting process has shut it down.
  };

  /// RFC 8446, section 5.5, allows AES-GCM 2^24.5 records for each key, which a long job exceeds.
  static constexpr std::size_t default_records_per_key = 1 << 23;

  /// The pre-shared key is the HMAC-SHA-256 of `context` under `secret`.
  TlsStream(int socket, Role role, std::string_view secret, std::string_view context,
            std::size_t records_per_key = default_records_per_key);
  TlsStream(const TlsStream&) = delete;
  TlsStream& operator=(const TlsStream&) = delete;
  ~TlsStream();

  /// Starts a client's handshake, and reads nothing, so that the caller can first read what precedes TLS.
  void send_client_hello();
  /// Advances the handshake. The client's last message leaves with its first `send`.
  Status handshake();
  /// On a server: whether a ClientHello has been made with the key. It may be a recording.
  bool has_accepted_key() const;

  /// Lets `recv` take more from the socket than the record that it needs. Until then, it takes a few KiB in all, and
  /// what follows that record stays in the kernel, where a poll sees it.
  void enable_read_ahead() { reads_ahead_ = true; }

  /// As in `Socket`.
  ssize_t send(ConstBytes head, ConstBytes body);
  ssize_t recv(Bytes into);
  bool must_resend_same_bytes() const { return encrypted_unsent_ > 0; }

 private:
  friend struct TlsCallbacks;

  std::size_t encrypt_batch(ConstBytes head, ConstBytes body);
  void encrypt_record(ConstBytes plaintext);
  bool flush();
  bool fill(std::size_t wanted);

  int socket_;
  std::string key_;
  ssl_st* ssl_ = nullptr;

  std::vector<std::byte> output_;     // Records for the socket.
  std::size_t flushed_ = 0;           // Of `output_`.
  std::size_t encrypted_unsent_ = 0;  // The bytes that are encrypted, but that `send` has yet to count as sent.
  std::size_t records_ = 0;           // Encrypted so far.
  std::size_t records_per_key_;
  int send_error_ = 0;

  Scratch input_;
  ConstBytes unread_;             // The part of `input_` that OpenSSL has yet to take.
  std::size_t budget_ = 4096;     // What may still be taken from the socket before `enable_read_ahead`.
  std::size_t read_size_ = 4096;  // What is asked of the socket after that.
  bool reads_ahead_ = false;
  bool drained_ = false;           // The socket is known to be empty, so it is not asked.
  bool starved_ = false;           // OpenSSL's last call stopped for lack of input.
  std::optional<int> recv_error_;  // Once the input has ended: an errno value, or 0 for the end of file.
};

}  // namespace colligo::control
