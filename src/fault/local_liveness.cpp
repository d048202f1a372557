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
#include "util/process.hpp"

namespace colligo::host {
namespace {

/// Of the core that this thread is on. `sysconf` knows none on Arm, and on AMD adds up the whole socket's.
std::size_t cache_size(int level, std::size_t usual) {
  std::size_t kibibytes = 0;
  std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/cache/index{}/size", sched_getcpu(), level)) >> kibibytes;
  return kibibytes > 0 ? kibibytes << 10 : usual;
}

bool has_slow_rewrites() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amdfam19h");  // Zen 3 and 4.
#else
  return false;
#endif
}

/// Reads the kernel's mark. Trying the lock would hold it for a moment, in which others would take its owner for alive.
bool owner_died(pthread_mutex_t& mutex) {
  return (std::atomic_ref(mutex.__data.__lock).load(std::memory_order_acquire) & FUTEX_OWNER_DIED) != 0;
}

}  // namespace

std::string Identity::whereabouts(int rank, int in_job) const {
  return fmt::format("({}host {}, pid {})", in_job == rank ? "" : fmt::format("{} in the job, ", in_job), host, pid);
}

struct alignas(128) Roster::Seat {
  pthread_mutex_t life;
  std::atomic<Presence> presence;  // Stored with release, after all else that the rank did; loaded with acquire.
  cpu_set_t cores;
  int node;
  std::size_t core_cache;
  std::size_t last_cache;
  // A sequence lock, odd while the words change. All of its accesses are sequentially consistent.
  std::atomic<std::uint32_t> edition;
  std::atomic<std::uint32_t> length;
  std::array<std::atomic<char>, max_words> words;
};

Roster::Seat* Roster::seats_in(const Segment& segment) { return reinterpret_cast<Seat*>(segment.get()); }

std::size_t Roster::bytes_for(int size) { return sizeof(Seat) * size; }

void Roster::format(const Segment& segment, int size) {
  pthread_mutexattr_t robust;
  pthread_mutexattr_init(&robust);
  pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
  for (int rank = 0; rank < size; ++rank) {
    errno = pthread_mutex_init(&seats_in(segment)[rank].life, &robust);
    if (errno != 0) throw_errno("create a robust mutex");
  }
}

Roster::Roster(Segment segment, std::vector<Identity> identities, int rank)
    : segment_(std::move(segment)), identities_(std::move(identities)), rank_(rank) {
  for (const Identity& other : identities_) {
    places_.push_back(other.host_number == identities_[rank].host_number ? count_++ : -1);
  }
  Seat& seat = seats_in(segment_)[places_[rank]];
  // This fails only on a machine with more cores than the set can hold.
  if (sched_getaffinity(0, sizeof seat.cores, &seat.cores) != 0) {
    for (int core = 0; core < CPU_SETSIZE; ++core) CPU_SET(core, &seat.cores);
  }
  seat.node = node_of(seat.cores);
  seat.core_cache = cache_size(2, Hardware().core_cache);
  seat.last_cache = cache_size(3, Hardware().last_cache);
  const auto seated = std::make_shared<std::promise<void>>();
  const auto ready = seated->get_future();
  keeper_ = start_thread("colligo-alive", [&seat, seated, leave = leave_.get_future().share()] {
    pthread_mutex_lock(&seat.life);
    seat.presence.store(Presence::present, std::memory_order_release);
    seated->set_value();
    leave.wait();
    seat.presence.store(Presence::left, std::memory_order_release);
    pthread_mutex_unlock(&seat.life);
  });
  ready.wait();
}

Roster::~Roster() {
  leave_.set_value();
  keeper_.join();
}

Presence Roster::presence(int rank) const {
  Seat& seat = seats_in(segment_)[places_[rank]];
  const bool died = owner_died(seat.life);  // First: a rank that left before it ended then shows that.
  const Presence seen = seat.presence.load(std::memory_order_acquire);
  if (seen == Presence::expected) return Door::answers(identities_[rank].door) ? seen : Presence::ended;
  return died && seen == Presence::present ? Presence::ended : seen;
}

bool Roster::some_ended() const {
  for (int rank = 0; rank < std::ssize(places_); ++rank) {
    if (places_[rank] >= 0 && presence(rank) == Presence::ended) return true;
  }
  return false;
}

void Roster::leave() const {
  seats_in(segment_)[places_[rank_]].presence.store(Presence::left, std::memory_order_release);
}

void Roster::leave_words(const std::string& words) const {
  Seat& seat = seats_in(segment_)[places_[rank_]];
  ++seat.edition;
  seat.length = std::min(words.size(), max_words);
  std::copy_n(words.begin(), seat.length.load(), seat.words.begin());
  ++seat.edition;
}

std::string Roster::last_words(int rank) const {
  const Seat& seat = seats_in(segment_)[places_[rank]];
  const std::uint32_t edition = seat.edition;
  std::string words(seat.words.begin(), seat.words.begin() + seat.length);
  return edition % 2 == 0 && edition == seat.edition ? words : "";
}

Hardware Roster::hardware() const {
  const std::span seats(seats_in(segment_), count_);
  cpu_set_t used{};
  cpu_set_t contested{};
  cpu_set_t both{};
  for (const Seat& seat : seats) {
    CPU_AND(&both, &used, &seat.cores);
    CPU_OR(&contested, &contested, &both);
    CPU_OR(&used, &used, &seat.cores);
  }
  Hardware least{CPU_COUNT(&used) < count_, CPU_SETSIZE, SIZE_MAX, SIZE_MAX, has_slow_rewrites()};
  for (const Seat& seat : seats) {
    CPU_AND(&both, &contested, &seat.cores);
    least.own_cores = std::min(least.own_cores, CPU_COUNT(&seat.cores) - CPU_COUNT(&both));
    least.core_cache = std::min(least.core_cache, seat.core_cache);
    least.last_cache = std::min(least.last_cache, seat.last_cache);
  }
  return least;
}

int Roster::node(int rank) const { return seats_in(segment_)[places_[rank]].node; }

}  // namespace colligo::host
