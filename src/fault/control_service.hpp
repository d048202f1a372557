#pragma once

#include <map>
#include <mutex>

#include "control/rpc_server.hpp"
#include "fault/rpc_request.hpp"
#include "fault/status_collector.hpp"
#include "fault/status_registry.hpp"
#include "util/wait.hpp"

namespace colligo::fault {

/// The handlers of a rank's RPC server. They answer status requests from other ranks and `colligo status`, and act as
/// the rank's Paxos acceptor. They run on the control thread, whatever the program is doing. Thread-safe.
class ControlService {
 public:
  /// Starts serving before the rendezvous, so that `colligo status` also sees a rank that is waiting in `init`.
  ControlService(const std::string& fd_exchange, int rank, int size);

  /// Also answers other hosts. This comes before `serve`, or a rank that waits in `init` would seem frozen to them.
  void listen(control::ConnectionManager& connections);
  void serve(const std::shared_ptr<const PeerTable>& job);

  /// Returns `action(acceptor)`, with this rank's acceptor in agreement `number` of `group`.
  template <class Action>
  auto with_acceptor(std::uint64_t group, std::int64_t number, Action action) {
    const std::lock_guard lock(mutex_);
    return action(agreements_[{group, number}].acceptor);
  }

  /// The time since this rank first saw any member start an agreement in `group`; zero if none has.
  Duration disputed_for(std::uint64_t group);

  /// Notified when an acceptor has learnt a decision.
  EventCount& wakeup() { return wakeup_; }

 private:
  struct Agreement {
    Acceptor acceptor;
    Clock::time_point since = Clock::now();
  };

  std::optional<std::string> vote(const RpcRequest& question, int job_size);
  std::optional<std::string> answer(std::string_view bytes);
  std::shared_ptr<const PeerTable> job();
  Duration tidy();

  JobSummary unmet_;
  EventCount wakeup_;
  std::optional<StatusCollector> collector_;  // Used only on the control thread.
  std::mutex mutex_;                          // Guards the two below.
  std::shared_ptr<const PeerTable> job_;
  std::map<std::pair<std::uint64_t, std::int64_t>, Agreement> agreements_;
  control::RpcServer rpc_server_;
  std::optional<StatusRegistry::Registration<StatusRegistry::JobEntry>> registration_;
};

}  // namespace colligo::fault
