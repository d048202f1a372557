#pragma once

#include <colligo/call.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "device/host_group.hpp"
#include "device/stream_dependency.hpp"
#include "util/shape.hpp"

namespace colligo::device {

class VendorComm;
class Staging;
class Watchdog;

/// Runs a group's collectives on device memory by one of two routes: staged through the host, or on a vendor's library.
/// Nothing is loaded, allocated or started until a call needs it.
class Routes {
 public:
  /// `backend` is the default for calls that name none. `always_stage` overrides both, and stages every call.
  Routes(HostGroup group, Backend backend, bool always_stage);
  ~Routes();

  /// Whether this class handles `call`, valid or not: calls on device memory, and calls on host memory for oneCCL.
  bool handles(const Call& call) const {
    if (call.kind == Kind::barrier) return false;
    return sample_of(call).device.type != DeviceType::cpu || call.backend.value_or(backend_) == Backend::ccl;
  }

  /// Resolves `call.backend`, checks the buffers, and records the stream's position and the place in the launch order.
  /// Sets `call.refusal` if a check fails and it is not set yet. Call this on the caller's thread, as the call is made.
  StreamDependency admit(Call& call) const;

  /// Takes a place for the group in the launch order of `device`.
  LaunchOrder::Hold reserve_launch(const Device& device, const void* before = nullptr) const {
    return LaunchOrder::of(device).reserve(this, before);
  }

  /// Runs a call that `admit` has accepted. If this throws, the group has failed. Returns "", or the reason if all
  /// ranks refuse the call after comparing it.
  std::string run(const Call& call, StreamDependency& dependency, const std::string& subject, Duration timeout);

  /// Returns how many of the first `returned` calls also finished on the device. For a failed group, after its last
  /// call.
  std::int64_t finished_calls(std::int64_t returned);

  /// Waits until all data has moved, and frees the routes' resources. Call it after the last call.
  void close();

 private:
  using DeviceId = std::pair<DeviceType, int>;

  /// One mapping of ranks to devices. Each needs a vendor's communicator of its own.
  struct Assignment {
    DeviceId own;
    bool suits_vendor = false;
    std::shared_ptr<VendorComm> comm;
  };

  std::string route(const Call& call, StreamDependency& dependency, Watchdog& watchdog);
  void run_on_vendor(const Call& call, bool irregular, StreamDependency& dependency, Watchdog& watchdog);
  void log_route(DeviceId device, std::string_view route) const;
  Assignment& compare_devices(DeviceId own, Driver* driver);
  [[noreturn]] void fail_for_partial_capture(bool captured);

  HostGroup group_;
  Backend backend_;
  bool always_stage_;
  // Whether the job continues after a failure. If so, a vendor's call returns only once the device has finished it, so
  // that no survivor computes with the output of a call that fails later.
  bool survives_failures_;
  std::map<DeviceId, std::unique_ptr<Staging>> stagings_;
  std::map<std::string, Assignment> assignments_;
  Assignment* assignment_ = nullptr;  // That of the last call that could go to a vendor.
  std::mutex closing_;                // Serialises `finished_calls` and `close`.
};

}  // namespace colligo::device
