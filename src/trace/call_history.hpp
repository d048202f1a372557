#pragma once

#include <array>
#include <atomic>
#include <vector>

#include "trace/entry.hpp"

namespace colligo::trace {

/// A sequence of `times` consecutive calls with the same `entry`.
struct Run {
  Entry entry;
  std::int64_t after = 0;  ///< The number of the last collective that began before the run did.
  std::int64_t times = 0;
};

/// A ring buffer of the latest `Run`s. One thread at a time writes, with no read-modify-write; any thread may read.
/// Neither blocks the other.
class CallHistory {
 public:
  static constexpr std::uint64_t capacity = 7;

  /// Records a call. If `may_fold` and `entry` equals the previous entry, extends the last run instead of starting one.
  void add(const Entry& entry, std::int64_t after, bool may_fold) {
    const std::uint64_t runs = runs_.load(std::memory_order_relaxed);
    if (Slot& last = slots_[(runs - 1) % slots_.size()]; may_fold && runs > 0 && last.holds(entry)) {
      last.times.store(last.times.load(std::memory_order_relaxed) + 1, std::memory_order_release);
      return;
    }
    Slot& slot = slots_[runs % slots_.size()];
    slot.what.store(entry.what, std::memory_order_release);
    slot.count.store(entry.count, std::memory_order_release);
    slot.tag.store(entry.tag, std::memory_order_release);
    slot.function.store(entry.function, std::memory_order_release);
    slot.type.store(entry.type, std::memory_order_release);
    slot.op_name.store(entry.op_name, std::memory_order_release);
    slot.after.store(after, std::memory_order_release);
    slot.times.store(1, std::memory_order_release);
    runs_.store(runs + 1, std::memory_order_release);
  }

  /// Returns the runs, newest first. Leaves out any that the writer overwrote during the read.
  std::vector<Run> read() const {
    std::vector<Run> found;
    found.reserve(capacity);
    for (std::uint64_t run = runs_.load(std::memory_order_acquire); run-- > 0;) {
      const Slot& slot = slots_[run % slots_.size()];
      const auto load = [](const auto& field) { return field.load(std::memory_order_acquire); };
      const Entry entry{load(slot.what),     load(slot.count), load(slot.tag),
                        load(slot.function), load(slot.type),  load(slot.op_name)};
      const Run copy{entry, load(slot.after), load(slot.times)};
      if (runs_.load(std::memory_order_acquire) - run > capacity) break;
      found.push_back(copy);
    }
    return found;
  }

 private:
  // Each release store to a field pairs with the acquire load in `read`. A reader that sees part of a newer run
  // therefore also sees the `runs_` stored before that run, and discards its copy. `slots_` has one slot beyond
  // `capacity`, for the run being written.
  struct Slot {
    /// Whether this slot records `entry`. Only the writer may call it, since its loads are relaxed.
    bool holds(const Entry& entry) const {
      const auto is = [](const auto& field, auto value) { return field.load(std::memory_order_relaxed) == value; };
      return is(what, entry.what) && is(count, entry.count) && is(tag, entry.tag) && is(function, entry.function) &&
             is(type, entry.type) && is(op_name, entry.op_name);
    }

    std::atomic<std::uint64_t> what, count;
    std::atomic<std::int64_t> tag, after, times;
    std::atomic<const char*> function, op_name;
    std::atomic<const Label::Type*> type;
  };

  std::atomic<std::uint64_t> runs_ = 0;
  std::array<Slot, capacity + 1> slots_{};
};

}  // namespace colligo::trace
