#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>
#include <vector>

namespace colligo::comm {

class Queue;

/// One run of a callback, or of a binding's task. Its *ancestors* are the activation that attached it, and that
/// activation's ancestors. They may be waiting for it, so it must never wait behind them.
class Activation : public std::enable_shared_from_this<Activation> {
 public:
  /// For a callback that this thread attaches now. `queue` holds the collective to which it is attached, and is null
  /// for a message.
  static std::shared_ptr<Activation> of_callback(const Queue* queue) {
    auto activation = of_task();
    activation->is_callback_ = true;
    activation->queue_ = current_ == nullptr || current_->is_ordered_in(queue) ? queue : nullptr;
    activation->time_ = in_callback() ? current_->time_ : clock_.fetch_add(2, std::memory_order_relaxed) + 1;
    return activation;
  }

  static std::shared_ptr<Activation> of_task() {
    auto activation = std::make_shared<Activation>();
    any_of_lineage([&](Activation& ancestor) {
      if (!ancestor.finished_) activation->ancestors_.push_back(ancestor.shared_from_this());
      return false;
    });
    return activation;
  }

  /// Runs `body`, as this thread's current activation.
  template <class Body>
  void run(Body&& body) {
    struct Scope {
      Activation* outer;
      ~Scope() {
        current_->finished_ = true;
        std::exchange(current_, outer)->ancestors_.clear();
      }
    } const scope{std::exchange(current_, this)};
    body();
  }

  /// Whether `test` holds for this thread's current activation or for an ancestor. It asks the innermost first.
  template <class Test>
  static bool any_of_lineage(Test test) {
    const auto holds = [&](const auto& ancestor) { return test(*ancestor); };
    return current_ != nullptr && (test(*current_) || std::ranges::any_of(current_->ancestors_, holds));
  }

  /// Valid only until this activation begins to run.
  bool descends_from(const Activation* other) const {
    return std::ranges::any_of(ancestors_, [&](const auto& ancestor) { return ancestor.get() == other; });
  }

  /// Whether the position in `queue` of a call that this thread makes now depends on timing. It does in a callback that
  /// has no place there.
  static bool is_unordered(const Queue* queue) { return current_ != nullptr && !current_->is_ordered_in(queue); }
  /// For a callback that loses its place before it ends.
  void lose_order() { queue_ = nullptr; }

  /// Logical time, which gives the order that the program would have if each callback ran as it was attached. It stands
  /// still during a callback, and is 0 for a task.
  std::uint64_t time() const { return time_; }
  static std::uint64_t now() { return in_callback() ? current_->time_ : clock_.load(std::memory_order_relaxed); }
  static bool in_callback() { return current_ != nullptr && current_->is_callback_; }
  /// The queue in which this thread's callback has its place, if any.
  static const Queue* own_queue() { return current_ != nullptr ? current_->queue_.load() : nullptr; }

 private:
  bool is_ordered_in(const Queue* queue) const { return !is_callback_ || queue == queue_; }

  static inline thread_local Activation* current_ = nullptr;
  static inline std::atomic<std::uint64_t> clock_ = 0;  // Even; callbacks have the odd times. Guards no data.

  std::vector<std::shared_ptr<Activation>> ancestors_;  // Those that had not finished at the start, innermost first.
  bool is_callback_ = false;
  std::uint64_t time_ = 0;
  std::atomic<const Queue*> queue_ = nullptr;  // Guards no data.
  std::atomic<bool> finished_ = false;         // Guards no data: a stale "false" only keeps an ancestor for longer.
};

}  // namespace colligo::comm
