#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <limits>
#include <memory>
#include <mutex>
#include <thread>

#include "device/adapter.hpp"
#include "device/detachable_worker.hpp"
#include "device/stream_dependency.hpp"
#include "device/watchdog.hpp"

namespace colligo::device {

/// A vendor's communicator, and the calls that have been launched on it and have not finished.
///
/// A thread watches those calls, and releases their owners as they finish. If one cannot finish, the thread fails the
/// group and then aborts the communicator, so that no stream stays stuck.
class VendorComm : public std::enable_shared_from_this<VendorComm> {
 public:
  /// Enqueues one call's work on the stream. It may be kept, so it must not refer to its maker's variables.
  using Launch = std::function<void(Adapter& adapter, const Device& stream)>;

  /// `driver` is null for host memory.
  VendorComm(fault::CommState& comm_state, Vendor& vendor, Driver* driver, const VendorRank& self);

  /// One rank makes the id, and then all connect with it, once and before all else.
  std::string make_id(Watchdog& watchdog);
  void connect(const std::string& id, Watchdog& watchdog);
  bool connected() const { return adapter_.comm != nullptr; }

  /// Launches a call that the ranks have agreed on, and sets `dependency.done`. Keeps `hold` until the call has
  /// finished. With `to_the_end` it returns only then, and so the call cannot fail after it has returned.
  void run(const Launch& launch, StreamDependency& dependency, LaunchOrder::Hold hold, Watchdog& watchdog,
           bool to_the_end);

  /// Waits until the device has finished all calls so far. Throws if the group has failed by then.
  void await_calls();

  /// For a group that has failed. Waits for the calls in flight, and returns the number of the first one that returned
  /// but may not have finished whole. Without such a call the number is larger than any.
  std::int64_t first_invalid_call();

  /// Waits for the calls in flight, and frees the vendor's communicator. The link may then be destroyed.
  void close();

 private:
  struct InFlight {
    Watchdog watchdog;
    Event ready;
    std::shared_ptr<const void> owner;
    LaunchOrder::Hold hold;
    std::string earlier_error;  // The vendor's text from before the launch.
    bool returns_early;         // Whether the caller goes on before the call has finished.
    Event done{};               // Null until launched. Guarded by the mutex.
    Watchdog::Inquiry inquiry{};
  };

  void run_on_worker(Watchdog& watchdog, const std::function<void()>& body);
  void enqueue(const Launch& launch, const Device& stream, const StreamDependency& dependency, Watchdog& watchdog);
  void capture(const Launch& launch, const StreamDependency& dependency, Watchdog& watchdog);
  void begin_launch(const std::shared_ptr<InFlight>& call);
  bool group_is_sound();
  bool is_launching();
  [[noreturn]] void await_abort();

  void watch();
  bool retire_finished_calls();
  bool has_finished(InFlight& call);
  void mark_invalid(const InFlight& call);
  void abort();
  void release(bool orderly);
  void finish_before_exit();

  fault::CommState& comm_state_;
  VendorRank self_;
  Adapter adapter_;
  Vendor::Comm parent_ = nullptr;  // See `Vendor::Comms`.
  std::shared_ptr<void> stream_;
  DetachableWorker worker_;
  std::shared_ptr<void> at_exit_;
  void* last_stream_ = nullptr;  // Of the last launch, which the next must follow. Used only in a call.
  Event last_done_;
  std::atomic<bool> aborted_ = false;  // Set after the group has failed, and before the abort frees any stream.
  std::atomic<bool> stopped_ = false;  // Set when the abort has ended the kernels, or has given up on them.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<InFlight>> in_flight_;
  std::shared_ptr<Watchdog> replays_;  // For all replays of captured calls. Nothing tells us when those run.
  std::int64_t first_invalid_ = std::numeric_limits<std::int64_t>::max();
  Deadline no_abort_before_{Duration::zero()};
  bool launching_ = false;
  bool watcher_sleeps_ = false;
  bool closed_ = false;
  std::thread watcher_;
};

}  // namespace colligo::device
