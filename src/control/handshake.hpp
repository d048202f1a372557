// The handshake that opens each of Colligo's connections: both ends prove that they know a secret, without sending it.
//
//   client   hello      "colligo" and the protocol's version
//   server   challenge  the same, a digest of `HandshakeConfig::place`, and a nonce  (sent without awaiting the hello)
//   client   answer     a nonce, a note in which the client identifies itself, and a proof
//   server   decision   one byte, and a proof
//
// A proof is the HMAC, under the secret, of all that came before it. The client proves first, so an unauthenticated
// client gets nothing against which to test guesses. Each part has a fixed length, and nothing beyond it is read.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <system_error>

namespace colligo::control {

/// What both ends must agree on.
struct HandshakeConfig {
  /// Which parts of the server's socket address the proofs cover. This keeps a process that listens elsewhere from
  /// relaying the handshake. It also fails under address translation, so it suits only addresses that the server has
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
    // Only a `Connector` reports these two.
    evicted,     ///< The right server closed the connection after this client's answer.
    other_user,  ///< The server, on a Unix socket, belongs to another user.
  };

  /// Sends the hello. `handshake_config` must outlive this object.
  ClientHandshake(int socket, const HandshakeConfig& handshake_config, std::string_view note);

  Outcome advance();
  /// Whether the challenge named the expected `place`, and this client has sent its answer.
  bool answered() const { return !transcript_.empty(); }
  std::error_code error() const { return {error_, std::generic_category()}; }

 private:
  Outcome answer();

  int socket_;
  const HandshakeConfig* handshake_config_;
  std::string note_;
  std::string received_;
  std::string transcript_;
  int error_ = 0;
};

std::error_code make_error_code(ClientHandshake::Outcome outcome);

/// The server's side.
class ServerHandshake {
 public:
  enum class Outcome : std::uint8_t { pending, proved, failed };

  /// Sends the challenge. `handshake_config` must outlive this.
  ServerHandshake(int socket, const HandshakeConfig& handshake_config);
  /// Tells a client, in place of a challenge, that this process has run out of descriptors.
  static void report_exhaustion(int socket);

  Outcome advance();
  /// Whether the client has sent a complete hello, and so speaks this protocol.
  bool sent_hello() const;

  // Once `advance` has returned `proved`, read the client's `note`, and send the decision with `admit` or `defer`.
  std::string note() const;
  bool admit() const;  ///< Returns false if the connection has failed.
  void defer() const;

 private:
  bool conclude(char decision) const;

  int socket_;
  const HandshakeConfig* handshake_config_;
  std::string transcript_;
  std::string received_;
};

}  // namespace colligo::control

template <>
struct std::is_error_code_enum<colligo::control::ClientHandshake::Outcome> : std::true_type {};
