#pragma once

#include <c10/util/ScopeExit.h>

#include <colligo/group.hpp>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "operation.hpp"
#include "unwaited.hpp"

namespace colligo::adapter {

/// A queued collective's place in the order in which all groups launch on its device.
///
/// The order is that of ProcessGroupNCCL, which launches a call as it is made and runs a callback as it is attached.
/// So a call keeps its place through the callbacks that were attached before the next device call was made, and the
/// calls that those callbacks make take places just before it.
class LaunchPlace {
 public:
  /// Takes the next place for `call`, which owns this object. Runs on the thread that makes the call. `reserve` also
  /// reserves the place in the library, which only a call that may go to a vendor's library needs.
  void take(const c10::intrusive_ptr<Operation>& call, const Group& group, const Device& device, bool reserve) {
    pending_.emplace(device.index);
    siblings_ = running != nullptr ? running->children() : outermost();
    std::unique_lock lock(siblings_->mutex);
    if (reserve) hold_ = group.reserve_launch(device, running != nullptr ? running->hold_.get() : nullptr);
    const auto previous = std::exchange(siblings_->last, call);
    LaunchPlace* const previous_place = std::exchange(siblings_->last_place, this);
    lock.unlock();
    if (!previous) return;
    previous->mark_callbacks([previous_place](Future&) {
      if (running == previous_place) running->give_up();
    });
  }

  /// Runs `step`, which executes the call and its callbacks, and then releases the place.
  template <class Step>
  void leave_after(Step step) {
    if (!siblings_) return step();
    LaunchPlace* const outer = std::exchange(running, this);
    const auto leave = c10::make_scope_exit([&] {
      running = outer;
      give_up();
      c10::intrusive_ptr<Operation> call;  // Released after the lock.
      const std::lock_guard lock(siblings_->mutex);
      if (siblings_->last_place == this) call = std::move(siblings_->last);
    });
    step();
  }

 private:
  /// A sequence of calls with the same parent: those made outside any callback, or those made by one call's callbacks.
  struct Siblings {
    std::mutex mutex;
    c10::intrusive_ptr<Operation> last;  ///< The latest call. Null once its `leave_after` has ended.
    LaunchPlace* last_place = nullptr;
  };

  static std::shared_ptr<Siblings> outermost() {
    static const auto* const one = new std::shared_ptr<Siblings>(std::make_shared<Siblings>());  // Never destroyed.
    return *one;
  }

  std::shared_ptr<Siblings> children() { return children_ ? children_ : children_ = std::make_shared<Siblings>(); }

  void give_up() {
    hold_.reset();
    pending_.reset();
  }

  /// The place whose `leave_after` this thread is in, if any.
  static inline thread_local LaunchPlace* running = nullptr;

  std::shared_ptr<Siblings> siblings_;  ///< Null for a call on the CPU.
  std::shared_ptr<Siblings> children_;
  std::shared_ptr<const void> hold_;
  std::optional<PendingCall> pending_;
};

}  // namespace colligo::adapter
