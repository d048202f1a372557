// The handshake that opens each of Colligo's connections: both ends prove that they know a secret, without sending it.
//
//   client   hello      "colligo" and the protocol's version; then TLS's ClientHello
//   server   greeting   the same, and a digest of `HandshakeConfig::place`  (sent without awaiting the hello)
//                       then TLS's ServerHello to Finished
//   client   claim      TLS's Finished; then, encrypted, a note in which the client identifies itself
//   server   decision   one byte, encrypted
//
// The hello and the greeting are in the clear, so that a client can say what it has reached by mistake. TLS's key is
// derived from the secret and the place. The ClientHello proves that key, so a client that lacks it gets nothing
// against which to test guesses. Nothing beyond the decision is read.
//
// A Unix socket between one user's processes needs no TLS, so such a job never initialises OpenSSL. There the claim
// starts with a digest of the secret, which keeps that user's jobs apart.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>

#include "control/tls_stream.hpp"

namespace colligo::control {

/// What both ends must agree on.
struct HandshakeConfig {
  /// Which parts of the server's socket address the key depends on. This keeps a process that listens elsewhere from
  /// relaying the connection. It also fails under address translation, so it suits only addresses that the server has
  /// announced itself.
  enum class Binding : std::uint8_t { none, port, address_and_port };

  std::string place;  ///< The server's identity, such as its job and rank. Not secret.
  std::string secret;
  Binding binding = Binding::none;
};

inline constexpr std::size_t max_note_bytes = 255;

/// The client's side, on a connected non-blocking socket.
class ClientHandshake {
 public:
  /// Each failure converts to a std::error_code, whose message explains it.
  enum class Outcome : std::uint8_t {
    pending,  ///< Call `advance` again when the socket is readable.
    admitted,
    later,      ///< The server knows the secret, but asks this client to retry later.
    refused,    ///< The secrets differ.
    elsewhere,  ///< The server is Colligo's, but has a different `place`.
    other_version,
    foreign,    ///< The server is some other program.
    impostor,   ///< The server replied without a valid proof of the secret.
    exhausted,  ///< The server has run out of descriptors.
    closed,     ///< The connection ended, and `error()` may say why.
    no_tls,     ///< OpenSSL does not work in this process.
    // Only a `Connector` reports these two.
    evicted,     ///< The right server closed the connection after its greeting.
    other_user,  ///< The server, on a Unix socket, belongs to another user.
  };

  /// Sends the hello. `handshake_config` must outlive this object.
  ClientHandshake(int socket, const HandshakeConfig& handshake_config, std::string_view note);

  Outcome advance();
  /// Whether the greeting has named the expected `place`. From then on, the server may admit this client.
  bool greeted() const { return stage_ != Stage::greeting; }
  std::error_code error() const { return {error_, std::generic_category()}; }

  /// Once admitted: what encrypts the rest of the connection, for `Socket::use_tls`. Null on a Unix socket.
  std::unique_ptr<TlsStream> take_tls() { return std::move(tls_); }

 private:
  enum class Stage : std::uint8_t { greeting, tls, decision };

  Outcome read_greeting();
  Outcome run_tls();
  Outcome read_decision();
  Outcome note_end();

  int socket_;
  const HandshakeConfig* handshake_config_;
  std::string note_;
  std::unique_ptr<TlsStream> tls_;
  Stage stage_ = Stage::greeting;
  std::string received_;
  int error_ = 0;
};

std::error_code make_error_code(ClientHandshake::Outcome outcome);

/// The server's side.
class ServerHandshake {
 public:
  enum class Outcome : std::uint8_t { pending, proved, failed };

  /// Sends the greeting. `handshake_config` must outlive this.
  ServerHandshake(int socket, const HandshakeConfig& handshake_config);
  /// Tells a client, in place of a greeting, that this process has run out of descriptors.
  static void report_exhaustion(int socket);

  Outcome advance();
  /// Whether the client has sent a complete hello, and so speaks this protocol.
  bool sent_hello() const;
  /// Whether the client has had a key exchange, for which it needs the secret or a recording of a real client.
  bool exchanged_keys() const { return tls_ && tls_->has_accepted_key(); }

  // Once `advance` has returned `proved`, read the client's `note`, and send the decision with `admit` or `defer`.
  std::string note() const;
  bool admit();  ///< Returns false if the connection has failed.
  void defer();

  /// After `admit`: as in `ClientHandshake`.
  std::unique_ptr<TlsStream> take_tls() { return std::move(tls_); }

 private:
  enum class Stage : std::uint8_t { hello, tls, claim };

  Outcome read_hello();
  Outcome run_tls();
  Outcome read_claim();

  int socket_;
  const HandshakeConfig* handshake_config_;
  std::unique_ptr<TlsStream> tls_;
  Stage stage_ = Stage::hello;
  std::string received_;
};

}  // namespace colligo::control

template <>
struct std::is_error_code_enum<colligo::control::ClientHandshake::Outcome> : std::true_type {};
