#include "control/endpoint.hpp"

#include <fmt/core.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <colligo/error.hpp>
#include <cstring>
#include <memory>

#include "util/event_fd.hpp"

#include "control/congestion.hpp"

namespace colligo::control {
namespace {

int socket_option(const Descriptor& socket, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  checked(getsockopt(socket.get(), SOL_SOCKET, name, &value, &size), "read a socket's state");
  return value;
}

}  // namespace

/// Appends the results of getaddrinfo to `found`, and returns its status.
int Endpoint::look_up(const std::string& host, int port, int flags, std::vector<Endpoint>& found) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV | flags;
  addrinfo* first = nullptr;
  const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first);
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  for (const addrinfo* info = first; info != nullptr; info = info->ai_next) {
    Endpoint& endpoint = found.emplace_back();
    std::memcpy(&endpoint.storage_, info->ai_addr, info->ai_addrlen);
    endpoint.size_ = info->ai_addrlen;
  }
  return status;
}

std::vector<Endpoint> Endpoint::resolve(const std::string& host, int port) {
  const std::string name = host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
  std::vector<Endpoint> found;
  if (const int status = look_up(name, port, 0, found); status != 0) {
    throw InvalidArgument(fmt::format("cannot resolve the address \"{}\": {}", host, gai_strerror(status)));
  }
  return found;
}

std::optional<Endpoint> Endpoint::parse(const std::string& address, int port) {
  std::vector<Endpoint> found;
  return look_up(address, port, AI_NUMERICHOST, found) == 0 ? std::optional(found.front()) : std::nullopt;
}

Endpoint Endpoint::abstract(std::string_view name) {
  sockaddr_un local{AF_UNIX, {}};
  Endpoint endpoint;
  endpoint.size_ = offsetof(sockaddr_un, sun_path) + 1 + name.copy(local.sun_path + 1, sizeof local.sun_path - 1);
  std::memcpy(&endpoint.storage_, &local, sizeof local);
  return endpoint;
}

Endpoint Endpoint::anywhere(int port) {
  const Endpoint both = resolve("::", port).front();
  return both.open() ? both : resolve("0.0.0.0", port).front();
}

Endpoint Endpoint::peer_of(const Descriptor& socket) {
  Endpoint endpoint;
  checked(getpeername(socket.get(), endpoint.address(), &endpoint.size_), "read a peer's address");
  return endpoint;
}

Endpoint Endpoint::at_port(int port) const {
  Endpoint endpoint = *this;
  const in_port_t bytes = htons(port);
  std::memcpy(reinterpret_cast<char*>(&endpoint.storage_) + offsetof(sockaddr_in, sin_port), &bytes, sizeof bytes);
  return endpoint;
}

Endpoint Endpoint::bound_to(const Descriptor& socket) {
  Endpoint endpoint;
  checked(getsockname(socket.get(), endpoint.address(), &endpoint.size_), "read a socket's address");
  return endpoint;
}

Descriptor Endpoint::open() const {
  Descriptor socket(::socket(storage_.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (socket && storage_.ss_family != AF_UNIX) {
    const int on = 1;  // Accepted sockets inherit both options.
    setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    const int off = 0;
    if (storage_.ss_family == AF_INET6) setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    replace_bbr(socket);
  }
  return socket;
}

Descriptor Endpoint::bind() const {
  Descriptor socket = open();
  if (!socket && errno != EAFNOSUPPORT) throw_errno("open a socket");
  return socket && ::bind(socket.get(), address(), size_) == 0 ? std::move(socket) : Descriptor();
}

Descriptor Endpoint::listen() const {
  Descriptor socket = bind();
  return socket && ::listen(socket.get(), SOMAXCONN) == 0 ? std::move(socket) : Descriptor();
}

Descriptor Endpoint::dial(const std::optional<Endpoint>& source) const {
  Descriptor socket = open();
  if (socket && source && ::bind(socket.get(), source->address(), source->size_) < 0) return {};
  const bool started = socket && (::connect(socket.get(), address(), size_) == 0 || errno == EINPROGRESS);
  return started ? std::move(socket) : Descriptor();
}

std::error_code Endpoint::outcome(const Descriptor& socket) const {
  const int code = socket_option(socket, SO_ERROR);
  // Detects a TCP self-connect: if no server listens yet, the kernel may pick the target port as the local port, and
  // connect the socket to itself.
  const bool to_itself = code == 0 && storage_.ss_family != AF_UNIX && bound_to(socket) == *this;
  return {to_itself ? ECONNREFUSED : code, std::generic_category()};
}

bool Endpoint::operator==(const Endpoint& other) const {
  return size_ == other.size_ && std::memcmp(address(), other.address(), size_) == 0;
}

std::string Endpoint::host() const {
  if (storage_.ss_family == AF_UNIX) return {};
  std::array<char, NI_MAXHOST> buffer{};
  getnameinfo(address(), size_, buffer.data(), buffer.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string host = buffer.data();
  // Strips the prefix that IPv4 addresses have on a dual-stack socket.
  return host.starts_with("::ffff:") && host.find('.') != std::string::npos ? host.substr(7) : host;
}

std::string Endpoint::text() const {
  const std::string name = host();
  if (name.empty()) return {};
  return fmt::format(fmt::runtime(name.find(':') != std::string::npos ? "[{}]:{}" : "{}:{}"), name, port());
}

int Endpoint::port() const {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  sockaddr_in inet{};
  std::memcpy(&inet, &storage_, sizeof inet);
  return ntohs(inet.sin_port);
}

bool await(const Descriptor& socket, short events, const Deadline& deadline) {
  for (pollfd watched{socket.get(), events, 0};;) {
    const int ready = sleep_on({&watched, 1}, deadline.left());
    if (ready >= 0 || errno != EINTR) return checked(ready, "wait for a socket") > 0;
  }
}

bool peer_is_other_user(const Descriptor& socket) {
  return socket_option(socket, SO_DOMAIN) == AF_UNIX && !is_same_user(socket.get());
}

}  // namespace colligo::control
