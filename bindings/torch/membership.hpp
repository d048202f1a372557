// Creating, splitting, shrinking and reconfiguring a backend's group. The ranks that a change leaves out take no part:
// they may be dead, frozen or busy. Only `reconfigure` needs a store, because it may add processes.
#pragma once

#include <torch/headeronly/version.h>

#include <algorithm>
#include <atomic>
#include <colligo/torch.hpp>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "batch.hpp"
#include "store.hpp"
#include "work_queue.hpp"

namespace colligo::adapter {

/// The base of `Adapter` that manages the group's lifetime and members.
class Membership : public TorchBackend {
 public:
  /// The constructor's arguments. `meet` performs the rendezvous and fills them in.
  struct CreationArgs {
    colligo::Options options;    ///< Includes the rank and the size. If it has no timeout, calls use the group's.
    std::optional<Group> group;  ///< None while the backend waits for `reconfigure`.
    std::shared_ptr<Store>
        root_store;  ///< The store without any group's prefix, which all of the job's processes share.

    static CreationArgs meet(colligo::Options options, std::shared_ptr<Store> root_store = nullptr) {
      const GilRelease blocking;
      if (!options.interrupted) options.interrupted = interpreter.interrupted;
      std::optional<Group> group;
      raise_if(failure_of([&] { group = colligo::init(options); }));
      options.rank = group->rank();
      options.size = group->size();
      if (!root_store) root_store = group->store();
      return {std::move(options), std::move(group), std::move(root_store)};
    }
  };

  explicit Membership(const CreationArgs& origin)
      : TorchBackend(origin.options.rank.value(), origin.options.size.value()),
        inherited_{.name = origin.options.name,
                   .backend = origin.options.backend,
                   .placement_invariant = origin.options.placement_invariant,
                   .interrupted = origin.options.interrupted},
        root_store_(origin.root_store),
        timeout_(origin.options.timeout.value_or(unset)),
        queue_(origin.group ? WorkQueue::open(*origin.group, abort_hooks_) : nullptr) {
    c10d::Backend::init();
  }

  const std::string getBackendName() const override { return "colligo"; }  // NOLINT(readability-const-return-type)

  /// Returns a new object each time, because torch modifies the one that it gets.
  c10::intrusive_ptr<Options> getBackendOptions() override {
    const Duration timeout = timeout_;
    return c10::make_intrusive<Options>(
        "colligo", timeout == unset ? kBackendDefaultTimeout : std::chrono::floor<std::chrono::milliseconds>(timeout));
  }

  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = to_duration(timeout); }

  /// Whether it has a group, of which `part` can make another.
  bool has_members() const { return queue_if_any() != nullptr; }

  /// Creates the group of `ranks`, which include this one, on this group's runtime.
  CreationArgs part(const std::vector<int>& ranks, const GroupOptions& options) const {
    const GilRelease blocking;
    CreationArgs origin{inherited_, std::nullopt, root_store_};
    raise_if(failure_of([&] { origin.group = queue()->group().new_group(ranks, options); }));
    origin.options.rank = origin.group->rank();
    origin.options.size = origin.group->size();
    origin.options.name = options.name;
    origin.options.timeout = options.timeout;
    origin.options.placement_invariant = options.placement_invariant.value_or(inherited_.placement_invariant);
    return origin;
  }

  int local_rank() const { return queue()->group().local_rank(); }

  void setSequenceNumberForGroup() override {}  // Every rank counts from 0.
  std::uint64_t getSequenceNumberForGroup() override { return sequence_number_; }

  void shutdown() override {
    if (const auto queue = queue_if_any()) queue->close();
  }

  void abort() override {
    const auto queue = queue_if_any();
    if (!queue) return;
    queue->group().abort();
    queue->unseen_failure()->take();
  }

  c10d::ErrorType getError() override {
    const auto queue = queue_if_any();
    return status_for<c10d::ErrorType>(queue ? queue->group().error() : nullptr);
  }

  bool supportsSplitting() const override { return true; }

  /// Ignores `store`, because torch may pass the same one for splits of two different groups.
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    for (const int rank : ranks) check_rank("split", rank);
    if (std::ranges::count(ranks, rank_) == 0) return nullptr;
    const std::string name = c10::str("ranks [", c10::Join(", ", ranks), "] of ", queue()->group().name());
    return make(part(ranks, {.name = name, .timeout = timeout_in(options)}));
  }

  bool supportsShrinking() const override { return true; }

  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<std::int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& options) override {
    constexpr int abort_first = 1;  // Torch's SHRINK_ABORT, which only its Python defines.
    for (const std::int64_t rank : excluded) check_rank("shrink", rank);
    if (std::ranges::count(excluded, rank_) > 0) throw backend_error("colligo: shrink: an excluded rank cannot call");
    if ((flags & ~abort_first) != 0) throw backend_error(c10::str("colligo: shrink: unknown flags ", flags));

    const Group group = queue()->group();
    const std::string without = c10::str("without [", c10::Join(", ", std::set(excluded.begin(), excluded.end())), "]");
    // Abort first. A rank that is blocked in a call of this group would never join the new one.
    if (flags == abort_first) group.abort("it goes on " + without);
    std::vector<int> ranks;
    for (int rank = 0; rank < size_; ++rank) {
      if (std::ranges::count(excluded, rank) == 0) ranks.push_back(rank);
    }
    return make(
        part(ranks, {.name = group.name() + " " + without, .timeout = timeout_in(options), .others_are_lost = true}));
  }

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return true; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override { return handle_; }

  /// Blocks until the new group exists, and returns a completed `Work`. If it throws, the old group is unchanged.
  c10::intrusive_ptr<c10d::Work> reconfigure(const c10d::ReconfigureOptions& request) override {
    std::vector<std::string> handles = in_rank_order(request);
    const auto place = std::ranges::find(handles, handle_);
    if (place == handles.end()) throw backend_error("colligo: reconfigure: this rank's own handle is not listed");

    colligo::Options options = inherited_;
    options.rank = static_cast<int>(place - handles.begin());
    options.size = static_cast<int>(handles.size());
    options.timeout = timeout_for(request.timeout.value_or(c10d::kUnsetTimeout));
    options.name += c10::str(" #", request.uuid);
    handles.push_back(std::to_string(request.uuid));
    options.store = std::make_shared<PrefixedStore>(root_store_, handles);
    const Group group = CreationArgs::meet(options).group.value();

    auto queue = WorkQueue::open(group, abort_hooks_);
    std::unique_lock lock(queue_mutex_);
    queue.swap(queue_);
    lock.unlock();
    rank_ = group.rank();
    size_ = group.size();
    sequence_number_ = 0;
    // `request.timeout` limits only the rendezvous, but `init` has made it the group's default, so override it for
    // calls.
    if (request.timeout && timeout_.load() == unset) setTimeout(kBackendDefaultTimeout);
    if (queue) {
      queue->group().abort("it was reconfigured");
      queue->close();
    }
    return c10::make_intrusive<Batch>(rank_, Batch::Parts());
  }
#endif

#ifdef C10D_BACKEND_HAS_HOOKS
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 15
  bool supportsAbortHooks() const override { return true; }
#endif
  void registerAbortHook(std::int64_t id, c10d::AbortHook hook) override { abort_hooks_->add(id, std::move(hook)); }
  void unregisterAbortHook(std::int64_t id) override { abort_hooks_->remove(id); }
#endif

 protected:
  /// Creates an object of the derived class, for the result of `split` or `shrink`.
  virtual c10::intrusive_ptr<c10d::Backend> make(const CreationArgs& origin) const = 0;

  std::shared_ptr<WorkQueue> queue() const {
    if (auto queue = queue_if_any()) return queue;
    throw backend_error("colligo: a group made with enable_reconfigure has no members until it is reconfigured");
  }

  std::optional<Duration> timeout_for(std::chrono::milliseconds asked) const {
    const Duration timeout = asked == c10d::kUnsetTimeout ? timeout_.load() : to_duration(asked);
    return timeout == unset ? std::nullopt : std::optional(timeout);
  }

  colligo::Backend route() const { return inherited_.backend; }
  std::uint64_t next_sequence_number() { return ++sequence_number_; }

 private:
  static constexpr Duration unset = Duration::min();

  std::shared_ptr<WorkQueue> queue_if_any() const {
    const std::lock_guard lock(queue_mutex_);
    return queue_;
  }

  void check_rank(const char* call, std::int64_t rank) const {
    if (rank >= 0 && rank < size_) return;
    throw backend_error(c10::str("colligo: ", call, ": rank ", rank, " is out of range for a group of ", size_));
  }

  std::optional<Duration> timeout_in(const c10::intrusive_ptr<Options>& given) const {
    return timeout_for(given ? given->timeout : c10d::kUnsetTimeout);
  }

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  static constexpr std::string_view handle_version = "colligo/1/";

  /// Returns a unique handle. It contains `rank`, zero-padded, so that handles sort by their backends' original ranks.
  static std::string draw_handle(int rank) {
    const std::string digits = std::to_string(rank);
    std::random_device random;
    return c10::str(handle_version, std::string(10 - digits.size(), '0'), digits, "/", random(), "-", random());
  }

  static std::vector<std::string> in_rank_order(const c10d::ReconfigureOptions& request) {
    const auto listed = [](const auto& all) { return std::vector<std::string>(all.begin(), all.end()); };
    std::vector<std::string> given = std::visit(listed, request.handles);
    for (const std::string& handle : given) {
      if (handle.starts_with(handle_version)) continue;
      throw backend_error(c10::str("colligo: reconfigure: \"", handle, "\" is not a handle of Colligo's"));
    }
    std::vector<std::string> sorted = given;
    std::sort(sorted.begin(), sorted.end());
    if (const auto twin = std::adjacent_find(sorted.begin(), sorted.end()); twin != sorted.end()) {
      throw backend_error(c10::str("colligo: reconfigure: the handle \"", *twin, "\" is listed twice"));
    }
    return std::holds_alternative<std::vector<std::string>>(request.handles) ? given : sorted;
  }

  const std::string handle_ = draw_handle(rank_);
#endif

  const colligo::Options inherited_;  ///< The options that pass to groups from `split`, `shrink` and `reconfigure`.
  const std::shared_ptr<Store> root_store_;
  const std::shared_ptr<AbortHooks> abort_hooks_ = std::make_shared<AbortHooks>();
  std::atomic<Duration> timeout_;
  std::atomic<std::uint64_t> sequence_number_ = 0;

  /// Guards `queue_`, because a watchdog thread may call `abort` or `getError` during `reconfigure`.
  mutable std::mutex queue_mutex_;
  std::shared_ptr<WorkQueue> queue_;
};

}  // namespace colligo::adapter
