#pragma once

#include <colligo/group.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "coll/shm/collectives.hpp"
#include "comm/coalesced.hpp"
#include "comm/context.hpp"
#include "comm/progress_engine.hpp"
#include "comm/queue.hpp"
#include "comm/transport_selector.hpp"
#include "device/messages.hpp"
#include "device/routes.hpp"

namespace colligo::group {

/// `colligo::init`, with the parts that tests replace.
Group init(const Options& options, context::Seams seams);

/// What a `Group` refers to. Thread-safe.
class State {
 public:
  struct Charter {
    std::shared_ptr<context::Context> context;
    std::string name;
    std::uint64_t key;         ///< Equal on all members, and different for each of the job's groups.
    std::vector<int> members;  ///< Their ranks in the job.
    const host::Link* parent = nullptr;
    std::vector<std::int64_t> completed_calls{};  ///< Only of a shrunk group.
    std::vector<int> newcomers{};

    host::Party party() const { return {context->job(), name, key, members}; }
    /// Throws if there is no point in waiting for the members.
    void watch() const;
    /// A member who found the parent failed will not come.
    std::exception_ptr parent_error() const { return parent != nullptr ? parent->error() : nullptr; }
    /// Nor will one who has left it.
    bool deserted(int in_job) const;
    /// The memory of the members on this host.
    host::Segment share_memory() const;
  };

  /// Waits for all of the job's ranks, and returns the first handle.
  static Group form_world(const std::shared_ptr<context::Context>& context);

  const context::Context& context() const { return *context_; }
  const host::Link& link() const { return *link_; }
  bool forked() const { return origin_.forked(); }

  void run(const Call& call);
  Work start(Call call);
  std::shared_ptr<const void> reserve_launch(const Device& device, const void* before) const {
    return routes_.reserve_launch(device, before);
  }
  void run_coalesced(std::span<const Call> calls);
  Work start_coalesced(std::vector<Call> calls);
  Work transfer(bool sending, Buffer data, int peer, MessageOptions options, bool blocking);
  Group subgroup(const std::vector<int>& ranks);
  Group shrink();
  std::optional<Group> regrow(Duration patience);
  const std::vector<std::int64_t>& completed_calls() const { return completed_calls_; }
  const std::vector<int>& newcomers() const { return newcomers_; }
  void abort(const std::string& reason);
  std::exception_ptr error() const;
  void shutdown();

 private:
  State(const Charter& charter, host::Link::Setup setup);

  static std::shared_ptr<State> create(const Charter& charter, const host::Segment& segment);
  static Group form(const Charter& charter, const host::Segment& segment);
  static Group form_regardless(const Charter& charter);
  static void release(State* state);
  std::exception_ptr try_to_meet(const Charter& charter);
  std::unique_lock<std::mutex> begin_recovery(const char* subject);
  health::Verdict confer(std::int64_t note);
  void meet(const Charter& charter);
  void check_origin() const;
  std::shared_ptr<device::StreamDependency> admit(Call& call) const;
  void perform(const Call& call, device::StreamDependency* dependency);
  void perform(std::span<const Call> calls);
  Duration begin_turn(std::optional<Kind> kind, std::optional<Duration> timeout);
  template <class Calls, class Body>
  void finish_turn(const Calls& calls, const Call& first, std::string& refusal, Body body);
  template <class Calls, class Body>
  void carry_out(const Calls& calls, const Call& first, std::string& refusal, Body body);
  void run_on_host_memory(const Call& call);
  void give_up(const std::exception_ptr& error);
  void run(const Call& call, device::StreamDependency* dependency);
  template <class Perform>
  void run_queued(Perform perform_it);
  template <class Wait>
  void see_through(Completion& completion, Wait wait);

  Origin origin_;
  std::shared_ptr<context::Context> context_;
  std::shared_ptr<host::Link> link_;
  host::Board& board_;
  host::Turn turn_;
  host::Collectives collectives_;
  std::optional<Network> network_;  // If the group spans hosts...
  Hierarchy* way_ = nullptr;        // ...and then, the way of the call in progress.
  std::once_flag closed_;
  device::Routes routes_;
  device::Messages device_messages_;
  Coalescer coalescer_;
  // Shared with their threads, because the last handle may be released on one of those.
  std::shared_ptr<Queue> queue_;
  std::shared_ptr<Courier> courier_;
  std::shared_ptr<Callbacks> callbacks_;

  std::mutex mutex_;
  std::map<std::uint64_t, std::uint64_t> subgroups_;  // How often each set of members has been asked for.
  bool shut_down_ = false;

  const std::vector<std::int64_t> completed_calls_;
  const std::vector<int> newcomers_;
  std::mutex recovering_;  // Held by `shrink` and `regrow`, and guards the two below.
  std::int64_t agreements_ = 0;
  bool shrunk_ = false;
};

}  // namespace colligo::group
