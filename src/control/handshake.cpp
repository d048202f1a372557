#include "control/handshake.hpp"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstddef>
#include <span>

#include "util/descriptor.hpp"
#include "util/digest.hpp"

namespace colligo::control {
namespace {

constexpr std::string_view protocol = "colligo";
constexpr std::string_view hello = "colligo3";
// Sent in place of a greeting by a server that is out of descriptors.
constexpr std::string_view exhaustion = "colligo-";

constexpr std::size_t note_field_bytes = 1 + max_note_bytes;  // The note's length, the note, and padding.

constexpr std::string_view admission = "+";
constexpr std::string_view postponement = "~";
constexpr std::string_view refusal = "-";  // Only without TLS, which has an alert for it.

std::string digest_of(std::string_view text) {
  const std::uint64_t digest = Digest().add(text).value();
  return {reinterpret_cast<const char*>(&digest), sizeof digest};
}

std::string greeting(const HandshakeConfig& handshake_config) {
  return std::string(hello) + digest_of(handshake_config.place);
}

/// Encodes the server's port, or its port and address, as `handshake_config.binding` asks, for the key to depend on.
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

/// Returns null if the connection needs no TLS.
std::unique_ptr<TlsStream> open_tls(int socket, const HandshakeConfig& handshake_config, TlsStream::Role role) {
  int domain = 0;
  socklen_t length = sizeof domain;
  getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &domain, &length);
  if (domain == AF_UNIX && is_same_user(socket)) return nullptr;
  const std::string end =
      bound_end(socket, handshake_config, role == TlsStream::Role::server ? getsockname : getpeername);
  const std::string context = std::string(hello) + handshake_config.place + '\0' + end;
  return std::make_unique<TlsStream>(socket, role, handshake_config.secret, context);
}

/// What precedes the note in a claim.
std::string claim_prefix(const HandshakeConfig& handshake_config, const TlsStream* tls) {
  return tls != nullptr ? "" : digest_of(handshake_config.secret);
}

/// Sends `bytes` in one call, through `tls` unless that is null. A handshake is far shorter than any socket buffer. A
/// failure also shows at the next read.
bool send_bytes(int socket, TlsStream* tls, std::string_view bytes) {
  const ssize_t count = tls != nullptr ? tls->send(std::as_bytes(std::span(bytes)), {})
                                       : send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  return count == std::ssize(bytes);
}

/// Appends what has arrived to `received`, up to `length` bytes in all, without blocking. Returns false, with errno set
/// or 0, if the connection has ended.
bool receive_bytes(int socket, TlsStream* tls, std::string& received, std::size_t length) {
  std::string more(length - received.size(), '\0');
  errno = 0;
  const ssize_t count = tls != nullptr ? tls->recv(std::as_writable_bytes(std::span(more)))
                                       : recv(socket, more.data(), more.size(), MSG_DONTWAIT);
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
      case no_tls: return "OpenSSL does not work in this process";
      case other_user: return "another user is there";
      default: return "no answer";
    }
  }
};

}  // namespace

ClientHandshake::ClientHandshake(int socket, const HandshakeConfig& handshake_config, std::string_view note)
    : socket_(socket),
      handshake_config_(&handshake_config),
      note_(note.substr(0, max_note_bytes)),
      tls_(open_tls(socket, handshake_config, TlsStream::Role::client)) {
  if (!send_bytes(socket_, nullptr, hello) && errno != EPIPE) error_ = errno;
  if (tls_) tls_->send_client_hello();
}

ClientHandshake::Outcome ClientHandshake::advance() {
  return stage_ == Stage::greeting ? read_greeting() : stage_ == Stage::tls ? run_tls() : read_decision();
}

ClientHandshake::Outcome ClientHandshake::read_greeting() {
  const std::string expected = greeting(*handshake_config_);
  if (!receive_bytes(socket_, nullptr, received_, expected.size())) return note_end();
  if (!share_prefix(received_, protocol)) return Outcome::foreign;
  if (received_.starts_with(exhaustion)) return Outcome::exhausted;
  if (!share_prefix(received_, hello)) return Outcome::other_version;
  if (received_.size() < expected.size()) return Outcome::pending;
  if (received_ != expected) return Outcome::elsewhere;
  stage_ = Stage::tls;
  return run_tls();
}

ClientHandshake::Outcome ClientHandshake::run_tls() {
  switch (tls_ ? tls_->handshake() : TlsStream::Status::done) {
    case TlsStream::Status::pending: return Outcome::pending;
    case TlsStream::Status::rejected: return Outcome::refused;
    case TlsStream::Status::invalid: return Outcome::impostor;
    case TlsStream::Status::closed: return note_end();
    case TlsStream::Status::unavailable: return Outcome::no_tls;
    case TlsStream::Status::done: break;
  }
  std::string note_field = static_cast<char>(note_.size()) + note_;
  note_field.resize(note_field_bytes);
  send_bytes(socket_, tls_.get(), claim_prefix(*handshake_config_, tls_.get()) + note_field);
  stage_ = Stage::decision;
  return Outcome::pending;
}

ClientHandshake::Outcome ClientHandshake::read_decision() {
  std::string decision;
  if (!receive_bytes(socket_, tls_.get(), decision, 1)) return note_end();
  if (decision.empty()) return Outcome::pending;
  return decision == admission ? Outcome::admitted : decision == postponement ? Outcome::later : Outcome::refused;
}

ClientHandshake::Outcome ClientHandshake::note_end() {
  if (error_ == 0) error_ = errno;
  return Outcome::closed;
}

std::error_code make_error_code(ClientHandshake::Outcome outcome) {
  static const auto* const category =
      new HandshakeCategory;  // Never destroyed: threads use it while the process exits.
  return {static_cast<int>(outcome), *category};
}

ServerHandshake::ServerHandshake(int socket, const HandshakeConfig& handshake_config)
    : socket_(socket), handshake_config_(&handshake_config) {
  send_bytes(socket_, nullptr, greeting(handshake_config));
}

void ServerHandshake::report_exhaustion(int socket) { send_bytes(socket, nullptr, exhaustion); }

ServerHandshake::Outcome ServerHandshake::advance() {
  return stage_ == Stage::hello ? read_hello() : stage_ == Stage::tls ? run_tls() : read_claim();
}

bool ServerHandshake::sent_hello() const { return stage_ != Stage::hello || received_ == hello; }

ServerHandshake::Outcome ServerHandshake::read_hello() {
  if (!sent_hello() && !receive_bytes(socket_, nullptr, received_, hello.size())) return Outcome::failed;
  if (!sent_hello()) return hello.starts_with(received_) ? Outcome::pending : Outcome::failed;
  // OpenSSL takes tens of KiB for a connection, so it gets none until there is something for it to read.
  if (char next = 0; recv(socket_, &next, 1, MSG_PEEK | MSG_DONTWAIT) < 0)
    return errno == EAGAIN ? Outcome::pending : Outcome::failed;
  tls_ = open_tls(socket_, *handshake_config_, TlsStream::Role::server);
  received_.clear();
  stage_ = Stage::tls;
  return run_tls();
}

ServerHandshake::Outcome ServerHandshake::run_tls() {
  const TlsStream::Status status = tls_ ? tls_->handshake() : TlsStream::Status::done;
  if (status != TlsStream::Status::done)
    return status == TlsStream::Status::pending ? Outcome::pending : Outcome::failed;
  stage_ = Stage::claim;
  return read_claim();
}

ServerHandshake::Outcome ServerHandshake::read_claim() {
  const std::string prefix = claim_prefix(*handshake_config_, tls_.get());
  const std::size_t length = prefix.size() + note_field_bytes;
  if (!receive_bytes(socket_, tls_.get(), received_, length)) return Outcome::failed;
  if (received_.size() < length) return Outcome::pending;
  if (received_.starts_with(prefix)) return Outcome::proved;
  send_bytes(socket_, tls_.get(), refusal);
  return Outcome::failed;
}

std::string ServerHandshake::note() const {
  const std::size_t at = received_.size() - note_field_bytes;
  return received_.substr(at + 1, static_cast<unsigned char>(received_[at]));
}

bool ServerHandshake::admit() { return send_bytes(socket_, tls_.get(), admission); }

void ServerHandshake::defer() { send_bytes(socket_, tls_.get(), postponement); }

}  // namespace colligo::control
