#include "machine.hpp"

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

namespace simulated {
namespace {

enum Status {
  ok = 0,
  invalid_value = 1,
  not_started = 3,
  no_device = 101,
  no_context = 201,
  not_ready = 600,
  broken = 700,
  capture_isolation = 905,
  captured_event = 907
};

using Graph = std::vector<std::function<void()>>;

class Stream {
 public:
  Stream() : thread_([this] { serve(); }) {}

  ~Stream() {
    push(nullptr);
    thread_.join();
  }

  void push(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    if (Graph* capture = graph; capture != nullptr && work) return capture->push_back(std::move(work));
    queue_.push_back(std::move(work));
    changed_.notify_one();
  }

  std::atomic<Graph*> graph = nullptr;  // That which the stream is capturing.

 private:
  void serve() {
    for (std::minstd_rand random;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return !queue_.empty(); });
      const std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      if (!work) return;
      // Now and then late enough for the host to do a whole step meanwhile.
      if (const auto luck = random() % 64; luck < 16)
        std::this_thread::sleep_for(std::chrono::microseconds(luck == 0 ? 2000 : 20));
      work();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::thread thread_;
};

struct Event {
  std::shared_ptr<std::atomic<bool>> reached;
  bool captured = false;
};

struct Allocation {
  int device;
  std::vector<std::byte> bytes;
};

struct Machine {
  std::mutex mutex;
  std::map<const std::byte*, Allocation, std::greater<>> allocations;
  std::array<std::unique_ptr<Stream>, devices> default_streams;
  std::atomic<bool> started = false;
  std::atomic<long> copies_left = -1;
  std::atomic<std::size_t> pinned = 0;
  std::atomic<unsigned> contexts = 0;  // A bit for each device.
  std::atomic<int> slow_direction = 0;

  // Device addresses are regions of their own, as with a real driver, and are never used twice.
  static constexpr std::size_t region = 2 << 20;
  static constexpr std::size_t range = std::size_t{1} << 36;
  std::byte* base =
      static_cast<std::byte*>(mmap(nullptr, range, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::size_t used = region;

  bool holds(const void* address) const { return address >= base && address < base + range; }

  std::pair<Allocation*, std::size_t> find(const void* address) {
    const auto* at = static_cast<const std::byte*>(address);
    const std::lock_guard lock(mutex);
    const auto found = allocations.lower_bound(at);
    if (found == allocations.end() || at >= found->first + found->second.bytes.size()) return {};
    return {&found->second, at - found->first};
  }
};

Machine& machine() {
  static auto* const one = new Machine;
  return *one;
}

thread_local std::array<int, 8> context_stack;
thread_local std::size_t context_depth = 0;

Stream& stream_of(void* handle) {
  if (handle != nullptr) return *static_cast<Stream*>(handle);
  const std::lock_guard lock(machine().mutex);
  auto& stream = machine().default_streams.at(current_device());
  if (!stream) stream = std::make_unique<Stream>();
  return *stream;
}

template <class Body>
int in_context(Body body) {
  if (current_device() < 0) return no_context;
  body();
  return ok;
}

/// The parameter of Colligo's one kernel, and what the kernel does, written here without its shifts.
struct KeyConversion {
  void* to;
  const void* from;
  std::int64_t infinity, nan_key;
  std::uint32_t count, to_size, from_size;

  void operator()() const {
    std::byte* out = resolve(to, std::size_t{count} * to_size);
    const std::byte* in = resolve(from, std::size_t{count} * from_size);
    for (std::size_t i = 0; i < count; ++i) {
      std::int64_t value = 0;
      auto* const end = reinterpret_cast<std::byte*>(&value + 1);
      std::memcpy(end - from_size, in + i * from_size, from_size);
      const std::int64_t magnitude = value & INT64_MAX;
      value = magnitude > infinity ? nan_key : value < 0 ? -1 - magnitude : value;
      std::memcpy(out + i * to_size, end - to_size, to_size);
    }
  }
};

}  // namespace

int current_device() { return context_depth == 0 ? -1 : context_stack[context_depth - 1]; }

std::byte* resolve(const void* address, std::size_t bytes) {
  if (!machine().holds(address)) return static_cast<std::byte*>(const_cast<void*>(address));
  const auto [allocation, offset] = machine().find(address);
  if (allocation != nullptr && offset + bytes <= allocation->bytes.size()) return allocation->bytes.data() + offset;
  std::fprintf(stderr, "simulated GPU: %zu bytes at %p are not within one allocation\n", bytes, address);
  std::abort();
}

void enqueue(void* stream, std::function<void()> work) { stream_of(stream).push(std::move(work)); }

bool capturing(void* stream) { return stream_of(stream).graph != nullptr; }

#pragma GCC visibility push(default)
extern "C" {

/// After this many more copies, each one fails.
void simulated_break_after(long copies) { machine().copies_left = copies; }
/// Makes copies to the device (1) or to the host (-1) far slower than all else, or neither (0).
void simulated_slow_down(int direction) { machine().slow_direction = direction; }
std::size_t simulated_pinned_bytes() { return machine().pinned; }
/// A bit for each device on which the process has opened a context.
unsigned simulated_contexts() { return machine().contexts; }

int cuInit(unsigned) {
  machine().started = true;
  return ok;
}

int cuGetErrorString(int status, const char** text) {
  *text = status == broken ? "simulated fault" : "simulated error";
  return ok;
}

int cuDeviceGetCount(int* count) {
  *count = devices;
  return machine().started ? ok : not_started;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return index >= 0 && index < devices ? ok : no_device;
}

int cuDeviceGetPCIBusId(char* text, int size, int device) {
  std::snprintf(text, size, "0000:%02x:00.0", device);
  return ok;
}

int cuDevicePrimaryCtxRetain(std::intptr_t* context, int device) {
  machine().contexts |= 1U << device;
  *context = device + 1;
  return ok;
}

int cuCtxPushCurrent_v2(std::intptr_t context) {
  context_stack.at(context_depth++) = static_cast<int>(context - 1);
  return ok;
}

int cuCtxGetCurrent(std::intptr_t* context) {
  *context = current_device() + 1;
  return ok;
}

int cuCtxPopCurrent_v2(std::intptr_t* context) {
  return in_context([&] { *context = context_stack[--context_depth] + 1; });
}

int cuMemAlloc_v2(void** address, std::size_t bytes) {
  return in_context([&] {
    const std::lock_guard lock(machine().mutex);
    std::byte* start = machine().base + machine().used;
    machine().used += (bytes + 511) / 512 * 512;
    machine().allocations[start] = {current_device(), std::vector<std::byte>(bytes)};
    *address = start;
  });
}

int cuMemFree_v2(void* address) {
  const std::lock_guard lock(machine().mutex);
  return machine().allocations.erase(static_cast<std::byte*>(address)) == 1 ? ok : invalid_value;
}

int cuMemHostAlloc(void** address, std::size_t bytes, unsigned) {
  machine().pinned += bytes;
  return in_context([&] { *address = std::aligned_alloc(4096, bytes); });
}

int cuPointerGetAttributes(unsigned count, const int* attributes, void** answers, const void* address) {
  if (!machine().started) return not_started;
  const Allocation* allocation = machine().find(address).first;
  for (unsigned i = 0; i < count; ++i) {
    int& answer = *static_cast<int*>(answers[i]);
    answer = 0;
    if (attributes[i] == 2 && allocation != nullptr) answer = 2;
    if (attributes[i] == 9) answer = allocation != nullptr ? allocation->device : -2;
  }
  return ok;
}

int cuMemcpyAsync(void* to, const void* from, std::size_t bytes, void* stream) {
  if (machine().copies_left == 0) return broken;
  if (machine().copies_left > 0) --machine().copies_left;
  const bool slow = machine().slow_direction == (machine().holds(to) ? 1 : -1);
  return in_context([&] {
    enqueue(stream, [=] {
      if (slow) std::this_thread::sleep_for(std::chrono::milliseconds(20));
      std::memcpy(resolve(to, bytes), resolve(from, bytes), bytes);
    });
  });
}

int cuLaunchHostFunc(void* stream, void (*function)(void*), void* argument) {
  return in_context([&] { enqueue(stream, [=] { function(argument); }); });
}

int cuModuleLoadData(const void** module, const void* text) {
  return in_context([&] { *module = text; });
}

int cuModuleGetFunction(const char** function, const char* module, const char* name) {
  *function = std::strstr(module, name);
  return *function != nullptr ? ok : invalid_value;
}

int cuLaunchKernel(void* /*function*/, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, void* stream, void** arguments, void**) {
  const KeyConversion kernel = *static_cast<KeyConversion*>(*arguments);
  if (blocks == 0 || blocks * threads < kernel.count) return invalid_value;
  return in_context([&] { enqueue(stream, kernel); });
}

int cuStreamCreate(void** stream, unsigned) {
  return in_context([&] { *stream = new Stream; });
}

int cuStreamDestroy_v2(void* stream) {
  std::thread([stream] { delete static_cast<Stream*>(stream); }).detach();  // Its work goes on, and holds nobody.
  return ok;
}

int cuThreadExchangeStreamCaptureMode(int*) { return ok; }

int cuStreamBeginCapture_v2(void* stream, int) {
  return in_context([&] { stream_of(stream).graph = new Graph; });
}

int cuStreamEndCapture(void* stream, void** graph) {
  return in_context([&] { *graph = stream_of(stream).graph.exchange(nullptr); });
}

int cuGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long) {
  return in_context([&] { *executable = new Graph(*static_cast<Graph*>(graph)); });
}

int cuGraphLaunch(void* executable, void* stream) {
  return in_context([&] {
    for (const auto& work : *static_cast<Graph*>(executable)) enqueue(stream, work);
  });
}

int cuGraphDestroy(void* graph) {
  return in_context([&] { delete static_cast<Graph*>(graph); });
}

int cuStreamIsCapturing(void* stream, int* state) {
  return in_context([&] { *state = capturing(stream) ? 1 : 0; });
}

int cuEventCreate(void** event, unsigned) {
  return in_context([&] { *event = new Event; });
}

int cuEventDestroy_v2(void* event) {
  return in_context([&] { delete static_cast<Event*>(event); });
}

int cuEventRecord(void* event, void* stream) {
  return in_context([&] {
    const auto reached = std::make_shared<std::atomic<bool>>();
    *static_cast<Event*>(event) = {reached, capturing(stream)};
    enqueue(stream, [reached] { *reached = true; });
  });
}

int cuEventQuery(void* event) {
  if (current_device() < 0) return no_context;
  const auto& [reached, captured] = *static_cast<Event*>(event);
  return captured ? captured_event : *reached ? ok : not_ready;
}

int cuStreamWaitEvent(void* stream, void* event, unsigned) {
  if (current_device() >= 0 && static_cast<Event*>(event)->captured != capturing(stream)) return capture_isolation;
  return in_context([&] {
    enqueue(stream, [reached = static_cast<Event*>(event)->reached] {
      while (!*reached) std::this_thread::sleep_for(std::chrono::microseconds(50));
    });
  });
}

// HIP is the same machine, with a current device in place of a stack of contexts.

int hipGetDevice(int* device) {
  *device = std::max(current_device(), 0);
  return ok;
}

int hipSetDevice(int device) {
  context_depth = 1;
  context_stack[0] = device;
  return ok;
}

const char* hipGetErrorString(int status) { return status == broken ? "simulated fault" : "simulated error"; }
int hipGetLastError() { return ok; }

int hipMemcpyAsync(void* to, const void* from, std::size_t bytes, int kind, void* stream) {
  return kind == 4 ? cuMemcpyAsync(to, from, bytes, stream) : invalid_value;
}

#define SAME(alias_name, cuda) \
  decltype(cuda) alias_name __attribute__((alias(#cuda)))  // NOLINT(bugprone-macro-parentheses)
SAME(cuGraphExecDestroy, cuGraphDestroy);
SAME(hipInit, cuInit);
SAME(hipGetDeviceCount, cuDeviceGetCount);
SAME(hipDeviceGet, cuDeviceGet);
SAME(hipDeviceGetPCIBusId, cuDeviceGetPCIBusId);
SAME(hipMalloc, cuMemAlloc_v2);
SAME(hipFree, cuMemFree_v2);
SAME(hipHostMalloc, cuMemHostAlloc);
SAME(hipDrvPointerGetAttributes, cuPointerGetAttributes);
SAME(hipLaunchHostFunc, cuLaunchHostFunc);
SAME(hipStreamCreateWithFlags, cuStreamCreate);
SAME(hipStreamDestroy, cuStreamDestroy_v2);
SAME(hipThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode);
SAME(hipStreamBeginCapture, cuStreamBeginCapture_v2);
SAME(hipStreamEndCapture, cuStreamEndCapture);
SAME(hipStreamIsCapturing, cuStreamIsCapturing);
SAME(hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags);
SAME(hipGraphLaunch, cuGraphLaunch);
SAME(hipGraphDestroy, cuGraphDestroy);
SAME(hipGraphExecDestroy, cuGraphDestroy);
SAME(hipEventCreateWithFlags, cuEventCreate);
SAME(hipEventDestroy, cuEventDestroy_v2);
SAME(hipEventRecord, cuEventRecord);
SAME(hipEventQuery, cuEventQuery);
SAME(hipStreamWaitEvent, cuStreamWaitEvent);

}  // extern "C"
#pragma GCC visibility pop

}  // namespace simulated
