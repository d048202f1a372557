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

/// A group's ways to carry out collectives on device memory: staged through the host, or by a vendor's library.
/// Nothing is loaded, allocated or started until a call needs it.
class Routes {
 public:
  /// `backend` is for calls that name none. With `always_stage` none counts.
  Routes(HostGroup group, Backend backend, bool always_stage);
  ~Routes();

  /// Whether `call`, valid or not, comes here. Of calls on host memory only those for oneCCL do.
  bool concern(const Call& call) const {
    if (call.kind == Kind::barrier) return false;
    return sample_of(call).device.type != DeviceType::cpu || call.backend.value_or(backend_) == Backend::ccl;
  }

  /// To be called by whoever makes the call, at once. Settles the call's backend, and its refusal unless it has one.
  StreamDependency admit(Call& call) const;

  /// Takes a place for the group in the launch order of `device`.
  LaunchOrder::Hold reserve_launch(const Device& device, const void* before = nullptr) const {
    return LaunchOrder::of(device).reserve(this, before);
  }

  /// Carries out a call that was admitted and not refused. If it throws, the group has failed. Returns why all ranks
  /// refuse the call after all, which is usually nothing.
  std::string run(const Call& call, StreamDependency& dependency, const std::string& subject, Duration timeout);

  /// After the last call of a group that has failed: how many of the first `returned` calls also finished on the
  /// device.
  std::int64_t finished_calls(std::int64_t returned);

  /// After the last call: waits until all data has moved, and frees what the routes hold.
  void close();

 private:
  using DeviceId = std::pair<DeviceType, int>;

  /// One choice of a device by each rank.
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
  // A job that goes on after a failure must not compute with the output of a call that may yet fail. So there a call
  // returns only once the device has finished it.
  bool survives_failures_;
  std::map<DeviceId, std::unique_ptr<Staging>> stagings_;
  std::map<std::string, Assignment> assignments_;
  Assignment* assignment_ = nullptr;  // Of the last call that could go to a vendor.
  std::mutex closing_;                // Held by the two methods that come after the last call.
};

}  // namespace colligo::device
