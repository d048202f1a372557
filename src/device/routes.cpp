#include "device/routes.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>
#include <set>

#include "bootstrap/launchers.hpp"
#include "device/memory.hpp"
#include "device/plugins.hpp"
#include "device/staging.hpp"
#include "device/vendor_comm.hpp"
#include "util/digest.hpp"
#include "util/log.hpp"
#include "util/rank_format.hpp"
#include "util/settings.hpp"

namespace colligo::device {
namespace {

// Flags that each rank sends with its call's signature. `agree` returns their OR over all ranks.
constexpr std::uint8_t moved_flag = 1;  // The rank's device is not the one in `assignment_`.
constexpr std::uint8_t irregular_flag = 2;
constexpr std::uint8_t captured_flag = 4;  // Its stream is capturing a graph...
constexpr std::uint8_t eager_flag = 8;     // ...or is not.

bool always_stages(std::optional<Backend> backend) {
  return backend == Backend::shm || is_transport(backend.value_or(Backend::automatic));
}

void check_backend(Backend backend, DeviceType type) {
  if (backend == Backend::automatic || always_stages(backend)) return;
  if (backend != vendor_backend(type)) {
    throw Error(fmt::format("the backend \"{}\" does not serve {} memory", name(backend), name(type)));
  }
  vendor(backend);
}

constexpr const char* cannot_capture =
    "graph capture takes only calls that go to NCCL or RCCL, and this one would be staged through the host";

bool job_survives_failures() {
  const auto policy = settings::read(settings::on_failure);
  return policy && *policy != "stop";
}

}  // namespace

Routes::Routes(HostGroup group, Backend backend, bool always_stage)
    : group_(std::move(group)),
      backend_(backend),
      always_stage_(always_stage),
      survives_failures_(job_survives_failures()) {}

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
      dependency.captured = dependency.driver->capturing(dependency.stream);
      const bool capturable = !always_stages(backend) && dependency.stream.type != DeviceType::xpu;
      if (dependency.captured && !capturable) throw Error(cannot_capture);
      if (!dependency.captured) dependency.ready = dependency.driver->record(dependency.stream);
      if (!always_stages(backend)) dependency.place = reserve_launch(dependency.stream);
    }
    check_backend(backend, dependency.stream.type);
  } catch (const Error& error) {
    call.refusal = error.what();
  }
  if (!call.refusal.empty()) return {};
  dependency.owner = call.owner;
  return dependency;
}

std::string Routes::run(const Call& call, StreamDependency& dependency, const std::string& subject, Duration timeout) {
  if (dependency.driver == nullptr && always_stages(call.backend)) return group_.run(call), "";
  Watchdog watchdog(group_.comm_state, fmt::format("{} ({})", subject, name(call.kind)), timeout);
  try {
    return route(call, dependency, watchdog);
  } catch (const Aborted&) {
    throw;
  } catch (const Error& error) {
    watchdog.fail(error.what());  // If the group has already failed, this throws that failure instead.
  }
}

/// Compares the call between ranks, and then runs it on the vendor's library if all ranks can, and otherwise staged.
std::string Routes::route(const Call& call, StreamDependency& dependency, Watchdog& watchdog) {
  const DeviceId own(dependency.stream.type, dependency.driver != nullptr ? dependency.stream.index : 0);
  std::uint8_t own_flags = dependency.captured ? captured_flag : eager_flag;
  if (assignment_ == nullptr || assignment_->own != own) own_flags |= moved_flag;
  if (is_irregular(call, group_.rank(), group_.size())) own_flags |= irregular_flag;
  const auto [longest, flags] = group_.agree(call, own_flags);
  if ((flags & captured_flag) != 0 && (flags & eager_flag) != 0) fail_for_partial_capture(dependency.captured);
  if (longest == 0) return {};

  // From here on, every branch depends only on values that are equal on all ranks, so all take the same route.
  const bool irregular = (flags & irregular_flag) != 0;
  if (!always_stages(call.backend) && vendor_serves(call, irregular)) {
    if ((flags & moved_flag) != 0) assignment_ = &compare_devices(own, dependency.driver);
    if (call.backend != Backend::automatic || assignment_->suits_vendor) {
      run_on_vendor(call, irregular, dependency, watchdog);
      return {};
    }
  }
  if (dependency.captured) return cannot_capture;
  if (dependency.driver == nullptr) return group_.run(call), "";

  dependency.place.reset();
  auto& staging = stagings_[own];
  if (!staging) {
    log_route(own, always_stages(call.backend) ? "staged, as asked"
                   : !vendor_serves(call, irregular)
                       ? "staged where the vendor's library lacks the operation"
                       : "staged, because ranks share a device or lack the vendor's library");
    staging = std::make_unique<Staging>(group_, *dependency.driver, own.second);
  }
  // Wait for the caller's stream on the host. If the copy streams waited instead, a failed call would leave copies
  // queued behind a stuck stream.
  watchdog.await(*dependency.driver, dependency.ready);
  // Wait for the group's earlier vendor calls, which may still be using the same buffers.
  if (assignment_ != nullptr && assignment_->comm && assignment_->own == own) assignment_->comm->await_calls();
  staging->run(call, longest, watchdog);
  return {};
}

void Routes::run_on_vendor(const Call& call, bool irregular, StreamDependency& dependency, Watchdog& watchdog) {
  // Wait for this group's place in the launch order before connecting. Like a kernel, connecting waits for peers, and
  // it may wait for the device.
  LaunchOrder::Hold hold;
  if (dependency.driver != nullptr) {
    LaunchOrder& order = LaunchOrder::of(dependency.stream);
    poll_until([&] { return hold || (hold = order.try_launch(this)); }, [&] { watchdog.check_launch_order(); });
  }
  auto& comm = assignment_->comm;
  if (!comm) {
    const Backend backend = vendor_backend(dependency.stream.type);
    Vendor& library = vendor(backend);
    const VendorRank self{.rank = group_.rank(),
                          .size = group_.size(),
                          .local_rank = group_.local_rank,
                          .local_size = group_.local_size,
                          .job_on_one_host = group_.local_size == group_.job_size,
                          .under_mpiexec = backend == Backend::ccl && bootstrap::find_launch().serves_mpi,
                          .device = dependency.driver != nullptr ? dependency.stream.index : -1};
    log_route(assignment_->own, fmt::format("made by {}", name(backend)));
    comm = std::make_shared<VendorComm>(group_.comm_state, library, dependency.driver, self);
    // Broadcast the id in the group. Unlike the store, the group detects a lost rank, and works after the process that
    // served the store has exited.
    std::string id = self.rank == 0 ? comm->make_id(watchdog) : std::string(library.id_bytes, '\0');
    group_.run({.kind = Kind::broadcast, .output = id});
    comm->connect(id, watchdog);
  }
  const auto launch = [call, irregular](Adapter& adapter, const Device& stream) {
    adapter.launch(call, irregular, stream);
  };
  comm->run(launch, dependency, std::move(hold), watchdog, survives_failures_);
}

void Routes::log_route(DeviceId device, std::string_view route) const {
  log_at(LogLevel::info, group_.comm_state.members()[group_.rank()], "group {:?}: calls on {}:{} are {}",
         group_.comm_state.name(), name(device.first), device.second, route);
}

/// All-gathers each rank's device, and returns the `Assignment` for that combination.
Routes::Assignment& Routes::compare_devices(DeviceId own, Driver* driver) {
  struct Choice {
    std::uint64_t device;
    std::uint32_t type;
    std::uint32_t has_library;
  };
  const std::string identity = driver != nullptr ? driver->identity(own.second) : "";
  const Choice mine{Digest().add(identity).value(), static_cast<std::uint32_t>(own.first), has_vendor(own.first)};
  std::vector<Choice> choices(group_.size());
  group_.run({.kind = Kind::all_gather, .output = choices, .input = std::span(&mine, 1)});

  std::set<std::uint64_t> devices;
  for (const Choice& choice : choices) {
    if (choice.has_library != 0) devices.insert(choice.device);
  }
  Assignment& assignment =
      assignments_[{reinterpret_cast<const char*>(choices.data()), choices.size() * sizeof(Choice)}];
  assignment.own = own;
  assignment.suits_vendor = devices.size() == choices.size();
  return assignment;
}

/// Fails the group with a Mismatch that lists which ranks capture the call. The ranks that run it now would otherwise
/// wait until the others replay their graphs.
void Routes::fail_for_partial_capture(bool captured) {
  std::vector<std::uint8_t> all(group_.size());
  const std::uint8_t own = captured ? 1 : 0;
  group_.run({.kind = Kind::all_gather, .output = all, .input = std::span(&own, 1)});
  std::vector<RanksByValue> buckets;
  for (int rank = 0; rank < group_.size(); ++rank) {
    add_rank(buckets, all[rank] != 0 ? "captures the call in a graph" : "runs the call now", rank);
  }
  const std::string subject = fmt::format("call {}", group_.comm_state.call());
  group_.comm_state.fail({Fault::mismatch, minority(buckets),
                          group_.comm_state.headline(subject, "ranks disagree" + list_views(buckets))});
}

std::int64_t Routes::finished_calls(std::int64_t returned) {
  const std::lock_guard lock(closing_);
  for (const auto& [devices, assignment] : assignments_) {
    if (assignment.comm) returned = std::min(returned, assignment.comm->first_invalid_call() - 1);
  }
  return returned;
}

void Routes::close() {
  const std::lock_guard lock(closing_);
  for (const auto& [devices, assignment] : std::exchange(assignments_, {})) {
    if (assignment.comm) assignment.comm->close();
  }
  assignment_ = nullptr;
  stagings_.clear();
}

}  // namespace colligo::device
