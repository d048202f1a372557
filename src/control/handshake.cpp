#include "control/handshake.hpp"

#include <netinet/in.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstddef>
#include <utility>

#include "util/descriptor.hpp"
#include "util/hmac.hpp"

namespace colligo::control {
namespace {

constexpr std::string_view protocol = "colligo";
constexpr std::string_view hello = "colligo2";
// Sent in place of a challenge by a server that is out of descriptors.
constexpr std::string_view exhaustion = "colligo-";

constexpr std::size_t place_bytes = 16;
constexpr std::size_t nonce_bytes = 16;
constexpr std::size_t challenge_bytes = hello.size() + place_bytes + nonce_bytes;
constexpr std::size_t claim_bytes = nonce_bytes + 1 + max_note_bytes;  // The size of an answer without its proof.
constexpr std::size_t decision_bytes = 1 + hmac_bytes;

constexpr char admission = '+';
constexpr char postponement = '~';
constexpr char refusal = '-';

std::string nonce() {
  std::string bytes(nonce_bytes, '\0');
  checked(getrandom(bytes.data(), bytes.size(), 0), "get random bits");
  return bytes;
}

std::string challenge_prefix(const HandshakeConfig& handshake_config) {
  return std::string(hello) + hmac("", handshake_config.place).substr(0, place_bytes);
}

/// Encodes the server's port, or its port and address, as `handshake_config.binding` asks, for the proofs to cover.
/// `read` is getsockname on the server and getpeername on the client. An IPv4-mapped address is encoded as plain IPv4,
/// so that both ends get the same bytes.
std::string bound_end(int socket, const HandshakeConfig& handshake_config, decltype(getsockname) read) {
  sockaddr_in6 end{};
  socklen_t length = sizeof end;
  if (handshake_config.binding == HandshakeConfig::Binding::none ||
      read(socket, reinterpret_cast<sockaddr*>(&end), &length) < 0)
    return {};
  std::string text(reinterpret_cast<const char*>(&end.sin6_port), sizeof end.sin6_port);
  if (handshake_config.binding == HandshakeConfig::Binding::port) return text;
  const std::string_view bytes(reinterpret_cast<const char*>(&end), sizeof end);
  if (end.sin6_family == AF_INET) return text.append(bytes, offsetof(sockaddr_in, sin_addr), sizeof(in_addr));
  const std::size_t skipped = IN6_IS_ADDR_V4MAPPED(&end.sin6_addr) ? sizeof(in6_addr) - sizeof(in_addr) : 0;
  return text.append(bytes, offsetof(sockaddr_in6, sin6_addr) + skipped, sizeof(in6_addr) - skipped);
}

/// The HMAC of `label` and `transcript`. `label` is '?' in the client's answer and the decision byte in the server's
/// reply, so that one proof cannot be replayed as another.
std::string proof(const HandshakeConfig& handshake_config, char label, const std::string& transcript) {
  return hmac(handshake_config.secret, label + transcript);
}

/// Sends `bytes` in one call, since a handshake is far shorter than any socket buffer. A failure also shows at the next
/// read.
bool send_bytes(int socket, std::string_view bytes) {
  return send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
}

/// Appends what has arrived to `received`, up to `length` bytes in all, without blocking. Returns false, with errno set
/// or 0, if the connection has ended.
bool receive_bytes(int socket, std::string& received, std::size_t length) {
  std::string more(length - received.size(), '\0');
  errno = 0;
  const ssize_t count = recv(socket, more.data(), more.size(), MSG_DONTWAIT);
  if (count > 0) received.append(more, 0, count);
  return count > 0 || errno == EAGAIN;
}

/// Whether one string is a prefix of the other.
bool share_prefix(std::string_view one, std::string_view other) {
  return one.starts_with(other) || other.starts_with(one);
}

struct HandshakeCategory final : std::error_category {
  const char* name() const noexcept override { return "handshake"; }

  std::string message(int code) const override {
    using enum ClientHandshake::Outcome;
    switch (static_cast<ClientHandshake::Outcome>(code)) {
      case later: return "it is not ready";
      case refused: return "its token is different; COLLIGO_TOKEN must be the same on all ranks";
      case elsewhere: return "another job is there";
      case other_version: return "another version of Colligo is there";
      case foreign: return "another program is there";
      case impostor: return "what answers there does not know the job's token";
      case exhausted: return "its process has run out of descriptors; see ulimit -n";
      case closed:
      case evicted: return "the connection was closed";
      case other_user: return "another user is there";
      default: return "no answer";
    }
  }
};

}  // namespace

ClientHandshake::ClientHandshake(int socket, const HandshakeConfig& handshake_config, std::string_view note)
    : socket_(socket), handshake_config_(&handshake_config), note_(note.substr(0, max_note_bytes)) {
  if (!send_bytes(socket_, hello) && errno != EPIPE) error_ = errno;
}

ClientHandshake::Outcome ClientHandshake::advance() {
  if (!receive_bytes(socket_, received_, answered() ? decision_bytes : challenge_bytes)) {
    if (error_ == 0) error_ = errno;
    return Outcome::closed;
  }
  if (!answered()) return answer();
  if (received_.size() < decision_bytes) return Outcome::pending;
  const char decision = received_.front();
  if (decision == refusal) return Outcome::refused;
  if (decision != admission && decision != postponement) return Outcome::impostor;
  if (!same_secret(received_.substr(1), proof(*handshake_config_, decision, transcript_))) return Outcome::impostor;
  return decision == admission ? Outcome::admitted : Outcome::later;
}

ClientHandshake::Outcome ClientHandshake::answer() {
  if (!share_prefix(received_, protocol)) return Outcome::foreign;
  if (received_.starts_with(exhaustion)) return Outcome::exhausted;
  if (!share_prefix(received_, hello)) return Outcome::other_version;
  if (received_.size() < challenge_bytes) return Outcome::pending;
  if (!received_.starts_with(challenge_prefix(*handshake_config_))) return Outcome::elsewhere;

  std::string claim = nonce() + static_cast<char>(note_.size()) + note_;
  claim.resize(claim_bytes);
  transcript_ = std::exchange(received_, {}) + claim + bound_end(socket_, *handshake_config_, getpeername);
  send_bytes(socket_, claim + proof(*handshake_config_, '?', transcript_));
  return Outcome::pending;
}

std::error_code make_error_code(ClientHandshake::Outcome outcome) {
  static const auto* const category =
      new HandshakeCategory;  // Never destroyed: threads use it while the process exits.
  return {static_cast<int>(outcome), *category};
}

ServerHandshake::ServerHandshake(int socket, const HandshakeConfig& handshake_config)
    : socket_(socket), handshake_config_(&handshake_config), transcript_(challenge_prefix(handshake_config) + nonce()) {
  send_bytes(socket_, transcript_);
}

void ServerHandshake::report_exhaustion(int socket) { send_bytes(socket, exhaustion); }

ServerHandshake::Outcome ServerHandshake::advance() {
  constexpr std::size_t length = hello.size() + claim_bytes + hmac_bytes;
  if (!receive_bytes(socket_, received_, length) || !share_prefix(received_, hello)) return Outcome::failed;
  if (received_.size() < length) return Outcome::pending;
  transcript_ += received_.substr(hello.size(), claim_bytes) + bound_end(socket_, *handshake_config_, getsockname);
  if (same_secret(received_.substr(length - hmac_bytes), proof(*handshake_config_, '?', transcript_)))
    return Outcome::proved;
  send_bytes(socket_, std::string(decision_bytes, refusal));
  return Outcome::failed;
}

bool ServerHandshake::sent_hello() const { return received_.size() >= hello.size(); }

std::string ServerHandshake::note() const {
  constexpr std::size_t at = hello.size() + nonce_bytes;
  return received_.substr(at + 1, static_cast<unsigned char>(received_[at]));
}

bool ServerHandshake::admit() const { return conclude(admission); }

void ServerHandshake::defer() const { conclude(postponement); }

bool ServerHandshake::conclude(char decision) const {
  return send_bytes(socket_, decision + proof(*handshake_config_, decision, transcript_));
}

}  // namespace colligo::control
