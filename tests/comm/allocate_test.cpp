// `Group::allocate`, and what becomes of lent buffers when a call fails. collectives_test.cpp checks the results.
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <numeric>
#include <thread>

#include "support/ranks.hpp"
#include "transport/shm/heap.hpp"

namespace colligo::test {
namespace {

constexpr std::size_t long_count = 1 << 20;

int shared_mappings() {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) count += line.find("memfd:colligo") != std::string::npos ? 1 : 0;
  return count;
}

std::size_t bytes_in_heap() {
  struct stat status {};
  fstat(shm::heap::file().get(), &status);
  return status.st_blocks * 512;
}

testing::AssertionResult sums(const Group& group, std::span<std::int32_t> data) {
  std::ranges::copy(pattern(data.size(), group.rank()), data.begin());
  group.all_reduce(data);
  std::vector<std::int32_t> expected(data.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    std::ranges::transform(expected, pattern(data.size(), rank), expected.begin(), std::plus());
  }
  return testing::AssertionResult(std::ranges::equal(data, expected));
}

/// Makes this process raise `signal` when it first touches the page that holds `trigger`, and then go on.
void signal_at(const void* trigger, int signal) {
  static void* page = nullptr;
  static int wanted = 0;
  page = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(trigger) / getpagesize() * getpagesize());
  wanted = signal;
  std::signal(SIGSEGV, [](int) {
    raise(wanted);
    mprotect(page, 1, PROT_READ | PROT_WRITE);
  });
  mprotect(page, 1, PROT_NONE);
}

/// The child also overwrites and frees its array, and allocates another.
void expect_child_to_inherit(Array<std::int32_t>& array, int value) {
  const pid_t child = fork();
  if (child == 0) {
    const bool inherited = std::ranges::count(array, value) == std::ssize(array);
    std::ranges::fill(array, value + 1);
    array = {};
    const auto own = shm::heap::allocate(20'000);
    std::memset(own.get(), 1, 20'000);
    _exit(inherited ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(std::ranges::count(array, value), array.size());
}

TEST(Allocate, GivesZeroedPagesAndTakesThemBack) {
  on_ranks({.size = 1}, [](const Group& world) {
    EXPECT_EQ(world.allocate<float>(0).size(), 0);
    EXPECT_TRUE(throws([&] { world.allocate<double>(SIZE_MAX / 4); }, "InvalidArgument", {}, "bytes of memory"));
    const rlimit files{3 << 20, RLIM_INFINITY};
    setrlimit(RLIMIT_FSIZE, &files);
    EXPECT_EQ(world.allocate<char>(files.rlim_cur).size(), files.rlim_cur);
    EXPECT_TRUE(throws([&] { world.allocate<char>(files.rlim_cur + 1); }, "Error", {}, "ulimit -f"));

    std::vector<Array<std::int32_t>> live(5);
    for (std::size_t op_monitor = 1; op_monitor < 60; ++op_monitor) {
      Array<std::int32_t>& array = live[op_monitor * 7 % live.size()] = {};
      array = world.allocate<std::int32_t>(op_monitor * 7919 % 20'000);
      ASSERT_EQ(reinterpret_cast<std::uintptr_t>(array.data()) % 4096, 0);
      ASSERT_EQ(std::ranges::count(array, 0), array.size());
      std::ranges::fill(array, array.size());
      for (const auto& other : live) ASSERT_EQ(std::ranges::count(other, other.size()), other.size());
    }
    EXPECT_GT(bytes_in_heap(), 0);
    live.clear();
    EXPECT_EQ(bytes_in_heap(), 0);
  });
}

TEST(Allocate, ServesEveryGroupAsTheHeapsGrow) {
  before_init({.size = 3}, [](const Options& options) {
    const auto first = join(options).allocate<std::int32_t>(10'000);  // It outlives that group.
    const Group world = join(options);
    const int before = shared_mappings();
    EXPECT_TRUE(sums(world, first));
    EXPECT_EQ(shared_mappings(), before + 2) << "the peers' heaps";

    const auto spacer = world.allocate<std::byte>(world.rank() == 1 ? 50 << 20 : 0);
    const auto second = world.allocate<std::int32_t>(long_count + 3);
    EXPECT_TRUE(sums(world, std::span(second).subspan(world.rank(), long_count)));
    EXPECT_TRUE(sums(world.subgroup({2, 0, 1}), second));
    EXPECT_TRUE(sums(world, first));
  });
}

TEST(Allocate, AForkedChildLeavesItsParentsMemoryAlone) {
  on_ranks({.size = 1}, [](const Group& world) {
    auto array = world.allocate<std::int32_t>(5000);
    std::ranges::fill(array, 7);
    expect_child_to_inherit(array, 7);
  });
}

TEST(Allocate, AForkedChildKeepsWhatTheArraysHeldAtTheFork) {
  on_ranks({.size = 1}, [](const Group& world) {
    const std::vector<std::int32_t> expected = pattern(5000, 1);
    std::array arrays{world.allocate<std::int32_t>(5000), world.allocate<std::int32_t>(5000)};
    for (const auto& array : arrays) std::ranges::copy(expected, array.begin());
    const auto sparse = world.allocate<std::int32_t>(16 * long_count);
    sparse[long_count] = 5;
    const std::size_t resident = bytes_in_heap();
    std::array<int, 2> go{};
    ASSERT_EQ(pipe(go.data()), 0);

    const pid_t child = fork();
    char signal = 0;
    if (child == 0) {
      const bool kept = read(go[0], &signal, 1) == 1 && std::ranges::equal(arrays[0], expected) &&
                        std::ranges::equal(arrays[1], expected) && sparse[0] == 0 && sparse[long_count] == 5;
      _exit(kept ? 0 : 1);
    }
    EXPECT_EQ(bytes_in_heap(), resident) << "the fork touched no new page";
    arrays[1] = {};
    arrays[1] = world.allocate<std::int32_t>(5000);
    for (const auto& array : arrays) std::ranges::fill(array, 42);
    sparse[0] = 42;
    ASSERT_EQ(write(go[1], &signal, 1), 1);
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  });
}

TEST(Allocate, MergesFreedNeighboursAndReusesThem) {
  on_ranks({.size = 1}, [](const Group& world) {
    const std::size_t page = getpagesize();
    const auto offset_of = [](const Array<std::byte>& array) { return shm::heap::find(array).value().offset; };
    std::vector<Array<std::byte>> pages(6);
    for (auto& array : pages) array = world.allocate<std::byte>(page);
    const std::size_t second = offset_of(pages[1]);
    const std::size_t end = offset_of(pages[5]) + page;
    for (const int freed : {1, 3, 2}) pages[freed] = {};
    EXPECT_EQ(offset_of(world.allocate<std::byte>(4 * page)), end);
    EXPECT_EQ(offset_of(world.allocate<std::byte>(3 * page)), second);
  });
}

#ifndef __SANITIZE_ADDRESS__  // The sanitizers need descriptors of their own.
TEST(RegisteredBuffers, AreDoneWithoutIfARankCannotMapItsPeers) {
  on_ranks({.size = 3}, [](const Group& world) {
    const auto data = world.allocate<std::int32_t>(long_count);
    const int before = shared_mappings();
    rlimit usual{};
    getrlimit(RLIMIT_NOFILE, &usual);
    const rlimit none{world.rank() == 1 ? 3 : usual.rlim_cur, usual.rlim_max};
    setrlimit(RLIMIT_NOFILE, &none);
    const auto outcome = sums(world, data);
    setrlimit(RLIMIT_NOFILE, &usual);
    EXPECT_TRUE(outcome);
    EXPECT_TRUE(sums(world, data));
    EXPECT_EQ(shared_mappings(), before);
  });
}
#endif

TEST(RegisteredBuffers, AMismatchLeavesTheBuffersAsTheyWere) {
  on_ranks({.size = 3}, [](const Group& world) {
    const auto data = world.allocate<std::int32_t>(long_count + (world.rank() == 2 ? 1 : 0));
    std::ranges::fill(data, 5);
    EXPECT_TRUE(throws([&] { world.all_reduce(data); }, "Mismatch", {2}, "int32[1048577]"));
    EXPECT_EQ(std::ranges::count(data, 5), data.size());
  });
}

TEST(RegisteredBuffers, ARankKilledWhileItUsesThemIsNamed) {
  on_ranks({.size = 3, .victims = {1}}, [](const Group& world) {
    const auto data = world.allocate<std::int32_t>(long_count);
    line_up();
    const int before = shared_mappings();
    if (world.rank() == 1) signal_at(&data[long_count / 2], SIGKILL);
    EXPECT_TRUE(throws([&] { world.all_reduce(data); }, "PeerLost", {1}, "died"));
    EXPECT_LE(shared_mappings(), before) << "the dead rank's memory is let go";
    EXPECT_TRUE(sums(world.shrink(), data));
  });
}

TEST(RegisteredBuffers, APeerThatWakesAfterTheFailureWritesNothingThatIsSeen) {
  for (const bool freed : {false, true}) {
    on_ranks({.size = 3}, [=](const Group& world) {
      // The output starts and ends within pages, beside other data.
      auto whole = world.allocate<std::int32_t>(long_count + 200);
      std::ranges::fill(whole, 3);
      const std::span data = std::span(whole).subspan(100, long_count);
      if (world.rank() == 2) signal_at(&data[long_count / 4 * 3], SIGSTOP);  // Early in its slice.
      line_up();
      std::jthread aborter([&] {
        if (world.rank() != 0) return;
        await_stop(2);
        world.abort();
      });
      EXPECT_TRUE(throws([&] { world.all_reduce(data); }, "Aborted", {0}, ""));
      EXPECT_EQ(std::accumulate(whole.begin(), whole.begin() + 100, 0), 300);
      EXPECT_EQ(std::accumulate(whole.end() - 100, whole.end(), 0), 300);

      // A child gets both the pages that were taken back and their shared neighbours for its own.
      std::ranges::fill(whole, 4);
      expect_child_to_inherit(whole, 4);
      if (freed) {
        whole = {};
        whole = world.allocate<std::int32_t>(long_count + 200);
      }
      std::ranges::fill(whole, -1);
      if (world.rank() == 0) kill(pid_of(2), SIGCONT);
      line_up();
      EXPECT_EQ(std::ranges::count(whole, -1), whole.size());
    });
  }
}

TEST(RegisteredBuffers, APeerThatWakesAfterTheFailureDoesNotTrustWhatItRead) {
  on_ranks({.size = 2}, [](const Group& world) {
    const auto input = world.allocate<std::int32_t>(2 * long_count);
    std::vector<std::int32_t> output(long_count);
    if (world.rank() == 1) signal_at(&input[long_count / 2 * 3], SIGSTOP);
    line_up();
    std::jthread aborter([&] {
      if (world.rank() != 0) return;
      await_stop(1);
      std::this_thread::sleep_for(100ms);  // By which time this rank has most likely posted its last step.
      world.abort();
    });
    const auto call = [&] { world.reduce_scatter(output, input); };
    EXPECT_TRUE(throws(call, "Aborted", {0}, ""));
    std::ranges::fill(input, -1);
    if (world.rank() == 0) kill(pid_of(1), SIGCONT);
  });
}

}  // namespace
}  // namespace colligo::test
