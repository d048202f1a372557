#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "device/adapter.hpp"
#include "device/detachable_worker.hpp"
#include "device/host_group.hpp"
#include "device/stream_dependency.hpp"
#include "device/watchdog.hpp"

namespace colligo::device {

/// A vendor's communicator, and the calls that are in flight on it after their turns have ended.
///
/// A thread watches those. It releases their owners as they land. If one cannot land, it fails the group and then
/// aborts the communicator, so that no stream stays stuck.
class VendorComm : public std::enable_shared_from_this<VendorComm> {
 public:
  /// `driver` is null for host memory.
  VendorComm(const HostGroup& group, Vendor& vendor, Driver* driver, int index);

  /// A collective, made once before all else.
  void connect(Watchdog& watchdog);

  /// Launches a call that the ranks have agreed on, and sets the dependency's `done`.
  void run(const Call& call, bool irregular, StreamDependency& dependency, Watchdog& watchdog);

  /// Sees the calls in flight to their end, and frees the vendor's communicator. The group may then be destroyed.
  void close();

 private:
  struct Flight {
    Watchdog watchdog;
    Event ready;
    std::shared_ptr<const void> owner;
    Event done{};  // Null until launched. Guarded by the mutex.
    Watchdog::Inquiry inquiry{};
  };

  void run_on_worker(Watchdog& watchdog, std::function<void()> body);
  void launch(const Call& call, bool irregular, const Device& stream, const StreamDependency& dependency,
              Watchdog& watchdog);
  void watch();
  bool tend();
  bool has_landed(Flight& flight, const Event& done);
  void abandon_flights();
  void land_before_exit();
  void release(int (*how)(Vendor::Comm));

  const HostGroup& group_;
  Adapter adapter_;
  int index_;
  std::shared_ptr<void> stream_;
  DetachableWorker worker_;
  std::shared_ptr<void> at_exit_;
  void* last_stream_ = nullptr;  // Of the last launch, which the next must follow. Used only in turns.
  Event last_done_;
  bool released_ = false;  // Used by the watcher, and after it has ended by `close`.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Flight>> flights_;
  bool launching_ = false;
  bool dozing_ = false;
  bool closed_ = false;
  std::thread watcher_;
};

}  // namespace colligo::device
