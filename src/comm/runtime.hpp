#pragma once

#include <colligo/group.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fault/control_service.hpp"
#include "fault/rank_map.hpp"
#include "transport/shm/fd_exchange.hpp"
#include "transport/shm/tuning.hpp"

namespace colligo::fault {
class FinalizeGuard;
}

namespace colligo::trace {
class TraceWriter;
}

namespace colligo::transport {
class TcpStriping;
}

namespace colligo::comm {

class ProgressEngine;
struct PeerRecord;

/// Behaviour that tests can override.
struct TestHooks {
  /// Maps a segment. Ranks that are threads must share one mapping, or a race detector cannot see their races.
  std::function<shm::Segment(const Descriptor&)> map = shm::map_memory;
  std::optional<shm::Tuning> tuning{};
  std::string machine{};  ///< Ranks with different values treat each other as being on different hosts.
};

/// What all the groups that descend from one `init` share: the peer table, failure detection, connections and the
/// message engine. Thread-safe.
class Runtime {
 public:
  /// Performs the rendezvous with the job's other ranks.
  Runtime(Options options, TestHooks test_hooks) : Runtime(std::move(options), std::move(test_hooks), nullptr) {}

  /// Performs a new rendezvous, of the survivors and the processes that wait in init to replace lost ranks.
  std::shared_ptr<Runtime> rejoin() const { return std::shared_ptr<Runtime>(new Runtime(options_, test_hooks_, this)); }
  /// The ranks that joined as replacements in this runtime's rendezvous.
  const std::vector<int>& newcomers() const { return newcomers_; }

  /// The caller's options, with the rank, size, store and timeout filled in.
  const Options& options() const { return options_; }
  const TestHooks& test_hooks() const { return test_hooks_; }
  const std::shared_ptr<const fault::PeerTable>& job() const { return job_; }
  fault::ControlService& control_service() { return *control_service_; }

  /// This rank's index among the job's ranks on this host, and the number of those ranks.
  int local_rank() const { return local_rank_; }
  int local_size() const { return local_size_; }

  /// The transport that was asked for, or `automatic`.
  Backend transport() const { return transport_; }
  /// The connections that all groups' collectives share. Only for a job that spans hosts.
  transport::TcpStriping& tcp() const { return *tcp_; }

  /// Set when the first group is created, whose segment also holds the rings.
  std::shared_ptr<ProgressEngine> progress_engine;

  /// Set if the first group has tried RDMA and fallen back to TCP, so that later groups do not wait for it again.
  bool rdma_unusable = false;

  /// Null unless the user wants a trace.
  const std::shared_ptr<trace::TraceWriter>& trace_writer() const { return trace_writer_; }

  struct Request {
    const fault::RankMap& rank_map;  ///< Its `context_id` identifies the request, and is used only once.
    std::size_t bytes;
    std::function<void(const shm::Segment&)> prepare;  ///< Initialises the segment, on the rank that creates it.
    std::function<void()> watch{};                     ///< Called while waiting. Throws to end the wait.
    std::function<bool(int)> deserted{};  ///< Whether this job rank has left the parent group, though alive.
    std::optional<Duration> timeout{};    ///< By default that of `init`.
  };

  /// Returns a new segment that all members on this host share. The member with the lowest job rank creates it and
  /// sends it without waiting for the others to call; they wait only for that member. The store is not used, because
  /// the process that serves it may have exited.
  shm::Segment share(const Request& request);

 private:
  Runtime(Options options, TestHooks test_hooks, const Runtime* before);

  void enrol(fault::PeerTable& job, const std::vector<PeerRecord>& records);
  void join_hosts(fault::PeerTable& job, PeerRecord record);
  void distribute(const Request& request, const shm::FdMessage& fd_message);
  shm::FdMessage await(const Request& request, int founder);
  void keep_waiting(const Request& request, Duration lasted, int member) const;
  std::string headline(const Request& request, const std::string& text) const;

  Options options_;
  TestHooks test_hooks_;
  Duration rendezvous_timeout_{};
  std::shared_ptr<shm::FdExchange> fd_exchange_ = std::make_shared<shm::FdExchange>();
  std::string token_;
  std::vector<int> newcomers_;
  int local_rank_ = 0;
  int local_size_ = 0;
  Backend transport_;
  std::shared_ptr<transport::TcpStriping> tcp_;
  std::shared_ptr<trace::TraceWriter> trace_writer_;
  std::shared_ptr<const fault::PeerTable> job_;  // Null until the rendezvous is complete.
  std::optional<fault::ControlService> control_service_;
  std::shared_ptr<const fault::FinalizeGuard> finalize_guard_;
};

}  // namespace colligo::comm
