#include "device/routes.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>
#include <set>

#include "base/digest.hpp"
#include "device/memory.hpp"
#include "device/plugins.hpp"
#include "device/staging.hpp"
#include "device/vendor_comm.hpp"

namespace colligo::device {
namespace {

// What a rank tells the others along with its call.
constexpr std::uint8_t moved_flag = 1;  // Its device is not that of the last call.
constexpr std::uint8_t irregular_flag = 2;

bool always_stages(std::optional<Backend> backend) {
  return backend == Backend::shm || is_transport(backend.value_or(Backend::automatic));
}

bool has_library(DeviceType type) {
  try {
    vendor(vendor_backend(type));
    return true;
  } catch (const InvalidArgument&) {
    return false;
  }
}

void check_backend(Backend backend, DeviceType type) {
  if (backend == Backend::automatic || always_stages(backend)) return;
  if (backend != vendor_backend(type)) {
    throw Error(fmt::format("the backend \"{}\" does not serve {} memory", name(backend), name(type)));
  }
  vendor(backend);
}

/// Copies straight between the device and the mailbox's rings, which the driver stages by itself.
class MessageCopier final : public host::Copier {
 public:
  MessageCopier(Driver& driver, const Device& caller, std::shared_ptr<void> stream, Watchdog watchdog)
      : driver_(driver),
        index_(caller.index),
        ready_(driver.record(caller)),
        stream_(std::move(stream)),
        watchdog_(std::move(watchdog)) {}

  void copy(void* to, const void* from, std::size_t bytes) override {
    watchdog_.await(driver_, std::exchange(ready_, nullptr));
    const Device stream{.index = index_, .stream = stream_.get()};
    driver_.copy(stream, to, from, bytes);
    const Event copied = driver_.record(stream);
    try {
      watchdog_.await(driver_, copied);
    } catch (...) {
      poll_briefly([&] { return driver_.reached(copied); });
      throw;
    }
  }

 private:
  Driver& driver_;
  int index_;
  Event ready_;
  std::shared_ptr<void> stream_;
  Watchdog watchdog_;
};

}  // namespace

Routes::Routes(HostGroup group, Backend backend, bool always_stage)
    : group_(std::move(group)), backend_(backend), always_stage_(always_stage) {}

Routes::~Routes() = default;

StreamDependency Routes::admit(Call& call) const {
  Backend backend = call.backend.value_or(backend_);
  if (always_stage_ && !always_stages(backend)) backend = Backend::shm;
  call.backend = backend;
  if (!call.refusal.empty()) return {};
  StreamDependency dependency;
  dependency.stream = sample_of(call).device;
  try {
    if (dependency.stream.type == DeviceType::cpu) {
      check_host_memory(call, group_.rank(), call.refusal);
    } else {
      dependency.driver = &check_device_memory(call, group_.rank());
      dependency.ready = dependency.driver->record(dependency.stream);
    }
    check_backend(backend, dependency.stream.type);
  } catch (const Error& error) {
    call.refusal = error.what();
  }
  if (!call.refusal.empty()) return {};
  dependency.owner = call.owner;
  return dependency;
}

void Routes::run(const Call& call, StreamDependency& dependency, const std::string& subject, Duration timeout) {
  if (dependency.driver == nullptr && always_stages(call.backend)) return group_.run(call);
  Watchdog watchdog(group_.link, fmt::format("{} ({})", subject, name(call.kind)), timeout);
  try {
    take_turn(call, dependency, watchdog);
  } catch (const Aborted&) {
    throw;
  } catch (const Error& error) {
    watchdog.fail(error.what());  // Which throws the group's failure, if it has one already.
  }
}

void Routes::take_turn(const Call& call, StreamDependency& dependency, Watchdog& watchdog) {
  const Place own(dependency.stream.type, dependency.driver != nullptr ? dependency.stream.index : 0);
  const bool moved = seating_ == nullptr || seating_->own != own;
  const bool irregular = is_irregular(call, group_.rank(), group_.size());
  const auto [longest, flags] = group_.agree(call, (moved ? moved_flag : 0) | (irregular ? irregular_flag : 0));
  if (longest == 0) return;

  // Every choice from here on rests on what all ranks know alike.
  const bool any_irregular = (flags & irregular_flag) != 0;
  if (!always_stages(call.backend) && vendor_serves(call, any_irregular)) {
    if ((flags & moved_flag) != 0) seating_ = &compare_seats(own, dependency.driver);
    if (call.backend != Backend::automatic || seating_->suits_vendor) {
      auto& communicator = seating_->communicator;
      if (!communicator) {
        communicator =
            std::make_shared<VendorComm>(group_, vendor(vendor_backend(own.first)), dependency.driver, own.second);
        communicator->connect(watchdog);
      }
      return communicator->run(call, any_irregular, dependency, watchdog);
    }
  }
  if (dependency.driver == nullptr) return group_.run(call);

  auto& staging = stagings_[own];
  if (!staging) staging = std::make_unique<Staging>(group_, *dependency.driver, own.second);
  // The host waits, rather than the copies, so that a call that fails leaves none behind a stuck stream.
  watchdog.await(*dependency.driver, dependency.ready);
  staging->run(call, longest, watchdog);
}

Routes::Seating& Routes::compare_seats(Place own, Driver* driver) {
  struct Offer {
    std::uint64_t device;
    std::uint32_t type;
    std::uint32_t has_library;
  };
  const std::string identity = driver != nullptr ? driver->identity(own.second) : "";
  const Offer mine{Digest().add(identity).value(), static_cast<std::uint32_t>(own.first), has_library(own.first)};
  std::vector<Offer> offers(group_.size());
  group_.run({.kind = Kind::all_gather, .output = offers, .input = std::span(&mine, 1)});

  std::set<std::uint64_t> devices;
  for (const Offer& offer : offers) {
    if (offer.has_library != 0) devices.insert(offer.device);
  }
  Seating& seating = seatings_[{reinterpret_cast<const char*>(offers.data()), offers.size() * sizeof(Offer)}];
  seating.own = own;
  seating.suits_vendor = devices.size() == offers.size();
  return seating;
}

std::unique_ptr<host::Copier> Routes::copier(const ConstBuffer& buffer, const char* subject, Duration timeout,
                                             std::string& refusal) {
  if (buffer.device.type == DeviceType::cpu) {
    check_host_memory(buffer, refusal);
    return nullptr;
  }
  try {
    Driver& driver = check_device_memory(buffer);
    const std::lock_guard lock(mail_mutex_);
    auto& stream = mail_streams_[{buffer.device.type, buffer.device.index}];
    if (!stream) stream = driver.open_stream(buffer.device.index);
    return std::make_unique<MessageCopier>(driver, buffer.device, stream, Watchdog(group_.link, subject, timeout));
  } catch (const Error& error) {
    refusal = error.what();
    return nullptr;
  }
}

void Routes::close() {
  std::call_once(closed_, [this] {
    for (auto& [key, seating] : seatings_) {
      if (seating.communicator) seating.communicator->close();
    }
    seating_ = nullptr;
    seatings_.clear();
    stagings_.clear();
  });
}

}  // namespace colligo::device
