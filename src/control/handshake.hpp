// How each of Colligo's connections opens: both ends prove that they know a secret, and neither sends it.
//
//   caller     hello      "colligo" and the protocol's version
//   listener   challenge  the same, a digest of its place, and a nonce     (sent without waiting for the hello)
//   caller     answer     a nonce, a note that says who calls, and a proof
//   listener   decision   one byte, and a proof
//
// A proof is the HMAC, under the secret, of all that came before it. The caller goes first, so a stranger who calls
// gets nothing against which to test guesses. Each part has a fixed length, and nothing beyond it is read.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace colligo::control {

/// What both ends must agree on.
struct HandshakeConfig {
  /// What the proofs say of where the call went, so that someone who listens elsewhere cannot pass it on. That rules
  /// out address translation too, so it suits only what the listener has announced itself.
  enum class Binding : std::uint8_t { none, port, address_and_port };

  std::string place;  ///< Public. It tells this listener from others.
  std::string secret;
  Binding binding = Binding::none;
};

inline constexpr std::size_t max_note_bytes = 255;

/// The caller's side, on a connected socket that does not block.
class ClientHandshake {
 public:
  enum class Outcome : std::uint8_t {
    pending,  ///< Until the socket is readable again.
    admitted,
    later,      ///< The listener has the secret too, but cannot take this caller yet.
    refused,    ///< The secrets differ.
    elsewhere,  ///< It is Colligo, but another place.
    other_version,
    foreign,    ///< Another program.
    impostor,   ///< It has let us in, but does not know the secret.
    exhausted,  ///< It has run out of descriptors.
    closed,     ///< Perhaps to make room. `error` is the errno, if there was one.
  };

  /// Hellos. `handshake_config` must outlive this.
  ClientHandshake(int socket, const HandshakeConfig& handshake_config, std::string_view note);

  Outcome advance();
  /// Whether the listener has shown itself to be the place that is wanted.
  bool answered() const { return !transcript_.empty(); }
  int error() const { return error_; }

 private:
  Outcome answer();

  int socket_;
  const HandshakeConfig* handshake_config_;
  std::string note_;
  std::string heard_;
  std::string transcript_;
  int error_ = 0;
};

/// Why a call has failed, as the caller would say it.
const char* describe(ClientHandshake::Outcome outcome);

/// The listener's side.
class ServerHandshake {
 public:
  enum class Outcome : std::uint8_t { pending, proved, failed };

  /// Sends the challenge. `handshake_config` must outlive this.
  ServerHandshake(int socket, const HandshakeConfig& handshake_config);
  /// Tells a caller instead that this process has run out of descriptors.
  static void report_exhaustion(int socket);

  Outcome advance();
  /// Whether the caller speaks this protocol at all.
  bool sent_hello() const;

  // Once it has proved the secret, it awaits one of the decisions.
  std::string note() const;
  bool admit() const;  ///< Returns false if the connection has failed.
  void put_off() const;

 private:
  bool conclude(char decision) const;

  int socket_;
  const HandshakeConfig* handshake_config_;
  std::string transcript_;
  std::string heard_;
};

}  // namespace colligo::control
