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
constexpr std::string_view hello = "colligo1";
// Sent in place of a challenge by a server that is out of descriptors.
constexpr std::string_view exhaustion = "colligo-";

constexpr std::size_t place_bytes = 16;
constexpr std::size_t nonce_bytes = 16;
constexpr std::size_t challenge_bytes = hello.size() + place_bytes + nonce_bytes;
constexpr std::size_t claim_bytes = nonce_bytes + 1 + max_note_bytes;  // The size of an answer without its proof.
constexpr std::size_t decision_bytes = 1 + hmac_bytes;

constexpr char welcome = '+';
constexpr char come_back = '~';
constexpr char refusal = '-';

std::string nonce() {
  std::string bytes(nonce_bytes, '\0');
  checked(getrandom(bytes.data(), bytes.size(), 0), "get random bits");
  return bytes;
}

std::string greeting(const HandshakeConfig& handshake_config) {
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

/// Sends `words` in one call, since a handshake is far shorter than any socket buffer. A failure also shows at the next
/// read.
bool say(int socket, std::string_view words) {
  return send(socket, words.data(), words.size(), MSG_NOSIGNAL) == std::ssize(words);
}

/// Appends what has arrived to `heard`, up to `length` bytes in all, without blocking. Returns false, with errno set or
/// 0, if the connection has ended.
bool hear(int socket, std::string& heard, std::size_t length) {
  std::string more(length - heard.size(), '\0');
  errno = 0;
  const ssize_t count = recv(socket, more.data(), more.size(), MSG_DONTWAIT);
  if (count > 0) heard.append(more, 0, count);
  return count > 0 || errno == EAGAIN;
}

/// Whether one string is a prefix of the other.
bool agree(std::string_view one, std::string_view other) { return one.starts_with(other) || other.starts_with(one); }

}  // namespace

ClientHandshake::ClientHandshake(int socket, const HandshakeConfig& handshake_config, std::string_view note)
    : socket_(socket), handshake_config_(&handshake_config), note_(note.substr(0, max_note_bytes)) {
  if (!say(socket_, hello) && errno != EPIPE) error_ = errno;
}

ClientHandshake::Outcome ClientHandshake::advance() {
  if (!hear(socket_, heard_, answered() ? decision_bytes : challenge_bytes)) {
    if (error_ == 0) error_ = errno;
    return Outcome::closed;
  }
  if (!answered()) return answer();
  if (heard_.size() < decision_bytes) return Outcome::pending;
  const char decision = heard_.front();
  if (decision == refusal) return Outcome::refused;
  if (decision != welcome && decision != come_back) return Outcome::impostor;
  if (!same_secret(heard_.substr(1), proof(*handshake_config_, decision, transcript_))) return Outcome::impostor;
  return decision == welcome ? Outcome::admitted : Outcome::later;
}

ClientHandshake::Outcome ClientHandshake::answer() {
  if (!agree(heard_, protocol)) return Outcome::foreign;
  if (heard_.starts_with(exhaustion)) return Outcome::exhausted;
  if (!agree(heard_, hello)) return Outcome::other_version;
  if (heard_.size() < challenge_bytes) return Outcome::pending;
  if (!heard_.starts_with(greeting(*handshake_config_))) return Outcome::elsewhere;

  std::string claim = nonce() + static_cast<char>(note_.size()) + note_;
  claim.resize(claim_bytes);
  transcript_ = std::exchange(heard_, {}) + claim + bound_end(socket_, *handshake_config_, getpeername);
  say(socket_, claim + proof(*handshake_config_, '?', transcript_));
  return Outcome::pending;
}

const char* describe(ClientHandshake::Outcome outcome) {
  switch (outcome) {
    case ClientHandshake::Outcome::later: return "it is not ready";
    case ClientHandshake::Outcome::refused:
      return "its token is different; COLLIGO_TOKEN must be the same on all ranks";
    case ClientHandshake::Outcome::elsewhere: return "another job is there";
    case ClientHandshake::Outcome::other_version: return "another version of Colligo is there";
    case ClientHandshake::Outcome::foreign: return "another program is there";
    case ClientHandshake::Outcome::impostor: return "what answers there does not know the job's token";
    case ClientHandshake::Outcome::exhausted: return "its process has run out of descriptors; see ulimit -n";
    case ClientHandshake::Outcome::closed: return "the connection was closed";
    default: return "no answer";
  }
}

ServerHandshake::ServerHandshake(int socket, const HandshakeConfig& handshake_config)
    : socket_(socket), handshake_config_(&handshake_config), transcript_(greeting(handshake_config) + nonce()) {
  say(socket_, transcript_);
}

void ServerHandshake::report_exhaustion(int socket) { say(socket, exhaustion); }

ServerHandshake::Outcome ServerHandshake::advance() {
  constexpr std::size_t length = hello.size() + claim_bytes + hmac_bytes;
  if (!hear(socket_, heard_, length) || !agree(heard_, hello)) return Outcome::failed;
  if (heard_.size() < length) return Outcome::pending;
  transcript_ += heard_.substr(hello.size(), claim_bytes) + bound_end(socket_, *handshake_config_, getsockname);
  if (same_secret(heard_.substr(length - hmac_bytes), proof(*handshake_config_, '?', transcript_)))
    return Outcome::proved;
  say(socket_, std::string(decision_bytes, refusal));
  return Outcome::failed;
}

bool ServerHandshake::sent_hello() const { return heard_.size() >= hello.size(); }

std::string ServerHandshake::note() const {
  constexpr std::size_t at = hello.size() + nonce_bytes;
  return heard_.substr(at + 1, static_cast<unsigned char>(heard_[at]));
}

bool ServerHandshake::admit() const { return conclude(welcome); }

void ServerHandshake::put_off() const { conclude(come_back); }

bool ServerHandshake::conclude(char decision) const {
  return say(socket_, decision + proof(*handshake_config_, decision, transcript_));
}

}  // namespace colligo::control
