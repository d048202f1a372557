// What the hardware allows an in-place all-reduce of floats between two ranks: no checks, no deadlines, no sleeping.
// Times several schemes by the method of `colligo bench`, and prints its JSON with a row for each scheme.
//
// usage: floor ordinary|shared BYTES...
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/method.hpp"

namespace {

constexpr std::size_t kibi = 1024 / sizeof(float);
constexpr std::array chunks{8 * kibi, 32 * kibi, 128 * kibi, 512 * kibi};

struct alignas(4096) Slot {
  std::atomic<std::uint64_t> step;
  std::array<float, 14> beside;  // In the step's cache line.
  std::array<float, chunks.back()> chunk;

  float* room_for(std::size_t count) { return count <= beside.size() ? beside.data() : chunk.data(); }
};

template <class T>
T* map(std::size_t count, int sharing) {
  void* const memory = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::runtime_error("cannot map the buffers");
  return static_cast<T*>(memory);
}

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

void add(float* __restrict sum, const float* __restrict term, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) sum[i] += term[i];
}

void add_and_copy(float* __restrict sum, const float* __restrict term, float* __restrict copy, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) copy[i] = sum[i] += term[i];
}

void add_into_both(float* __restrict one, float* __restrict other, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) other[i] = one[i] += other[i];
}

/// The two ranks go step by step together. Each has two slots, and fills one while its peer may still read the other.
struct Rank {
  int rank;
  Slot* slots;
  float* data;
  float* peers_data;  // Within reach only if the buffers are shared.
  std::uint64_t step = 0;

  Slot& next() const { return slots[(step + 1) % 2 * 2 + rank]; }

  /// Publishes `next()`, and returns the peer's slot of the same step.
  Slot& meet() {
    next().step.store(step + 1, std::memory_order_release);  // Pairs with the peer's load below.
    Slot& theirs = slots[++step % 2 * 2 + 1 - rank];
    while (theirs.step.load(std::memory_order_acquire) < step) relax();
    return theirs;
  }

  /// Posts `count` floats, and returns the peer's.
  float* trade(const float* mine, std::size_t count) {
    std::memcpy(next().room_for(count), mine, count * sizeof(float));
    return meet().room_for(count);
  }

  /// Each rank adds up the whole vector.
  void whole(std::size_t at, std::size_t count) { add(data + at, trade(data + at, count), count); }

  /// Each rank adds up a half, and posts the sum.
  void halves(std::size_t at, std::size_t count) {
    const std::size_t half = count / 2;
    float* const other = data + at + (1 - rank) * half;
    const float* const term = trade(other, half);
    add_and_copy(data + at + rank * half, term, next().room_for(half), half);
    std::memcpy(other, meet().room_for(half), half * sizeof(float));
  }

  /// As `halves`, but the sum goes back into the slot that the term came in.
  void halves_in_slot(std::size_t at, std::size_t count) {
    const std::size_t half = count / 2;
    float* const other = data + at + (1 - rank) * half;
    const float* const sum = next().room_for(half);
    add_into_both(data + at + rank * half, trade(other, half), half);
    meet();
    std::memcpy(other, sum, half * sizeof(float));
  }

  /// Each rank adds up a half, and writes it into both vectors.
  void direct(std::size_t at, std::size_t count) {
    const std::size_t first = at + rank * (count / 2);
    meet();
    add_into_both(data + first, peers_data + first, count / 2);
    meet();
  }

  /// As `direct`, but each rank writes only its own vector.
  void by_reading(std::size_t at, std::size_t count) {
    const std::size_t half = count / 2;
    const std::size_t other = at + (1 - rank) * half;
    meet();
    add(data + at + rank * half, peers_data + at + rank * half, half);
    meet();
    std::memcpy(data + other, peers_data + other, half * sizeof(float));
    meet();
  }
};

using Scheme = void (Rank::*)(std::size_t, std::size_t);

template <Scheme scheme>
struct Subject {
  Rank& self;
  std::size_t count;
  std::size_t chunk;

  void rewrite(int index) const {
    const std::uint64_t bits = std::bit_cast<std::uint32_t>(static_cast<float>(index + self.rank));
    colligo::cli::fill_words(self.data, count * sizeof(float), bits << 32 | bits);
  }

  void barrier() const { self.meet(); }

  void call() const {
    for (std::size_t at = 0; at < count; at += chunk) (self.*scheme)(at, std::min(chunk, count - at));
  }

  double slowest(double value) const {
    const auto mine = static_cast<float>(value);
    return std::max(mine, *self.trade(&mine, 1));
  }

  void verify() const {
    for (std::size_t i = 0; i < count; ++i) self.data[i] = static_cast<float>((self.rank + 1) * (i % 4099));
    call();
    bool right = true;
    for (std::size_t i = 0; i < count; ++i) right &= self.data[i] == static_cast<float>(3 * (i % 4099));
    if (slowest(right ? 0 : 1) > 0) throw std::runtime_error("a sum is wrong");
  }
};

template <Scheme scheme>
void measure(Rank& self, const std::string& name, std::size_t count, std::size_t chunk, std::string& results) {
  const Subject<scheme> subject{self, count, chunk};
  subject.verify();
  if (!results.empty()) results += ", ";
  results += R"({"op": "all_reduce", "bytes": )" + std::to_string(count * sizeof(float)) + R"(, "variant": ")" + name +
             " by " + std::to_string(chunk / kibi) + R"( KiB", "us": )" +
             std::to_string(colligo::cli::measure_microseconds(subject)) + "}";
}

/// Forks, and binds each process to a core of its own.
int become_two_ranks() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0 || CPU_COUNT(&cores) < 2) {
    throw std::runtime_error("two cores are needed");
  }
  const pid_t child = fork();
  if (child < 0) throw std::runtime_error("cannot fork");
  const int rank = child == 0 ? 1 : 0;
  if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (int core = 0, seen = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && seen++ != rank) CPU_CLR(core, &cores);
  }
  sched_setaffinity(0, sizeof cores, &cores);
  return rank;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string buffers = argc > 2 ? argv[1] : "";
  const bool shared = buffers == "shared";
  if (!shared && buffers != "ordinary") throw std::runtime_error("usage: floor ordinary|shared BYTES...");
  std::vector<std::size_t> counts;
  for (int i = 2; i < argc; ++i) {
    const std::size_t bytes = std::stoul(argv[i]);
    if (bytes == 0 || bytes % (2 * sizeof(float)) != 0) throw std::runtime_error("a size must be a multiple of 8");
    counts.push_back(bytes / sizeof(float));
  }

  Slot* const slots = map<Slot>(4, MAP_SHARED);
  const auto vector = [&] { return map<float>(std::ranges::max(counts), shared ? MAP_SHARED : MAP_PRIVATE); };
  const std::array vectors{vector(), vector()};
  const int rank = become_two_ranks();
  Rank self{rank, slots, vectors[rank], vectors[1 - rank]};

  std::string results;
  for (const std::size_t count : counts) {
    if (shared) {
      measure<&Rank::direct>(self, "direct", count, count, results);
      measure<&Rank::by_reading>(self, "by reading", count, count, results);
      continue;
    }
    for (const std::size_t chunk : chunks) {
      measure<&Rank::whole>(self, "whole", count, chunk, results);
      measure<&Rank::halves>(self, "halves", count, chunk, results);
      measure<&Rank::halves_in_slot>(self, "halves in slot", count, chunk, results);
      if (chunk >= count) break;
    }
  }
  if (rank == 0) {
    wait(nullptr);
    std::printf("{\"version\": 1, \"results\": [%s]}\n", results.c_str());
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
