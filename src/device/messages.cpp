#include "device/messages.hpp"

#include <colligo/error.hpp>
#include <cstring>

#include "device/memory.hpp"
#include "device/plugins.hpp"
#include "device/staged_message.hpp"
#include "device/vendor_comm.hpp"
#include "util/digest.hpp"

namespace colligo::device {
namespace {

using namespace std::chrono_literals;

/// Describes one side's device to the other. The receiver sends it as an invitation to use the vendor's library. The
/// sender replies with a proposal, its own `DeviceInfo` and the communicator's id, which the receiver accepts or
/// declines.
struct DeviceInfo {
  std::uint64_t identity;
  std::uint32_t type;
  std::uint32_t names_vendor;  // Whether the caller chose the vendor's library, and not `automatic`.

  std::string text() const { return {reinterpret_cast<const char*>(this), sizeof *this}; }

  static DeviceInfo from(std::string_view text) {
    DeviceInfo info{};
    check_wire(text.size() >= sizeof info);
    std::memcpy(&info, text.data(), sizeof info);
    return info;
  }
};

/// Estimates how long staging a message takes, at 5 GB/s. A sender waits at most this long for both devices to be idle.
Duration time_to_stage(std::size_t bytes) { return 5ms + std::chrono::nanoseconds(bytes / 5); }

}  // namespace

/// What the messages to and from one of this rank's devices share. Used under the message engine's lock.
struct Messages::Endpoint {
  /// A communicator between this device and one of a peer's.
  struct Pair {
    std::shared_ptr<VendorComm> comm;  // Created by the first transfer that both ranks have started.
    std::string id;  // The vendor's unique id. Until `comm` exists, the one that this rank has proposed, if any.
  };

  Endpoint(Driver& its_driver, const Device& device)
      : driver(its_driver),
        order(LaunchOrder::of(device)),
        identity(Digest().add(driver.identity(device.index)).value()),
        streams(std::make_shared<CopyStreams>(driver.open_stream(device.index), driver.open_stream(device.index))) {}

  Driver& driver;
  LaunchOrder& order;
  std::uint64_t identity;
  std::shared_ptr<CopyStreams> streams;
  std::optional<bool> has_library;
  std::map<std::pair<int, std::uint64_t>, Pair> pairs;  // By the peer and its device's identity.
  std::optional<DetachableWorker> worker;               // Runs the vendor's transfers, one at a time.
};

class Messages::Message final : public p2p::DeviceBuffer {
 public:
  Message(std::shared_ptr<fault::CommState> comm_state, std::shared_ptr<Endpoint> endpoint, const Buffer& buffer,
          Backend backend, Watchdog watchdog)
      : comm_state_(std::move(comm_state)),
        endpoint_(std::move(endpoint)),
        buffer_(buffer),
        backend_(backend),
        staged_(endpoint_->driver, buffer, endpoint_->streams, std::move(watchdog)) {}

  // Waits briefly for a vendor transfer that is still running. That happens only if the group has failed, so the
  // transfer is about to be aborted.
  ~Message() override {
    if (transfer_.valid()) poll_briefly([this] { return is_ready(transfer_); });
  }

  bool ready() override { return staged_.ready(); }
  void restart_timeout() override { staged_.watchdog().restart(); }
  ConstBytes read(std::size_t at) override { return staged_.read(at); }
  void write(ConstBytes next) override { staged_.write(next); }
  void write_when_ready(ConstBytes next) override { staged_.write_when_ready(next); }

  bool finished() override {
    if (!transfer_.valid()) return staged_.finished();
    if (!is_ready(transfer_)) return false;
    transfer_.get();
    return true;
  }

  std::string invite(std::size_t bytes) override { return may_use_vendor(bytes) ? own_info().text() : ""; }

  std::optional<std::string> propose(int destination, std::string_view invitation) override {
    const DeviceInfo own = own_info();
    const DeviceInfo theirs = DeviceInfo::from(invitation);
    // NCCL refuses two ranks on one device by default, so try that only if both ranks named the backend explicitly.
    const bool suits = own.identity != theirs.identity || (own.names_vendor != 0 && theirs.names_vendor != 0);
    if (destination == comm_state_->rank() || own.type != theirs.type || !suits ||
        !may_use_vendor(buffer_.size_bytes())) {
      return std::nullopt;
    }
    peer_ = destination;
    pair_ = &endpoint_->pairs[{destination, theirs.identity}];
    if (!pair_->comm && pair_->id.empty()) {
      on_device(&endpoint_->driver, buffer_.device.index, [&] { pair_->id = library().make_id(place_in_pair()); });
    }
    if (!give_up_) give_up_.emplace(time_to_stage(buffer_.size_bytes()));
    if (next_try_.passed()) hold_ = endpoint_->order.try_launch_alone();
    if (hold_ && !(declined_ && give_up_->passed())) return own.text() + pair_->id;
    hold_ = nullptr;
    return give_up_->passed() ? std::nullopt : std::optional("");
  }

  bool accept(int source, std::size_t bytes, std::string_view proposal) override {
    const DeviceInfo theirs = DeviceInfo::from(proposal);
    hold_ = endpoint_->order.try_launch_alone();
    if (!hold_) return false;
    peer_ = source;
    pair_ = &endpoint_->pairs[{source, theirs.identity}];
    if (!pair_->comm) pair_->id = proposal.substr(sizeof theirs);
    start_transfer(false, bytes);
    return true;
  }

  void answered(bool accepted) override {
    if (accepted) return start_transfer(true, buffer_.size_bytes());
    hold_ = nullptr;
    declined_ = true;
    // If two ranks propose to each other at once, both decline. The higher rank backs off, so that the lower goes
    // first.
    if (comm_state_->rank() > peer_) next_try_ = Deadline(back_off_ *= 2);
  }

 private:
  Vendor& library() const { return vendor(vendor_backend(buffer_.device.type)); }

  /// Whether this side could move `bytes` through NCCL or RCCL. oneCCL is never used, because it cannot abort a
  /// transfer whose peer is lost.
  bool may_use_vendor(std::size_t bytes) {
    const DeviceType type = buffer_.device.type;
    if (bytes < least_for_vendor || type == DeviceType::xpu || endpoint_->order.has_graphs()) return false;
    if (backend_ != Backend::automatic && backend_ != vendor_backend(type)) return false;
    if (!endpoint_->has_library) endpoint_->has_library = has_vendor(type);
    return endpoint_->has_library == true;
  }

  DeviceInfo own_info() const {
    return {endpoint_->identity, static_cast<std::uint32_t>(buffer_.device.type), backend_ != Backend::automatic};
  }

  VendorRank place_in_pair() const {
    return {.rank = comm_state_->rank() < peer_ ? 0 : 1, .size = 2, .device = buffer_.device.index};
  }

  void start_transfer(bool sending, std::size_t bytes) {
    if (!pair_->comm)
      pair_->comm = std::make_shared<VendorComm>(*comm_state_, library(), &endpoint_->driver, place_in_pair());
    if (!endpoint_->worker) endpoint_->worker.emplace();
    const auto launch = [sending, data = buffer_.data, bytes](Adapter& adapter, const Device& stream) {
      adapter.launch_message(sending, data, bytes, 1 - adapter.rank, stream);
    };
    // It needs no `ready` event, because the caller's stream has already reached this message.
    StreamDependency dependency;
    dependency.stream = buffer_.device;
    transfer_ = endpoint_->worker->start([comm_state = comm_state_, comm = pair_->comm, id = pair_->id, launch,
                                          dependency, hold = std::move(hold_),
                                          watchdog = staged_.watchdog().for_message_with(peer_)]() mutable {
      try {
        if (!comm->connected()) comm->connect(id, watchdog);
        comm->run(launch, dependency, nullptr, watchdog, true);
      } catch (const Error& error) {
        watchdog.fail(error.what());
      }
    });
  }

  std::shared_ptr<fault::CommState> comm_state_;
  std::shared_ptr<Endpoint> endpoint_;
  Buffer buffer_;
  Backend backend_;
  StagedMessage staged_;

  int peer_ = 0;
  Endpoint::Pair* pair_ = nullptr;
  LaunchOrder::Hold hold_;  // From this rank's proposal or acceptance until the transfer has finished.
  std::optional<Deadline> give_up_;
  bool declined_ = false;
  Duration back_off_ = 100us;
  Deadline next_try_{Duration::zero()};
  std::future<void> transfer_;
};

Messages::Messages(std::shared_ptr<fault::CommState> comm_state, Backend backend, bool always_stage)
    : comm_state_(std::move(comm_state)), backend_(backend), always_stage_(always_stage) {}

Messages::~Messages() = default;

std::unique_ptr<p2p::DeviceBuffer> Messages::open(const Buffer& buffer, std::optional<Backend> backend,
                                                  const char* subject, Duration timeout, std::string& refusal) {
  try {
    Driver& driver = check_device_memory(buffer);
    if (driver.capturing(buffer.device)) {
      throw Error("graph capture takes only collectives: a message is matched on the host each time");
    }
    if (buffer.count == 0) return nullptr;
    const std::lock_guard lock(mutex_);
    auto& endpoint = endpoints_[{buffer.device.type, buffer.device.index}];
    if (!endpoint) endpoint = std::make_shared<Endpoint>(driver, buffer.device);
    return std::make_unique<Message>(comm_state_, endpoint, buffer,
                                     always_stage_ ? Backend::shm : backend.value_or(backend_),
                                     Watchdog(*comm_state_, subject, timeout));
  } catch (const Error& error) {
    refusal = error.what();
    return nullptr;
  }
}

void Messages::close() {
  std::unique_lock lock(mutex_);
  const auto endpoints = std::exchange(endpoints_, {});
  lock.unlock();
  for (const auto& [device, endpoint] : endpoints) {
    if (!endpoint) continue;
    for (const auto& [peer, pair] : endpoint->pairs) {
      if (pair.comm) pair.comm->close();
    }
  }
}

}  // namespace colligo::device
