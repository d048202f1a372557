#pragma once

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <functional>
#include <list>
#include <optional>

#include "control/handshake.hpp"
#include "util/deadline.hpp"
#include "util/descriptor.hpp"

namespace colligo::rendezvous {

/// Where a listener's callers wait until they have proved the secret. It holds few of them, so that strangers cannot
/// use up memory or descriptors, and makes room for new ones, so that they cannot keep anyone out. A real caller that
/// had to give way calls again. `Socket` owns a descriptor. One thread at a time.
template <class Socket>
class Porch {
 public:
  struct Guest {
    Socket socket;
    Reception reception;
    Deadline patience{std::chrono::milliseconds(100)};
  };

  /// `accept` takes a connection from `listener`, or returns nothing and sets errno.
  Porch(int listener, Terms terms, std::function<Socket()> accept)
      : listener_(listener), terms_(std::move(terms)), accept_(std::move(accept)) {
    watch(listener_, EPOLLIN | EPOLLET);
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    room_ = std::clamp<rlim_t>(limit.rlim_cur / 16, 4, 256);
    hold_spare();
  }
  Porch(const Porch&) = delete;
  Porch& operator=(const Porch&) = delete;
  ~Porch() {
    while (!guests_.empty()) dismiss(guests_.begin());
  }

  /// `attend` is due when this is readable, or after `rest`.
  int descriptor() const { return poller_.get(); }
  Duration rest() const { return rest_; }

  /// Returns those that have proved the secret. They await their verdicts, for which this must still exist.
  std::list<Guest> attend() {
    std::list<Guest> proved;
    std::array<epoll_event, batch> events;
    const int count = epoll_wait(poller_.get(), events.data(), events.size(), 0);
    for (int i = 0; i < count; ++i) {
      const auto guest =
          std::ranges::find(guests_, int{events[i].data.fd}, [](Guest& one) { return one.socket.get(); });
      if (guest != guests_.end()) hear(guest, proved);
    }
    rest_ = Duration::zero();
    for (int turn = 0; turn < batch && rest_ == Duration::zero(); ++turn) {
      if (pollfd queue{listener_, POLLIN, 0}; poll(&queue, 1, 0) == 0) {
        rest_ = Duration::max();
      } else if (!let_in(proved)) {
        rest_ = std::chrono::milliseconds(2);
      }
    }
    return proved;
  }

  /// Frees a descriptor, if a caller has had its chance: first those that have not even knocked, and the oldest first.
  bool make_room() {
    auto guest = std::ranges::find_if(guests_, [](const Guest& one) { return !one.reception.knocked(); });
    if (guest == guests_.end() && !guests_.empty() && guests_.front().patience.passed()) guest = guests_.begin();
    if (guest == guests_.end()) return false;
    dismiss(guest);
    return true;
  }

  bool empty() const { return guests_.empty(); }
  /// Whether a caller has been turned away because this process had no descriptor left.
  bool exhausted() const { return exhausted_; }

 private:
  using Place = typename std::list<Guest>::iterator;
  static constexpr int batch = 32;

  /// Returns false if the next caller has to wait.
  bool let_in(std::list<Guest>& proved) {
    if (guests_.size() >= room_ && !make_room()) return false;
    hold_spare();
    Socket socket = accept_();
    if (!socket && (errno == EMFILE || errno == ENFILE)) return guests_.empty() ? turn_away() : make_room();
    if (!socket) return errno == ECONNABORTED;
    const int fd = socket.get();
    guests_.push_back({std::move(socket), Reception(fd, terms_)});
    watch(fd, EPOLLIN);
    hear(std::prev(guests_.end()), proved);
    return true;
  }

  /// Left in the kernel's queue, the caller would wait for ever and never learn why.
  bool turn_away() {
    exhausted_ = true;
    spare_ = {};
    if (const Socket socket = accept_()) Reception::plead_exhaustion(socket.get());
    hold_spare();
    return false;
  }

  void hold_spare() {
    if (!spare_) spare_ = Descriptor(fcntl(poller_.get(), F_DUPFD_CLOEXEC, 0));
  }

  void hear(Place guest, std::list<Guest>& proved) {
    const Reception::Outcome outcome = guest->reception.advance();
    if (outcome == Reception::Outcome::failed) dismiss(guest);
    if (outcome != Reception::Outcome::proved) return;
    epoll_ctl(poller_.get(), EPOLL_CTL_DEL, guest->socket.get(), nullptr);
    proved.splice(proved.end(), guests_, guest);
  }

  void dismiss(Place guest) {
    // Closing would do neither if a forked child had a copy.
    epoll_ctl(poller_.get(), EPOLL_CTL_DEL, guest->socket.get(), nullptr);
    shutdown(guest->socket.get(), SHUT_RDWR);
    guests_.erase(guest);
  }

  void watch(int fd, std::uint32_t events) {
    epoll_event event{events, {.fd = fd}};
    epoll_ctl(poller_.get(), EPOLL_CTL_ADD, fd, &event);
  }

  int listener_;
  Terms terms_;
  std::function<Socket()> accept_;
  Descriptor poller_{checked(epoll_create1(EPOLL_CLOEXEC), "create a poller")};
  Descriptor spare_;
  std::size_t room_ = 0;
  std::list<Guest> guests_;
  Duration rest_ = Duration::zero();
  bool exhausted_ = false;
};

}  // namespace colligo::rendezvous
