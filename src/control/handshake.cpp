#include "control/handshake.hpp"

#include <netinet/in.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstddef>
#include <utility>

#include "util/descriptor.hpp"
#include "util/hmac.hpp"

namespace colligo::rendezvous {
namespace {

constexpr std::string_view protocol = "colligo";
constexpr std::string_view knock = "colligo1";
constexpr std::string_view exhaustion = "colligo-";  // In place of a challenge.

constexpr std::size_t place_bytes = 16;
constexpr std::size_t nonce_bytes = 16;
constexpr std::size_t challenge_bytes = knock.size() + place_bytes + nonce_bytes;
constexpr std::size_t claim_bytes = nonce_bytes + 1 + max_note_bytes;  // An answer without its proof.
constexpr std::size_t verdict_bytes = 1 + hmac_bytes;

constexpr char welcome = '+';
constexpr char come_back = '~';
constexpr char refusal = '-';

std::string nonce() {
  std::string bytes(nonce_bytes, '\0');
  checked(getrandom(bytes.data(), bytes.size(), 0), "get random bits");
  return bytes;
}

std::string greeting(const Terms& terms) { return std::string(knock) + hmac("", terms.place).substr(0, place_bytes); }

/// The listener's end of a connection, as far as the terms bind it, and alike in both families of addresses.
std::string bound_end(int socket, const Terms& terms, decltype(getsockname) read) {
  sockaddr_in6 end{};
  socklen_t length = sizeof end;
  if (terms.binding == Terms::Binding::none || read(socket, reinterpret_cast<sockaddr*>(&end), &length) < 0) return {};
  std::string text(reinterpret_cast<const char*>(&end.sin6_port), sizeof end.sin6_port);
  if (terms.binding == Terms::Binding::port) return text;
  const std::string_view bytes(reinterpret_cast<const char*>(&end), sizeof end);
  if (end.sin6_family == AF_INET) return text.append(bytes, offsetof(sockaddr_in, sin_addr), sizeof(in_addr));
  const std::size_t skipped = IN6_IS_ADDR_V4MAPPED(&end.sin6_addr) ? sizeof(in6_addr) - sizeof(in_addr) : 0;
  return text.append(bytes, offsetof(sockaddr_in6, sin6_addr) + skipped, sizeof(in6_addr) - skipped);
}

/// The label keeps a proof from serving as another: '?' for the answer, or else the verdict.
std::string proof(const Terms& terms, char label, const std::string& transcript) {
  return hmac(terms.secret, label + transcript);
}

/// A handshake is far shorter than any socket's buffer. A failure shows at the next read.
bool say(int socket, std::string_view words) {
  return send(socket, words.data(), words.size(), MSG_NOSIGNAL) == std::ssize(words);
}

/// Reads until `heard` has `length` bytes. Returns false, with errno set or 0, if the connection has ended.
bool hear(int socket, std::string& heard, std::size_t length) {
  std::string more(length - heard.size(), '\0');
  errno = 0;
  const ssize_t count = recv(socket, more.data(), more.size(), MSG_DONTWAIT);
  if (count > 0) heard.append(more, 0, count);
  return count > 0 || errno == EAGAIN;
}

/// Whether they are equal as far as both go.
bool agree(std::string_view one, std::string_view other) { return one.starts_with(other) || other.starts_with(one); }

}  // namespace

Call::Call(int socket, const Terms& terms, std::string_view note)
    : socket_(socket), terms_(&terms), note_(note.substr(0, max_note_bytes)) {
  if (!say(socket_, knock) && errno != EPIPE) error_ = errno;
}

Call::Outcome Call::advance() {
  if (!hear(socket_, heard_, answered() ? verdict_bytes : challenge_bytes)) {
    if (error_ == 0) error_ = errno;
    return Outcome::closed;
  }
  if (!answered()) return answer();
  if (heard_.size() < verdict_bytes) return Outcome::pending;
  const char verdict = heard_.front();
  if (verdict == refusal) return Outcome::refused;
  if (verdict != welcome && verdict != come_back) return Outcome::impostor;
  if (!same_secret(heard_.substr(1), proof(*terms_, verdict, transcript_))) return Outcome::impostor;
  return verdict == welcome ? Outcome::admitted : Outcome::later;
}

Call::Outcome Call::answer() {
  if (!agree(heard_, protocol)) return Outcome::foreign;
  if (heard_.starts_with(exhaustion)) return Outcome::exhausted;
  if (!agree(heard_, knock)) return Outcome::other_version;
  if (heard_.size() < challenge_bytes) return Outcome::pending;
  if (!heard_.starts_with(greeting(*terms_))) return Outcome::elsewhere;

  std::string claim = nonce() + static_cast<char>(note_.size()) + note_;
  claim.resize(claim_bytes);
  transcript_ = std::exchange(heard_, {}) + claim + bound_end(socket_, *terms_, getpeername);
  say(socket_, claim + proof(*terms_, '?', transcript_));
  return Outcome::pending;
}

const char* describe(Call::Outcome outcome) {
  switch (outcome) {
    case Call::Outcome::later: return "it is not ready";
    case Call::Outcome::refused: return "its token is different; COLLIGO_TOKEN must be the same on all ranks";
    case Call::Outcome::elsewhere: return "another job is there";
    case Call::Outcome::other_version: return "another version of Colligo is there";
    case Call::Outcome::foreign: return "another program is there";
    case Call::Outcome::impostor: return "what answers there does not know the job's token";
    case Call::Outcome::exhausted: return "its process has run out of descriptors; see ulimit -n";
    case Call::Outcome::closed: return "the connection was closed";
    default: return "no answer";
  }
}

Reception::Reception(int socket, const Terms& terms)
    : socket_(socket), terms_(&terms), transcript_(greeting(terms) + nonce()) {
  say(socket_, transcript_);
}

void Reception::plead_exhaustion(int socket) { say(socket, exhaustion); }

Reception::Outcome Reception::advance() {
  constexpr std::size_t length = knock.size() + claim_bytes + hmac_bytes;
  if (!hear(socket_, heard_, length) || !agree(heard_, knock)) return Outcome::failed;
  if (heard_.size() < length) return Outcome::pending;
  transcript_ += heard_.substr(knock.size(), claim_bytes) + bound_end(socket_, *terms_, getsockname);
  if (same_secret(heard_.substr(length - hmac_bytes), proof(*terms_, '?', transcript_))) return Outcome::proved;
  say(socket_, std::string(verdict_bytes, refusal));
  return Outcome::failed;
}

bool Reception::knocked() const { return heard_.size() >= knock.size(); }

std::string Reception::note() const {
  constexpr std::size_t at = knock.size() + nonce_bytes;
  return heard_.substr(at + 1, static_cast<unsigned char>(heard_[at]));
}

bool Reception::admit() const { return conclude(welcome); }

void Reception::put_off() const { conclude(come_back); }

bool Reception::conclude(char verdict) const { return say(socket_, verdict + proof(*terms_, verdict, transcript_)); }

}  // namespace colligo::rendezvous
