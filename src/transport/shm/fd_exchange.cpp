#include "transport/shm/fd_exchange.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "util/process.hpp"

namespace colligo::shm {
namespace {

constexpr std::size_t max_silent_callers = 64;

sockaddr_un address_of(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  ("colligo-door-" + name).copy(address.sun_path + 1, sizeof address.sun_path - 1);  // The leading 0 makes it abstract.
  return address;
}

Descriptor open_socket() {
  return Descriptor(checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "open a Unix socket"));
}

FdExchange::Answer hello(const Descriptor& socket, const std::string& name) {
  const sockaddr_un address = address_of(name);
  if (connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) {
    return is_same_user(socket.get()) ? FdExchange::Answer::delivered : FdExchange::Answer::nobody;
  }
  if (errno == EAGAIN) return FdExchange::Answer::busy;
  if (errno == ECONNREFUSED) return FdExchange::Answer::nobody;
  throw_errno("connect to another rank");
}

/// An `FdMessage` on the wire: key and secret, with ancillary space for one descriptor.
struct Packet {
  Packet(std::uint64_t label, std::string proof) : key(label), secret(std::move(proof)) {}
  Packet(const Packet&) = delete;

  ssize_t receive(const Descriptor& socket) {
    header.msg_controllen = CMSG_LEN(sizeof(int));
    return recvmsg(socket.get(), &header, MSG_CMSG_CLOEXEC);
  }

  std::uint64_t key;
  std::string secret;
  std::array<iovec, 2> parts{{{&key, sizeof key}, {secret.data(), secret.size()}}};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{nullptr, 0, parts.data(), parts.size(), control.data(), CMSG_LEN(sizeof(int)), 0};
};

}  // namespace

FdExchange::FdExchange() : FdExchange(random_token()) {}

FdExchange::FdExchange(std::string name) : name_(std::move(name)), listener_(open_socket()) {
  const sockaddr_un address = address_of(name_);
  checked(bind(listener_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "bind a Unix socket");
  checked(listen(listener_.get(), SOMAXCONN), "listen on a Unix socket");
}

bool FdExchange::answers(const std::string& name) { return hello(open_socket(), name) != Answer::nobody; }

FdExchange::Answer FdExchange::deliver(const std::string& name, const std::string& secret,
                                       const FdMessage& fd_message) {
  const Descriptor socket = open_socket();
  if (const Answer answer = hello(socket, name); answer != Answer::delivered) return answer;

  Packet packet(fd_message.key, secret);
  cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int memory = fd_message.memory.get();
  std::memcpy(CMSG_DATA(rights), &memory, sizeof memory);
  if (sendmsg(socket.get(), &packet.header, MSG_NOSIGNAL) >= 0) return Answer::delivered;
  // The receiver closed the connection, or this user has too many descriptors in flight. A retry will tell which.
  if (errno == EPIPE || errno == ECONNRESET || errno == ETOOMANYREFS) return Answer::busy;
  throw_errno("hand shared memory to another rank");
}

std::optional<FdMessage> FdExchange::collect(const std::string& secret, std::uint64_t key, Duration limit) {
  std::unique_lock lock(mutex_);
  if (auto fd_message = take(secret, key)) return fd_message;
  std::vector<pollfd> watched{{listener_.get(), POLLIN, 0}};
  for (const Descriptor& caller : callers_) watched.push_back({caller.get(), POLLIN, 0});
  lock.unlock();
  poll(watched.data(), watched.size(), static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(limit).count()));
  lock.lock();
  return take(secret, key);
}

std::optional<FdMessage> FdExchange::take(const std::string& secret, std::uint64_t key) {
  const StandardStreamsGuard guard;
  // Reads one packet from `caller`. Returns true if the connection can be closed, whether the packet was valid or not.
  const auto hear = [&](const Descriptor& caller) {
    Packet packet(0, std::string(secret.size(), '\0'));
    ssize_t length = packet.receive(caller);
    // Read again after the end of file. Linux looks at the queue before it looks whether the peer has closed, so it
    // misses a packet if the peer sends and closes in between.
    if (length == 0) length = packet.receive(caller);
    if (length < 0) return errno != EAGAIN;
    int memory = -1;
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header)) std::memcpy(&memory, CMSG_DATA(rights), sizeof memory);
    FdMessage fd_message{packet.key, Descriptor(memory)};
    if ((packet.header.msg_flags & MSG_TRUNC) != 0 || packet.secret != secret) return true;
    if (!fd_message.memory) {
      errno = EMFILE;  // The only reason for which the kernel drops a passed descriptor.
      throw_errno("receive shared memory");
    }
    fd_messages_.emplace(fd_message.key, std::move(fd_message));
    return true;
  };

  std::erase_if(callers_, hear);
  for (int accepted = 0; accepted < SOMAXCONN; ++accepted) {
    Descriptor caller(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!caller && errno == EAGAIN) break;
    if (!caller) throw_errno("accept a connection from another rank");
    if (!is_same_user(caller.get()) || hear(caller)) continue;
    if (callers_.size() == max_silent_callers) callers_.erase(callers_.begin());
    callers_.push_back(std::move(caller));
  }
  auto found = fd_messages_.extract(key);
  if (found.empty()) return std::nullopt;
  return std::move(found.mapped());
}

}  // namespace colligo::shm
