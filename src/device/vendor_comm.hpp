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
/// A watcher thread polls those calls, and releases each `Call::owner` when done. If a call cannot finish, it fails the
/// group and then aborts the communicator, so that no stream stays stuck.
class VendorComm : public std::enable_shared_from_this<VendorComm> {
 public:
  /// Enqueues one call's work on `stream`. It may outlive `run`, so it must not capture by reference.
  using Launch = std::function<void(Adapter& adapter, const Device& stream)>;

  /// `driver` is null for host memory.
  VendorComm(fault::CommState& comm_state, Vendor& vendor, Driver* driver, const VendorRank& self);

  /// One rank calls `make_id`, and then every rank calls `connect` with that id, once and before any launch.
  std::string make_id(Watchdog& watchdog);
  void connect(const std::string& id, Watchdog& watchdog);
  bool connected() const { return adapter_.comm != nullptr; }

  /// Launches a call that the ranks have agreed on, and sets `dependency.done` if the caller's stream must wait for it.
  /// Keeps `hold` until the call has finished on the device. If `wait_for_device`, returns only then, so that the call
  /// cannot fail after it has returned.
  void run(const Launch& launch, StreamDependency& dependency, LaunchOrder::Hold hold, Watchdog& watchdog,
           bool wait_for_device);

  /// Waits until the device has finished all calls so far. Throws if the group has failed by then.
  void await_calls();

  /// Waits for the calls in flight of a failed group. Returns the sequence number of the first call that returned to
  /// its caller but may have invalid outputs, or INT64_MAX if there is none.
  std::int64_t first_invalid_call();

  /// Waits for the calls in flight, and frees the vendor's communicator. The `CommState` may then be destroyed.
  void close();

 private:
  struct InFlight {
    Watchdog watchdog;
    Event ready;
    std::shared_ptr<const void> owner;
    LaunchOrder::Hold hold;
    std::string earlier_error;  // `Vendor::last_error` from before the launch.
    bool returns_early;         // Whether the caller goes on before the call has finished.
    Event done{};               // Null until launched. Guarded by the mutex.
    Watchdog::HangCheck hang_check{};
  };

  void run_on_worker(Watchdog& watchdog, const std::function<void()>& body);
  void enqueue(const Launch& launch, const Device& stream, const StreamDependency& dependency, Watchdog& watchdog);
  void capture(const Launch& launch, const StreamDependency& dependency, Watchdog& watchdog);
  void begin_launch(const std::shared_ptr<InFlight>& call);
  bool check_not_failed();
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
  LaunchOrder::Hold graphs_;  // From the first captured call until `close`.
  // The stream of the last launch, which the next launch must follow. Used only by the running call.
  void* last_stream_ = nullptr;
  Event last_done_;
  std::atomic<bool> aborted_ = false;  // Set after the group has failed, and before the abort frees any stream.
  std::atomic<bool> stopped_ = false;  // Set when the abort has ended the kernels, or has given up on them.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<InFlight>> in_flight_;
  // Watches for failures on behalf of graph replays, which may run at any time. Null until a call is captured.
  std::shared_ptr<Watchdog> replays_;
  std::int64_t first_invalid_ = std::numeric_limits<std::int64_t>::max();
  Deadline no_abort_before_{Duration::zero()};
  bool launching_ = false;
  bool watcher_sleeps_ = false;
  bool closed_ = false;
  std::thread watcher_;
};

}  // namespace colligo::device
