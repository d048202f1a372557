#include "device/rig.hpp"

#include <dlfcn.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "util/deadline.hpp"
#include "util/settings.hpp"

namespace colligo::test {
namespace {

void* load(const std::string& name) {
  void* library = dlopen(name.c_str(), RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return library;
}

void* load_beside_tests(const char* name) {
  return load(std::filesystem::read_symlink("/proc/self/exe").parent_path() / "device-libraries" / name);
}

// The plugins take the libraries that the process has already, so loading the stand-ins is all that it takes.
Platform choose_platform() {
  const std::string name = settings::read("TEST_DEVICE").value_or("simulated-cuda");
  if (name == "cuda") return {DeviceType::cuda, false, Backend::nccl};
  if (name == "hip") return {DeviceType::hip, false, Backend::rccl};
  if (name == "xpu")
    return {DeviceType::xpu, false, settings::read("ONEAPI_DEVICE_SELECTOR") ? Backend::shm : Backend::ccl};
  if (name == "simulated-cuda") {
    load_beside_tests("libcuda.so.1");
    load_beside_tests("libnccl.so.2");
    return {DeviceType::cuda, true, Backend::nccl};
  }
  if (name != "simulated-hip") throw std::runtime_error("TEST_DEVICE names no device: " + name);
  load_beside_tests("libamdhip64.so.7");
  load_beside_tests("librccl.so.1");
  return {DeviceType::hip, true, Backend::rccl};
}

template <class... Arguments>
void call_native(const Device& device, const char* cuda, const char* hip, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(native(cuda, hip));
  device::driver(device.type).with_device(device.index, [&] { ASSERT_EQ(function(arguments...), 0) << cuda; });
}

template <auto Member, class... Arguments>
void count_calls(device::Vendor& vendor, std::atomic<int>& calls, int (*original)(Arguments...)) {
  static const auto kept = std::pair(original, &calls);
  vendor.*Member = [](Arguments... arguments) {
    ++*kept.second;
    return kept.first(arguments...);
  };
}

template <auto... Members>
bool count_calls(device::Vendor& vendor, std::atomic<int>& calls) {
  (count_calls<Members>(vendor, calls, vendor.*Members), ...);
  return true;
}

}  // namespace

const Platform& platform() {
  static const Platform chosen = choose_platform();
  return chosen;
}

void* native(const char* cuda, const char* hip) {
  const DeviceType type = platform().type;
  if (type == DeviceType::xpu) return dlsym(load_beside_tests("sycl_rig.so"), hip);
  if (type == DeviceType::cuda) return dlsym(load("libcuda.so.1"), cuda);
  return dlsym(load(platform().simulated ? "libamdhip64.so.7" : "libamdhip64.so"), hip);
}

std::atomic<int>& vendor_calls(Backend backend) {
  using V = device::Vendor;
  static std::atomic<int> calls;
  [[maybe_unused]] static const bool counting =
      count_calls<&V::broadcast, &V::reduce, &V::all_reduce, &V::all_gather, &V::reduce_scatter, &V::send, &V::recv>(
          device::vendor(backend), calls);
  return calls;
}

Hold::Hold(const Device& stream) {
  using Flag = std::shared_ptr<std::atomic<bool>>;
  void (*wait)(void*) = [](void* flag) {
    const std::unique_ptr<Flag> released(static_cast<Flag*>(flag));
    eventually([&] { return (*released)->load(); });
  };
  call_native(stream, "cuLaunchHostFunc", stream.type == DeviceType::xpu ? "hold_queue" : "hipLaunchHostFunc",
              stream.stream, wait, static_cast<void*>(new Flag(released_)));
}

Gpu::Gpu(int index, bool default_stream) : driver_(device::driver(platform().type)) {
  const int count = driver_.count();
  if (count == 0) throw std::runtime_error("there is no device");
  stream_ = driver_.open_stream(index % count);
  device_ = {platform().type, index % count,
             default_stream && platform().type != DeviceType::xpu ? nullptr : stream_.get()};
}

Gpu::~Gpu() {
  try {
    finish();
    for (void* address : allocations_) {
      if (device_.type == DeviceType::xpu) {
        call_native(device_, "", "free_on_queue", address, device_.stream);
      } else {
        call_native(device_, "cuMemFree_v2", "hipFree", address);
      }
    }
  } catch (...) {
    ADD_FAILURE() << "the device could not be cleaned up";
  }
}

Buffer Gpu::allocate(std::size_t count, Dtype dtype) {
  void*& address = allocations_.emplace_back();
  const std::size_t bytes = std::max<std::size_t>(count * size_of(dtype), 1);
  if (device_.type == DeviceType::xpu) {
    call_native(device_, "", "allocate_on_queue", &address, bytes, device_.stream);
  } else {
    call_native(device_, "cuMemAlloc_v2", "hipMalloc", &address, bytes);
  }
  return {address, count, dtype, device_};
}

void Gpu::copy(const Buffer& to, const ConstBuffer& from) const {
  if (from.count > 0) driver_.copy(device_, to.data, from.data, from.size_bytes());
}

void Gpu::finish() const {
  const device::Event event = record();
  ASSERT_TRUE(eventually([&] { return driver_.reached(event); })) << "the stream is stuck";
}

Buffer Gpu::upload(const ConstBuffer& values) {
  const Buffer buffer = allocate(values.count, values.dtype);
  copy(buffer, values);
  finish();
  return buffer;
}

void on_devices(Backend backend, Job job, const std::function<void(const Group&, Gpu&)>& body) {
  job.adjust = [backend, adjust = job.adjust](Options& options) {
    options.backend = backend;
    if (adjust) adjust(options);
  };
  on_ranks(job, [&](const Group& world) {
    if (!platform().simulated) {
      setenv("NCCL_SOCKET_IFNAME", "lo", 1);
      setenv("NCCL_IB_DISABLE", "1", 1);
      // NCCL lets ranks share a GPU if they seem to be on different hosts.
      const std::string host = "host" + std::to_string(world.rank());
      if (device_count(platform().type) < world.size()) setenv("NCCL_HOSTID", host.c_str(), 1);
    }
    Gpu gpu(world.rank());
    body(world, gpu);
    world.shutdown();
  });
}

bool eventually(const std::function<bool()>& condition) {
  for (const Deadline minute(60s); !condition(); std::this_thread::sleep_for(100us)) {
    if (minute.passed()) return false;
  }
  return true;
}

std::vector<std::int32_t> sum_of_patterns(std::size_t count, int ranks) {
  std::vector<std::int32_t> sum(count);
  for (int rank = 0; rank < ranks; ++rank) std::ranges::transform(sum, pattern(count, rank), sum.begin(), std::plus());
  return sum;
}

Buffer warm_up(const Group& world, Gpu& gpu) {
  const Buffer data = gpu.upload(pattern(few, world.rank()));
  const Buffer scratch = gpu.upload(pattern(few, 0));
  world.all_reduce(scratch);
  world.broadcast(scratch, 0);
  gpu.copy(scratch, data);
  gpu.finish();
  return data;
}

std::future<void> delay(const Gpu& gpu, Duration time) {
  return std::async(std::launch::async, [time, hold = std::make_unique<Hold>(gpu.device())] {
    std::this_thread::sleep_for(time);
    hold->release();
  });
}

void all_reduce_in_vain(const Group& world, const Buffer& data, std::optional<Duration> timeout) {
  world.run({.kind = Kind::all_reduce, .output = data, .input = data, .timeout = timeout});
  EXPECT_TRUE(eventually([&] { return world.error() != nullptr; }));
  world.barrier();
}

Buffer strike_in_mid_call(Backend route, const Group& world, Gpu& gpu, int victim, int signal) {
  const Buffer data = gpu.upload(pattern(few, world.rank()));
  world.all_reduce(data);
  gpu.finish();
  line_up();
  if (world.rank() == victim) {
    const Hold hold(gpu.device());
    world.all_reduce_async(data).wait(route == Backend::shm ? 200ms : 30s);
    raise(signal);
  }
  return data;
}

void expect_refused(const Group& world, const Buffer& data, const std::string& reason) {
  EXPECT_TRUE(throws([&] { world.all_reduce(data); }, "InvalidArgument", {}, reason));
  EXPECT_TRUE(throws([&] { world.broadcast_async(data, 0).wait(); }, "InvalidArgument", {}, reason));
  EXPECT_TRUE(throws([&] { world.send(data, 0); }, "InvalidArgument", {}, reason));
  EXPECT_TRUE(throws([&] { world.recv(data); }, "InvalidArgument", {}, reason));
}

Graph::Graph(const Gpu& gpu, const std::function<void()>& body) : stream_(gpu.device()) {
  void* graph = nullptr;
  call_native(stream_, "cuStreamBeginCapture_v2", "hipStreamBeginCapture", stream_.stream, 0);
  body();
  call_native(stream_, "cuStreamEndCapture", "hipStreamEndCapture", stream_.stream, &graph);
  call_native(stream_, "cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags", &executable_, graph, 0ULL);
  call_native(stream_, "cuGraphDestroy", "hipGraphDestroy", graph);
}

Graph::~Graph() { EXPECT_NO_THROW(call_native(stream_, "cuGraphExecDestroy", "hipGraphExecDestroy", executable_)); }

void Graph::replay() const { call_native(stream_, "cuGraphLaunch", "hipGraphLaunch", executable_, stream_.stream); }

}  // namespace colligo::test
