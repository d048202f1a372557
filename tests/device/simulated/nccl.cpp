// NCCL on the simulated machine. Ranks may be threads or processes. It does the worst that the real one may:
// - It compares nothing, and waits for ever for a lost peer unless it is aborted.
// - A device runs the kernels of all communicators one at a time, in the order of their launches.
// - The first all_reduce on a communicator holds the host until every rank has launched it.
// - Aborting a communicator while a thread launches on it ends the process.
// - Destroying a communicator waits until every rank has destroyed or aborted it.
// - The text of the last error is never cleared.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "machine.hpp"

namespace simulated {
namespace {

enum Status { ok = 0, invalid_argument = 4, invalid_usage = 5 };
enum Op { sum, product, max, min, avg, premul_sum };
constexpr std::array<std::size_t, 10> type_sizes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

using Id = std::array<char, 128>;
using Bytes = std::vector<std::byte>;

struct Channel {
  std::atomic<std::size_t> filled;
  std::array<std::byte, 256 << 10> bytes;
};

struct Meeting {
  std::atomic<int> arrived, connected, left;  // How many ranks have.
  std::array<std::atomic<int>, devices> device_of;
  std::array<std::array<Channel, devices>, devices> channels;
};

struct Comm {
  Meeting* meeting;
  int rank;
  int size;
  int device;
  std::shared_ptr<std::atomic<bool>> aborted = std::make_shared<std::atomic<bool>>();
  std::shared_ptr<std::atomic<bool>> launching = std::make_shared<std::atomic<bool>>();
  double factor = 1;
  bool shares_with_children = false;
  bool is_child = false;
  bool connected = false;
};

/// The start of `ncclConfig_t`.
struct Config {
  std::size_t size;
  unsigned magic, version;
  int blocking, cga_cluster_size, min_ctas, max_ctas;
  const char* net_name;
  int split_share;
};

std::atomic<const char*> last_error = "";

void nap() { std::this_thread::sleep_for(std::chrono::microseconds(50)); }

/// A kernel's place among those that have been launched on its device and have not ended.
class Place {
 public:
  explicit Place(int device) : queue_(queues().at(device)) {
    const std::lock_guard lock(queue_.mutex);
    queue_.places.push_back(this);
  }
  Place(const Place&) = delete;
  ~Place() {
    const std::lock_guard lock(queue_.mutex);
    queue_.places.remove(this);
  }

  bool is_first() const {
    const std::lock_guard lock(queue_.mutex);
    return queue_.places.front() == this;
  }

 private:
  struct Queue {
    std::mutex mutex;
    std::list<const Place*> places;
  };

  static std::array<Queue, devices>& queues() {
    static auto* const all = new std::array<Queue, devices>;
    return *all;
  }

  Queue& queue_;
};

/// What a group of calls moves between ranks, all at once, and what it then does with it.
struct Kernel {
  struct Part {
    const void* data;
    std::size_t bytes;
    std::size_t moved = 0;
  };

  Comm comm{};
  void* stream = nullptr;
  std::map<int, std::deque<Part>> sends{}, recvs{};  // By peer.
  std::vector<std::function<void()>> before{}, after{};

  void run() {
    for (const auto& step : before) step();
    for (bool pending = true; pending;) {
      if (*comm.aborted) return;
      pending = false;
      for (int peer = 0; peer < comm.size; ++peer) {
        advance(sends[peer], comm.meeting->channels[comm.rank][peer], true);
        advance(recvs[peer], comm.meeting->channels[peer][comm.rank], false);
        pending = pending || !sends[peer].empty() || !recvs[peer].empty();
      }
      if (pending) nap();
    }
    for (const auto& step : after) step();
  }

  static void advance(std::deque<Part>& parts, Channel& channel, bool sending) {
    if (parts.empty() || (channel.filled == 0) != sending) return;
    Part& part = parts.front();
    const std::size_t bytes = std::min(part.bytes - part.moved, channel.bytes.size());
    std::byte* own = resolve(part.data, part.bytes) + part.moved;
    sending ? std::memcpy(channel.bytes.data(), own, bytes) : std::memcpy(own, channel.bytes.data(), bytes);
    channel.filled = sending ? bytes : 0;
    if ((part.moved += bytes) == part.bytes) parts.pop_front();
  }
};

thread_local int group_depth = 0;
thread_local std::unique_ptr<Kernel> grouped;

int flush() {
  if (group_depth > 0 || !grouped) return ok;
  const std::shared_ptr<const Kernel> kernel = std::move(grouped);
  auto place = capturing(kernel->stream) ? nullptr : std::make_shared<Place>(kernel->comm.device);
  enqueue(kernel->stream, [kernel, place = std::move(place)] {
    while (place && !place->is_first() && !*kernel->comm.aborted) nap();
    Kernel(*kernel).run();  // A copy, because a graph runs it many times.
  });
  return ok;
}

template <class Describe>
int launch(const Comm* comm, void* stream, Describe describe) {
  if (current_device() != comm->device) return invalid_usage;
  if (!grouped) grouped = std::make_unique<Kernel>(Kernel{*comm, stream});
  describe(*grouped);
  return flush();
}

/// Returns false if the communicator is aborted first.
bool connect(Comm& comm) {
  if (std::exchange(comm.connected, true)) return true;
  *comm.launching = true;
  ++comm.meeting->connected;
  while (comm.meeting->connected < comm.size && !*comm.aborted) nap();
  *comm.launching = false;
  return !*comm.aborted;
}

// The tests give the vendors only values that every type holds exactly.
float from_half(std::uint16_t bits) {
  return std::bit_cast<float>((bits & 0x8000U) << 16 | (bits & 0x7fffU) << 13) * 0x1p112F;
}
std::uint16_t to_half(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value * 0x1p-112F);
  return (bits >> 16 & 0x8000U) | (bits >> 13 & 0x7fffU);
}
float from_brain(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
std::uint16_t to_brain(float value) { return std::bit_cast<std::uint32_t>(value) >> 16; }

/// Replaces each element `a` of `into` with `combine(a, b)`, where `b` is that of `other`.
template <class Combine>
void apply(int type, Bytes& into, const Bytes& other, Combine combine) {
  const auto each = [&](auto stored, auto load, auto store) {
    auto* left = reinterpret_cast<decltype(stored)*>(into.data());
    const auto* right = reinterpret_cast<const decltype(stored)*>(other.data());
    for (std::size_t i = 0; i < into.size() / sizeof stored; ++i)
      left[i] = store(combine(load(left[i]), load(right[i])));
  };
  constexpr std::identity same;
  switch (type) {
    case 0: return each(std::int8_t{}, same, same);
    case 1: return each(std::uint8_t{}, same, same);
    case 2: return each(std::int32_t{}, same, same);
    case 3: return each(std::uint32_t{}, same, same);
    case 4: return each(std::int64_t{}, same, same);
    case 5: return each(std::uint64_t{}, same, same);
    case 6: return each(std::uint16_t{}, from_half, to_half);
    case 7: return each(float{}, same, same);
    case 8: return each(double{}, same, same);
    default: return each(std::uint16_t{}, from_brain, to_brain);
  }
}

void broadcast(Kernel& kernel, const void* in, void* out, std::size_t bytes, int root) {
  for (int peer = 0; root == kernel.comm.rank && peer < kernel.comm.size; ++peer)
    kernel.sends[peer].push_back({in, bytes});
  kernel.recvs[root].push_back({out, bytes});
}

void reduce(Kernel& kernel, const void* in, void* out, std::size_t count, int type, int op, int root) {
  const int size = kernel.comm.size;
  const std::size_t bytes = count * type_sizes.at(type);
  const auto own = std::make_shared<Bytes>(bytes);
  kernel.before.emplace_back([=, factor = kernel.comm.factor] {
    std::memcpy(own->data(), resolve(in, bytes), bytes);
    if (op == premul_sum) apply(type, *own, *own, [&](auto a, auto) { return static_cast<decltype(a)>(a * factor); });
  });
  kernel.sends[root].push_back({own->data(), bytes});
  if (root != kernel.comm.rank) return;

  const auto parts = std::make_shared<std::vector<Bytes>>(size, Bytes(bytes));
  for (int peer = 0; peer < size; ++peer) kernel.recvs[peer].push_back({(*parts)[peer].data(), bytes});
  kernel.after.emplace_back([=] {
    Bytes& total = parts->back();
    for (int peer = 0; peer < size - 1; ++peer) {
      apply(type, total, (*parts)[peer], [&](auto a, auto b) -> decltype(a) {
        if (op == product) return a * b;
        if (op == max) return a < b || a != a ? b : a;  // NOLINT(misc-redundant-expression): drops a NaN
        if (op == min) return b < a || a != a ? b : a;  // NOLINT(misc-redundant-expression)
        return a + b;
      });
    }
    if (op == avg) apply(type, total, total, [&](auto a, auto) { return a / size; });
    std::memcpy(resolve(out, bytes), total.data(), bytes);
  });
}

template <class Void>
Void* advanced(Void* start, std::size_t bytes) {
  return reinterpret_cast<Void*>(reinterpret_cast<std::uintptr_t>(start) + bytes);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* ncclGetErrorString(int status) { return status == invalid_usage ? "invalid usage" : "invalid argument"; }
const char* ncclGetLastError(Comm*) { return last_error; }

int ncclGetUniqueId(Id* id) {
  const int memory = memfd_create("simulated-nccl", MFD_CLOEXEC);
  std::snprintf(id->data(), id->size(), "/proc/%d/fd/%d", getpid(), memory);
  return ftruncate(memory, sizeof(Meeting)) == 0 ? ok : invalid_argument;
}

int ncclCommInitRankConfig(Comm** comm, int size, Id id, int rank, const Config* config) {
  if (config->magic != 0xcafebeef || config->size < sizeof(Config)) return invalid_argument;
  const int memory = open(id.data(), O_RDWR | O_CLOEXEC);
  if (memory < 0 || current_device() < 0) return invalid_argument;
  auto* meeting = static_cast<Meeting*>(mmap(nullptr, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0));
  close(memory);
  meeting->device_of[rank] = current_device();
  ++meeting->arrived;
  while (meeting->arrived < size) nap();
  for (int a = 0; a < size; ++a) {
    for (int b = 0; b < a; ++b) {
      if (meeting->device_of[a] == meeting->device_of[b]) return invalid_usage;
    }
  }
  *comm = new Comm{meeting, rank, size, current_device()};
  (*comm)->shares_with_children = config->split_share == 1;
  return ok;
}

/// Only into one part with the same ranks, which takes over the parent's channels.
int ncclCommSplit(Comm* parent, int colour, int key, Comm** comm, const Config*) {
  if (colour != 0 || key != parent->rank) return invalid_argument;
  *comm = new Comm{parent->meeting, parent->rank, parent->size, parent->device};
  (*comm)->is_child = true;
  if (parent->shares_with_children) (*comm)->aborted = parent->aborted;
  return ok;
}

int ncclCommAbort(Comm* comm) {
  if (*comm->launching) {
    std::fputs("simulated NCCL: a communicator was freed while a thread was launching on it\n", stderr);
    std::abort();
  }
  *comm->aborted = true;
  if (comm->is_child) ++comm->meeting->left;
  delete comm;
  return ok;
}

int ncclCommDestroy(Comm* comm) {
  const Comm gone = *comm;
  ncclCommAbort(comm);  // Work that is still to come is lost, so whoever destroys too early is found out.
  while (gone.is_child && gone.meeting->left < gone.size) nap();
  return ok;
}

int ncclCommGetAsyncError(Comm*, int* status) {
  *status = ok;
  return ok;
}

int ncclGroupStart() {
  ++group_depth;
  return ok;
}

int ncclGroupEnd() {
  --group_depth;
  return flush();
}

int ncclRedOpCreatePreMulSum(int* op, void* factor, int type, int residence, Comm* comm) {
  Bytes value(type_sizes.at(type));
  std::memcpy(value.data(), factor, value.size());
  apply(type, value, value, [&](auto a, auto) {
    comm->factor = static_cast<double>(a);
    return a;
  });
  *op = premul_sum;
  return residence == 1 ? ok : invalid_argument;
}

int ncclRedOpDestroy(int op, Comm*) {
  if (op == premul_sum) return ok;
  last_error = "the operator is a builtin";
  return invalid_argument;
}

int ncclSend(const void* in, std::size_t count, int type, int peer, Comm* comm, void* stream) {
  return launch(comm, stream, [&](Kernel& kernel) { kernel.sends[peer].push_back({in, count * type_sizes.at(type)}); });
}

int ncclRecv(void* out, std::size_t count, int type, int peer, Comm* comm, void* stream) {
  return launch(comm, stream, [&](Kernel& kernel) {
    kernel.recvs[peer].push_back({out, count * type_sizes.at(type)});
  });
}

int ncclBroadcast(const void* in, void* out, std::size_t count, int type, int root, Comm* comm, void* stream) {
  return launch(comm, stream, [&](Kernel& kernel) { broadcast(kernel, in, out, count * type_sizes.at(type), root); });
}

int ncclAllGather(const void* in, void* out, std::size_t count, int type, Comm* comm, void* stream) {
  const std::size_t bytes = count * type_sizes.at(type);
  return launch(comm, stream, [&](Kernel& kernel) {
    for (int root = 0; root < comm->size; ++root) broadcast(kernel, in, advanced(out, root * bytes), bytes, root);
  });
}

int ncclReduce(const void* in, void* out, std::size_t count, int type, int op, int root, Comm* comm, void* stream) {
  return launch(comm, stream, [&](Kernel& kernel) { reduce(kernel, in, out, count, type, op, root); });
}

int ncclAllReduce(const void* in, void* out, std::size_t count, int type, int op, Comm* comm, void* stream) {
  if (!connect(*comm)) return invalid_usage;
  return launch(comm, stream, [&](Kernel& kernel) {
    for (int root = 0; root < comm->size; ++root) reduce(kernel, in, out, count, type, op, root);
  });
}

int ncclReduceScatter(const void* in, void* out, std::size_t count, int type, int op, Comm* comm, void* stream) {
  return launch(comm, stream, [&](Kernel& kernel) {
    for (int root = 0; root < comm->size; ++root) {
      reduce(kernel, advanced(in, root * count * type_sizes.at(type)), out, count, type, op, root);
    }
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace simulated
