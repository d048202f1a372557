#include "comm/waiter.hpp"

#include <colligo/threads.hpp>

#include "fault/deadlock_detector.hpp"
#include "fault/hang_detector.hpp"
#include "util/block_cache.hpp"

namespace colligo {
namespace comm {
namespace {

constexpr const char* callback_subject = "a callback";

}  // namespace

struct Waiter::State {
  static void* operator new(std::size_t bytes) { return allocate_block(bytes); }
  static void operator delete(void* block) { free_block(block, sizeof(State)); }

  /// Calls `action` with each of the calls that `awaited` stands for.
  template <class Action>
  void for_each_call(Action action) const {
    for (Completion* const completion : awaited) action(*completion);
    for (const std::shared_ptr<Completion>& origin : origins) action(*origin);
  }

  std::span<Completion* const> awaited;
  std::vector<std::shared_ptr<Completion>> origins{};  // The calls that awaited callbacks follow.
  Stopwatch stopwatch{};
  std::optional<fault::BlockedThread> blocked{};
  std::unique_ptr<fault::DeadlockDetector> deadlock_detector{};
  Duration next_search = fault::DeadlockDetector::period;
};

void Waiter::Delete::operator()(State* state) const {
  const bool for_another = std::ranges::any_of(state->awaited, &Completion::done);
  state->for_each_call([&](Completion& call) { call.remove_waiter(for_another); });
  delete state;
}

void Waiter::poll() {
  if (!state_) {
    auto state = std::make_unique<State>(awaited_);
    for (const Completion* completion : awaited_) {
      if (auto origin = completion->pending_origin()) state->origins.push_back(std::move(origin));
    }
    state->for_each_call([](Completion& call) { call.add_waiter(); });
    state_.reset(state.release());
  }
  const Duration lasted = state_->stopwatch.read();
  if (lasted < fault::HangDetector::threshold) return;

  const fault::RankMap& rank_map = executor_.comm_state().rank_map();
  // A binding passes `Duration::max()` for no limit.
  const auto is_timed = [this] { return deadline_ && deadline_->left() < std::chrono::years(10); };
  if (!state_->blocked) state_->blocked.emplace(rank_map.job->registry->threads(), is_timed());
  if (!on_library_thread() || !needs_only_callbacks()) return state_->blocked->poll();

  const fault::Id self = rank_map.id(executor_.comm_state().rank());
  state_->blocked->poll(
      fault::Wait{rank_map.context_id, rank_map.name, fault::Wait::callback, callback_subject, {self}, lasted});
  look_for_deadlock(lasted);
}

bool Waiter::needs_only_callbacks() const {
  return !awaited_.empty() && std::ranges::all_of(awaited_, [](const Completion* completion) {
    return completion->is_callback() && !completion->pending_origin();
  });
}

/// Runs the deadlock search for a callback that waits only for other callbacks. No call is pending, so no hang detector
/// would run it.
void Waiter::look_for_deadlock(Duration lasted) {
  const fault::RankMap& rank_map = executor_.comm_state().rank_map();
  std::unique_ptr<fault::DeadlockDetector>& detector = state_->deadlock_detector;
  if (lasted >= state_->next_search) {
    state_->next_search = lasted + fault::DeadlockDetector::period;
    if (!detector)
      detector = std::make_unique<fault::DeadlockDetector>(rank_map, fault::Wait::callback, callback_subject);
    detector->search();
  }
  if (const auto deadlock = detector ? detector->poll_once() : std::nullopt) {
    std::rethrow_exception(fault::deadlock_failure(rank_map, callback_subject, *deadlock).error());
  }
}

}  // namespace comm

struct BindingWait::State {
  explicit State(bool timed) : blocked(registry->threads(), timed) {}

  std::shared_ptr<fault::StatusRegistry> registry = fault::StatusRegistry::of_this_process();
  fault::BlockedThread blocked;
};

BindingWait::BindingWait(bool timed) : timed_(timed) {}
BindingWait::~BindingWait() = default;

void BindingWait::poll() {
  if (!state_) state_ = std::make_unique<State>(timed_);
  state_->blocked.poll();
}

}  // namespace colligo
