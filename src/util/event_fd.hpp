#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include <colligo/common.hpp>
#include <span>

#include "util/descriptor.hpp"

namespace colligo {

/// An eventfd, to wake a thread that sleeps in poll. It is readable from `notify` until `clear`.
class EventFd {
 public:
  int get() const { return event_.get(); }
  void notify() const { eventfd_write(get(), 1); }
  void clear() const {
    eventfd_t count = 0;
    eventfd_read(get(), &count);
  }

 private:
  Descriptor event_{checked(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC), "create an event")};
};

/// Sleeps until one of `watched` is ready, and at most for `limit`. Negative descriptors are ignored. Returns
/// the result of poll.
inline int sleep_on(std::span<pollfd> watched, Duration limit) {
  const timespec timeout{.tv_sec = limit.count() / std::nano::den, .tv_nsec = limit.count() % std::nano::den};
  return ppoll(watched.data(), watched.size(), &timeout, nullptr);
}

}  // namespace colligo
