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

namespace colligo::comm {

struct PeerRecord;

/// What tests replace.
struct TestHooks {
  /// Ranks that are threads must share one mapping, or a race detector sees nothing.
  std::function<shm::Segment(const Descriptor&)> map = shm::map_memory;
  std::optional<shm::Tuning> tuning{};
  std::string machine{};  ///< Ranks that give different names take each other for different hosts.
};

/// What all the groups that descend from one `init` share. Thread-safe.
class Context {
 public:
  /// Meets the job's other ranks.
  Context(Options options, TestHooks test_hooks) : Context(std::move(options), std::move(test_hooks), nullptr) {}

  /// Meets them again, along with the processes that wait to take the places of lost ones.
  std::shared_ptr<Context> rejoin() const { return std::shared_ptr<Context>(new Context(options_, test_hooks_, this)); }
  /// The ranks that did so in this rendezvous.
  const std::vector<int>& newcomers() const { return newcomers_; }

  /// The caller's options, with the rank, size, store and timeout filled in.
  const Options& options() const { return options_; }
  const TestHooks& test_hooks() const { return test_hooks_; }
  const std::shared_ptr<const fault::PeerTable>& job() const { return job_; }
  fault::ControlService& control_service() { return *control_service_; }

  /// This rank's place among the job's ranks on this host, and their number.
  int local_rank() const { return local_rank_; }
  int local_size() const { return local_size_; }

  /// The transport that was asked for, or `automatic`.
  Backend transport() const { return transport_; }

  /// Null unless the user wants a trace.
  const std::shared_ptr<trace::TraceWriter>& trace_writer() const { return trace_writer_; }

  struct Request {
    const fault::RankMap& rank_map;  ///< Its key is used once.
    std::size_t bytes;
    std::function<void(const shm::Segment&)> prepare;  ///< Called on the rank that makes the memory.
    std::function<void()> watch{};                     ///< Called while waiting, to throw if there is no point.
    std::function<bool(int)> deserted{};               ///< Whether that rank of the job, though alive, will not come.
  };

  /// Gives all members on this host the same new memory. The one with the lowest rank in the job makes it and does not
  /// wait for the others, who wait only for that one. The store is not involved, since its host may have finished.
  shm::Segment share(const Request& request);

 private:
  Context(Options options, TestHooks test_hooks, const Context* before);

  void enrol(fault::PeerTable& job, const std::vector<PeerRecord>& records);
  void join_hosts(fault::PeerTable& job, PeerRecord record);
  void hand_out(const Request& request, const shm::FdMessage& fd_message);
  shm::FdMessage await(const Request& request, int founder);
  void keep_waiting(const Request& request, Duration lasted, int member) const;
  std::string headline(const Request& request, const std::string& text) const;

  Options options_;
  TestHooks test_hooks_;
  Duration meeting_timeout_{};
  std::shared_ptr<shm::FdExchange> fd_exchange_ = std::make_shared<shm::FdExchange>();
  std::string token_;
  std::vector<int> newcomers_;
  int local_rank_ = 0;
  int local_size_ = 0;
  Backend transport_;
  std::shared_ptr<trace::TraceWriter> trace_writer_;
  std::shared_ptr<const fault::PeerTable> job_;  // Null until the job has met.
  std::optional<fault::ControlService> control_service_;
  std::shared_ptr<const fault::FinalizeGuard> finalize_guard_;
};

}  // namespace colligo::comm
