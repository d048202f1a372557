#pragma once

#include <colligo/call.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/shape.hpp"
#include "device/host_group.hpp"
#include "device/stream_dependency.hpp"
#include "host/mailbox.hpp"

namespace colligo::device {

class VendorComm;
class Staging;
class Watchdog;

/// A group's ways to carry out calls on device memory: staged through the host, or by a vendor's library.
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

  /// The turn of a call that was admitted and not refused. If it throws, the group has failed.
  void run(const Call& call, StreamDependency& dependency, const std::string& subject, Duration timeout);

  /// What moves a message to or from `buffer`, after the work that its stream has now. Any thread may ask.
  /// Null for host memory, and if it sets `refusal`.
  std::unique_ptr<host::Copier> copier(const ConstBuffer& buffer, const char* subject, Duration timeout,
                                       std::string& refusal);

  /// After the last turn: waits until all data has moved, and frees what the routes hold.
  void close();

 private:
  using Place = std::pair<DeviceType, int>;

  /// One choice of a device by each rank.
  struct Seating {
    Place own;
    bool suits_vendor = false;
    std::shared_ptr<VendorComm> communicator;
  };

  void take_turn(const Call& call, StreamDependency& dependency, Watchdog& watchdog);
  Seating& compare_seats(Place own, Driver* driver);

  HostGroup group_;
  Backend backend_;
  bool always_stage_;
  std::map<Place, std::unique_ptr<Staging>> stagings_;
  std::map<std::string, Seating> seatings_;
  Seating* seating_ = nullptr;  // Of the last call that could go to a vendor.
  std::once_flag closed_;

  std::mutex mail_mutex_;
  std::map<Place, std::shared_ptr<void>> mail_streams_;
};

}  // namespace colligo::device
