#include "fault/local_liveness.hpp"

#include <fmt/core.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <fstream>

#include "transport/shm/fd_exchange.hpp"
#include "transport/shm/numa.hpp"
#include "util/cpu_quota.hpp"
#include "util/printable.hpp"
#include "util/process.hpp"

namespace colligo::fault {
namespace {

/// The size of a cache of this thread's core, from sysfs, or else `usual`. `sysconf` reports no sizes on Arm, and the
/// whole socket's total on AMD.
std::size_t cache_size(int level, std::size_t usual) {
  std::size_t kibibytes = 0;
  std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/cache/index{}/size", sched_getcpu(), level)) >> kibibytes;
  return kibibytes > 0 ? kibibytes << 10 : usual;
}

/// Fills in what depends on the make of the processor.
void identify_processor([[maybe_unused]] shm::Hardware& hardware) {
#if defined(__x86_64__)
  hardware.is_amd = __builtin_cpu_is("amd");
  hardware.slow_rewrites = __builtin_cpu_is("amdfam19h");  // Zen 3 and 4.
#endif
}

/// Reads the FUTEX_OWNER_DIED bit directly. A trylock would hold the mutex for a moment, and other ranks would then
/// take its dead owner for alive.
bool owner_died(pthread_mutex_t& mutex) {
  return (std::atomic_ref(mutex.__data.__lock).load(std::memory_order_acquire) & FUTEX_OWNER_DIED) != 0;
}

}  // namespace

std::string PeerInfo::whereabouts(int rank, int in_job) const {
  return fmt::format("({}host {}, pid {})", in_job == rank ? "" : fmt::format("{} in the job, ", in_job),
                     printable(host), pid);
}

struct alignas(128) LocalLiveness::Entry {
  pthread_mutex_t life;
  std::atomic<Presence> presence;  // Stored with release, after all else that the rank did; loaded with acquire.
  cpu_set_t cores;
  CpuQuota quota;
  int node;
  std::size_t core_cache;
  std::size_t last_cache;
  // A seqlock for `length` and `text`, the last error; odd during a write. All accesses are sequentially consistent.
  std::atomic<std::uint32_t> sequence;
  std::atomic<std::uint32_t> length;
  std::array<std::atomic<char>, max_error_bytes> text;
};

LocalLiveness::Entry* LocalLiveness::entries_in(const shm::Segment& segment) {
  return reinterpret_cast<Entry*>(segment.get());
}

std::size_t LocalLiveness::bytes_for(int size) { return sizeof(Entry) * size; }

void LocalLiveness::format(const shm::Segment& segment, int size) {
  pthread_mutexattr_t robust;
  pthread_mutexattr_init(&robust);
  pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
  for (int rank = 0; rank < size; ++rank) {
    errno = pthread_mutex_init(&entries_in(segment)[rank].life, &robust);
    if (errno != 0) throw_errno("create a robust mutex");
  }
}

LocalLiveness::LocalLiveness(shm::Segment segment, std::vector<PeerInfo> peer_infos, int rank)
    : segment_(std::move(segment)), peer_infos_(std::move(peer_infos)), rank_(rank) {
  for (const PeerInfo& other : peer_infos_) {
    places_.push_back(other.host_number == peer_infos_[rank].host_number ? count_++ : -1);
  }
  Entry& entry = entries_in(segment_)[places_[rank]];
  // This fails only on a machine with more cores than the set can hold.
  if (sched_getaffinity(0, sizeof entry.cores, &entry.cores) != 0) {
    for (int core = 0; core < CPU_SETSIZE; ++core) CPU_SET(core, &entry.cores);
  }
  entry.quota = cpu_quota();
  entry.node = shm::node_of(entry.cores);
  entry.core_cache = cache_size(2, shm::Hardware().core_cache);
  entry.last_cache = cache_size(3, shm::Hardware().last_cache);
  const auto registered = std::make_shared<std::promise<void>>();
  const auto ready = registered->get_future();
  mutex_holder_ = start_thread("colligo-alive", [&entry, registered, leave = leave_.get_future().share()] {
    pthread_mutex_lock(&entry.life);
    entry.presence.store(Presence::present, std::memory_order_release);
    registered->set_value();
    leave.wait();
    entry.presence.store(Presence::left, std::memory_order_release);
    pthread_mutex_unlock(&entry.life);
  });
  ready.wait();
}

LocalLiveness::~LocalLiveness() {
  leave_.set_value();
  mutex_holder_.join();
}

Presence LocalLiveness::presence(int rank) const {
  Entry& entry = entries_in(segment_)[places_[rank]];
  const bool died = owner_died(entry.life);  // Read before `presence`, so a clean exit is not taken for a death.
  const Presence seen = entry.presence.load(std::memory_order_acquire);
  if (seen == Presence::expected)
    return shm::FdExchange::answers(peer_infos_[rank].fd_exchange) ? seen : Presence::ended;
  return died && seen == Presence::present ? Presence::ended : seen;
}

bool LocalLiveness::some_ended() const {
  for (int rank = 0; rank < std::ssize(places_); ++rank) {
    if (places_[rank] >= 0 && presence(rank) == Presence::ended) return true;
  }
  return false;
}

void LocalLiveness::leave() const {
  entries_in(segment_)[places_[rank_]].presence.store(Presence::left, std::memory_order_release);
}

void LocalLiveness::set_last_error(const std::string& text) const {
  Entry& entry = entries_in(segment_)[places_[rank_]];
  ++entry.sequence;
  entry.length = std::min(text.size(), max_error_bytes);
  std::copy_n(text.begin(), entry.length.load(), entry.text.begin());
  ++entry.sequence;
}

std::string LocalLiveness::last_error(int rank) const {
  const Entry& entry = entries_in(segment_)[places_[rank]];
  const std::uint32_t sequence = entry.sequence;
  std::string text(entry.text.begin(), entry.text.begin() + entry.length);
  return sequence % 2 == 0 && sequence == entry.sequence ? text : "";
}

shm::Hardware LocalLiveness::hardware() const {
  const std::span entries(entries_in(segment_), count_);
  cpu_set_t used{};
  cpu_set_t contested{};
  cpu_set_t both{};
  for (const Entry& entry : entries) {
    CPU_AND(&both, &used, &entry.cores);
    CPU_OR(&contested, &contested, &both);
    CPU_OR(&used, &used, &entry.cores);
  }
  shm::Hardware least{CPU_COUNT(&used) < count_, CPU_SETSIZE, SIZE_MAX, SIZE_MAX};
  identify_processor(least);
  for (const Entry& entry : entries) {
    CPU_AND(&both, &contested, &entry.cores);
    least.own_cores = std::min(least.own_cores, CPU_COUNT(&entry.cores) - CPU_COUNT(&both));
    const auto sharers = static_cast<int>(
        std::ranges::count(entries, entry.quota.cgroup, [](const Entry& other) { return other.quota.cgroup; }));
    least.oversubscribed = least.oversubscribed || entry.quota.cpus < sharers;
    least.own_cores = std::min(least.own_cores, entry.quota.cpus / sharers);
    least.core_cache = std::min(least.core_cache, entry.core_cache);
    least.last_cache = std::min(least.last_cache, entry.last_cache);
  }
  return least;
}

int LocalLiveness::node(int rank) const { return entries_in(segment_)[places_[rank]].node; }

}  // namespace colligo::fault
