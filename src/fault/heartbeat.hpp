#pragma once

#include <memory>
#include <mutex>

#include "control/event_loop.hpp"
#include "fault/failure_detector.hpp"
#include "transport/eager_buffers.hpp"
#include "transport/tcp/tcp.hpp"
#include "util/wait.hpp"

namespace colligo::fault {

/// Runs a `FailureDetector` over TCP, on the control thread, whatever transport carries the data. Thread-safe.
///
/// It sends no periodic messages. The kernel closes the connections of a process that ends, and sends TCP keepalive
/// probes on idle ones.
class Heartbeat {
 public:
  /// `hosts` numbers each rank's host.
  Heartbeat(const std::shared_ptr<control::ConnectionManager>& connections, int rank, const std::vector<int>& hosts);
  ~Heartbeat();

  /// Returns once the connections to the first neighbours are up or have failed, or after `limit`. Only an established
  /// connection can confirm a death, or buffer messages for a frozen rank.
  void await_links(Duration limit);

  /// Returns `action(detector)`, run under the lock. Any gossip that it produces is written to the sockets before this
  /// returns, so the process may then exit.
  template <class Action>
  auto with(Action action) {
    const Access access(*this);
    return action(detector_);
  }

 private:
  struct Access {
    explicit Access(Heartbeat& owner) : heartbeat(owner), lock(owner.strand_) {}
    ~Access() { heartbeat.flush(); }

    Heartbeat& heartbeat;
    std::lock_guard<control::Strand> lock;
  };

  transport::TcpTransport& transport() const {
    return static_cast<transport::TcpTransport&>(eager_buffers_.transport());
  }
  void flush() noexcept;
  void post(int to, const GossipMessage& gossip);
  void cut_off_silent_neighbours();
  void receive();
  void serve();

  control::Strand strand_;
  FailureDetector detector_;
  transport::EagerBuffers eager_buffers_;
  control::Event event_;
};

}  // namespace colligo::fault
