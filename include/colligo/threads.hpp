// How a language binding tells the library about its threads, for the detection of deadlocks.
#pragma once

#include <colligo/common.hpp>
#include <memory>
#include <thread>
#include <vector>

namespace colligo {

/// For a language binding, whose interpreter knows which threads may make calls.
///
/// A deadlock is an error only if no rank on it has another thread that could break it. By default every thread of the
/// program counts, except one that sleeps until another wakes it. After this call, the threads that `list` returns
/// count instead. `list` is called on a thread that waits in the library, only when a deadlock is suspected. It may
/// block, and may throw.
COLLIGO_API void set_thread_lister(std::vector<std::thread::native_handle_type> (*list)());

/// Marks this thread as blocked while it waits outside the library, for an event that only a call's completion or a
/// task of `Group::enqueue` can cause. Without this, the thread would count as able to break a deadlock.
class COLLIGO_API BindingWait {
 public:
  /// `timed` says whether the wait has a timeout.
  explicit BindingWait(bool timed);
  ~BindingWait();
  BindingWait(const BindingWait&) = delete;

  /// Call about every 20 ms, after finding that the wait must go on, with no lock held.
  void poll();

 private:
  struct State;

  bool timed_;
  std::unique_ptr<State> state_;
};

}  // namespace colligo
