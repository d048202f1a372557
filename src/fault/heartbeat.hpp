#pragma once

#include <memory>
#include <mutex>
#include <thread>

#include "fault/failure_detector.hpp"
#include "transport/eager_buffers.hpp"
#include "transport/tcp/tcp.hpp"
#include "util/event_fd.hpp"
#include "util/wait.hpp"

namespace colligo::fault {

/// Runs a `FailureDetector` over TCP, on a thread of its own, whatever transport carries the data. Thread-safe.
///
/// The beats themselves are the kernel's: it closes the links of a process that ends, and probes those that are idle.
class Heartbeat {
 public:
  /// `hosts` numbers each rank's host.
  Heartbeat(const std::shared_ptr<control::ConnectionManager>& connections, int rank, const std::vector<int>& hosts);
  ~Heartbeat();

  /// Returns once the first links are up or have failed, or after `limit`. Only a link can confirm a death, or hold
  /// news for a rank that is frozen.
  void await_links(Duration limit);

  /// Returns `action(detector)`. What that has to say is with the kernel by then, so the process may exit.
  template <class Action>
  auto with(Action action) {
    const Access access(*this);
    return action(detector_);
  }

 private:
  struct Access {
    explicit Access(Heartbeat& owner) : heartbeat(owner), lock(owner.mutex_) {}
    ~Access() { heartbeat.flush(); }

    Heartbeat& heartbeat;
    std::lock_guard<std::mutex> lock;
  };

  transport::TcpTransport& transport() const { return static_cast<transport::TcpTransport&>(letters_.transport()); }
  void flush() noexcept;
  void post(int to, const GossipMessage& gossip);
  void give_up_fading_links();
  void listen();
  void serve();

  std::mutex mutex_;
  FailureDetector detector_;
  transport::EagerBuffers letters_;
  bool stopping_ = false;
  EventFd stop_;
  EventCount served_;
  std::thread thread_;
};

}  // namespace colligo::fault
