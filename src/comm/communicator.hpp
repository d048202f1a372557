#pragma once

#include <colligo/group.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "coll/shm/collectives.hpp"
#include "comm/coalesced.hpp"
#include "comm/messages.hpp"
#include "comm/queue.hpp"
#include "comm/runtime.hpp"
#include "comm/transport_selector.hpp"
#include "device/messages.hpp"
#include "device/routes.hpp"

namespace colligo::comm {

/// `colligo::init`, with the parts that tests replace.
Group init(const Options& options, TestHooks test_hooks);

/// What a `Group` refers to. Thread-safe.
class Communicator {
 public:
  struct CommConfig {
    std::shared_ptr<Runtime> runtime;
    std::string name;
    std::uint64_t context_id;  ///< Equal on all members, and different for each of the job's groups.
    std::vector<int> members;  ///< Their ranks in the job.
    Duration timeout;
    bool placement_invariant;
    const fault::CommState* parent = nullptr;     ///< The group whose failure ends the wait for the members, if any.
    std::vector<std::int64_t> completed_calls{};  ///< Only of a shrunk group.
    std::vector<int> newcomers{};
    bool first = false;  ///< Whether it is the runtime's first group, which sets up what the later ones share.

    fault::RankMap rank_map() const { return {runtime->job(), name, context_id, members}; }
    /// Throws if there is no point in waiting for the members.
    void watch() const;
    /// A member who found the parent failed will not come.
    std::exception_ptr parent_error() const { return parent != nullptr ? parent->error() : nullptr; }
    /// Nor will one who has left it.
    bool deserted(int in_job) const;
    /// The memory of the members on this host: a `shm::Layout`, and then `extra` bytes.
    shm::Segment share_memory(std::size_t extra = 0) const;
  };

  /// Waits for all of the job's ranks, and returns the first handle.
  static Group form_world(const std::shared_ptr<Runtime>& runtime);

  const Runtime& runtime() const { return *runtime_; }
  const fault::CommState& comm_state() const { return *comm_state_; }
  bool forked() const { return fork_guard_.forked(); }

  void run(const Call& call);
  Work start(Call call);
  std::shared_ptr<const void> reserve_launch(const Device& device, const void* before) const {
    return routes_.reserve_launch(device, before);
  }
  /// A copy, because a task may drop the last handle to its group.
  std::shared_ptr<Queue> queue() const { return check_not_forked(), queue_; }
  std::shared_ptr<const void> claim(std::span<const ConstBuffer> written, std::span<const ConstBuffer> read) const;
  void run_coalesced(std::span<const Call> calls);
  Work start_coalesced(std::vector<Call> calls);

  /// Checks the arguments of a message, and ties it to its stream if it has one. Throws InvalidArgument.
  p2p::Transfer admit(p2p::Operation operation, const ConstBuffer& data, int peer, const MessageOptions& options);
  Messages& messages() const { return *messages_; }
  /// Takes the owner out of `options`.
  Work start(p2p::Operation operation, const ConstBuffer& data, int peer, MessageOptions& options);

  Group subgroup(const std::vector<int>& ranks) { return form_part(ranks, {}, comm_state_.get()); }
  Group new_group(const std::vector<int>& ranks, const GroupOptions& options) {
    return form_part(ranks, options, nullptr);
  }
  Group shrink();
  std::optional<Group> regrow(Duration patience);
  const std::vector<std::int64_t>& completed_calls() const { return completed_calls_; }
  const std::vector<int>& newcomers() const { return newcomers_; }
  void abort(const std::string& reason);
  std::exception_ptr error() const;
  void shutdown();

 private:
  Communicator(const CommConfig& config, fault::CommState::Setup setup);

  static std::shared_ptr<Communicator> create(const CommConfig& config, const shm::Segment& segment);
  static Group form(const CommConfig& config, const shm::Segment& segment);
  static Group form_even_if_failed(const CommConfig& config);
  Group form_part(const std::vector<int>& ranks, const GroupOptions& options, const fault::CommState* parent);
  void bypass_all_but(const std::vector<int>& members) const;
  static void release(Communicator* state);
  std::exception_ptr try_handshake(const CommConfig& config);
  std::unique_lock<std::mutex> begin_recovery(const char* subject);
  fault::Decision agree_on_survivors(std::int64_t note);
  void handshake(const CommConfig& config);
  void set_up_messages(const shm::Tuning& tuning);
  [[noreturn, gnu::cold, gnu::noinline]] void refuse(const char* subject, std::string_view why) const;
  void check_not_forked() const {
    if (forked()) refuse("", "a forked child cannot use its parent's group");
  }
  [[gnu::noinline]] std::unique_ptr<p2p::DeviceBuffer> check_and_open_buffer(const ConstBuffer& data,
                                                                             std::optional<Backend> backend,
                                                                             const char* subject, Duration timeout);
  [[gnu::cold, gnu::noinline]] Work refused_message() const;
  std::shared_ptr<device::StreamDependency> admit(Call& call) const;
  void perform(const Call& call, device::StreamDependency* dependency, bool unordered);
  void perform(std::span<const Call> calls, bool unordered);
  Duration begin_collective(std::optional<Kind> kind, const Call& first);
  template <class Calls, class Body>
  void finish_collective(const Calls& calls, const Call& first, std::string& refusal, bool unordered, Body body);
  template <class Calls, class Body>
  void carry_out(const Calls& calls, const Call& first, std::string& refusal, bool unordered, Body body);
  void check_all_are_unordered(std::string& refusal);
  bool is_unordered() const { return Activation::is_unordered(queue_.get()); }
  bool overlaps_a_call_in_flight(const Call& call) const;
  void run_on_host_memory(const Call& call);
  void give_up(const std::exception_ptr& error);
  void run(const Call& call, device::StreamDependency* dependency);
  template <class Perform>
  void run_queued(Perform perform_it);

  ForkGuard fork_guard_;
  std::shared_ptr<Runtime> runtime_;
  std::shared_ptr<fault::CommState> comm_state_;
  fault::StatusRegistry& registry_;
  coll::OpMonitor op_monitor_;
  coll::Collectives collectives_;
  std::optional<TransportSelector> selector_;  // If the group spans hosts...
  coll::Hierarchy* route_ = nullptr;           // ...and then, the way of the call in progress.
  std::once_flag closed_;
  device::Routes routes_;
  device::Messages device_messages_;
  Coalescer coalescer_;
  // Shared with their threads, because the last handle may be released on one of those.
  std::shared_ptr<Callbacks> callbacks_;
  std::shared_ptr<Queue> queue_;
  std::shared_ptr<Messages> messages_;

  std::mutex mutex_;
  std::map<std::uint64_t, std::uint64_t> subgroups_;  // How often each set of members has been asked for.
  bool shut_down_ = false;

  const std::vector<std::int64_t> completed_calls_;
  const std::vector<int> newcomers_;
  std::mutex recovering_;  // Held by `shrink` and `regrow`, and guards the two below.
  std::int64_t agreements_ = 0;
  bool shrunk_ = false;
};

}  // namespace colligo::comm
