// Sizes, counts and resources. This program replaces `operator new`, so no sanitizer runs it.
#include <malloc.h>
#include <sys/mman.h>

#include <colligo/batch_store.hpp>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "support/ranks.hpp"
#include "support/scenario.hpp"

namespace {

thread_local std::size_t allocations = 0;

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }

namespace colligo::test {
namespace {

std::size_t heap_bytes() { return mallinfo2().uordblks + mallinfo2().hblkhd; }

std::size_t entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), std::filesystem::directory_iterator());
}

/// The sizes of Colligo's mappings, which bound what they can ever hold.
std::vector<std::size_t> segments() {
  std::vector<std::size_t> sizes;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:colligo") == std::string::npos) continue;
    sizes.push_back(std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - std::stoull(line, nullptr, 16));
  }
  return sizes;
}

TEST(Scale, CountsBeyond32Bits) {
  on_ranks({.size = 2, .timeout = 10min}, [](const Group& world) {
    constexpr std::size_t count = (std::size_t{1} << 32) + 1;
    constexpr std::size_t period = 65'521;  // A prime, so that a misplaced piece shows.
    const auto unit = [](int factor) {
      std::vector<std::uint8_t> values(period);
      for (std::size_t i = 0; i < period; ++i) values[i] = static_cast<std::uint8_t>((i + i / 256 + 1) * factor);
      return values;
    };
    const auto memory = std::make_unique_for_overwrite<std::uint8_t[]>(count);
    const std::span data(memory.get(), count);
    // Otherwise most of the time goes on page faults.
    madvise(&data[4096 - reinterpret_cast<std::uintptr_t>(data.data()) % 4096], count - 8192, MADV_HUGEPAGE);
    const auto fill = [&](const std::vector<std::uint8_t>& values) {
      for (std::size_t at = 0; at < count; at += period)
        std::memcpy(&data[at], values.data(), std::min(period, count - at));
    };
    const auto holds = [&](const std::vector<std::uint8_t>& values) {
      for (std::size_t at = 0; at < count; at += period) {
        if (std::memcmp(&data[at], values.data(), std::min(period, count - at)) != 0) return false;
      }
      return true;
    };

    fill(unit(1 + world.rank()));
    world.all_reduce(data);
    EXPECT_TRUE(holds(unit(3)));
    if (world.rank() == 1) fill(unit(5));
    world.broadcast(data, 1);
    EXPECT_TRUE(holds(unit(5)));
    if (world.rank() == 0) {
      fill(unit(7));
      world.send(data, 1);
    } else {
      EXPECT_EQ(world.recv(data).bytes, count);
      EXPECT_TRUE(holds(unit(7)));
    }
  });
}

TEST(Scale, AMillionMixedCallsWithRandomDelays) {
  on_ranks({.size = 3, .tuning = {{.chunk = 128, .least_piece = 64, .longest_whole = 48}}}, [](const Group& world) {
    std::mt19937 random(world.rank());
    const std::vector<std::size_t> sizes{0, 8, 8, 32, 32, 100};
    for (int seed = 0; seed < 1'000'000; ++seed) {
      // Delays that land in each stage of the others' waits: spinning, yielding and sleeping.
      if (random() % 256 == 0) std::this_thread::yield();
      if (random() % 2048 == 0) std::this_thread::sleep_for(1us * (random() % 2000));
      if (seed % 16 == 0) {
        const std::array sent{seed + world.rank()};
        std::array<int, 1> received{};
        const Work send = world.send_async(sent, (world.rank() + 1) % 3);
        const int source = world.recv(received).source;
        send.wait();
        ASSERT_EQ(received[0], seed + source);
        continue;
      }
      const Scenario scenario(seed, world.rank(), 3, sizes);
      random() % 32 == 0 ? world.start(scenario.call()).wait() : world.run(scenario.call());
      ASSERT_TRUE(scenario.verify());
    }
  });
}

TEST(Scale, SixtyFourRanks) {
  on_ranks({.size = 64}, [](const Group& world) {
    for (int seed = 0; seed < 16; ++seed) {
      const Scenario scenario(seed, world.rank(), world.size(), {8, 100, 600});
      world.run(scenario.call());
      ASSERT_TRUE(scenario.verify());
    }
  });
}

class CountingStore final : public BatchStore {
 public:
  explicit CountingStore(std::shared_ptr<Store> inner) : inner_(std::move(inner)) {}
  void set(const std::string& key, const std::string& value, Duration limit) override { ask().set(key, value, limit); }
  std::string get(const std::string& key, Duration limit) override {
    if (key.ends_with("/cards")) ++list_reads;
    return ask().get(key, limit);
  }
  StoreValues get_all(const std::vector<std::string>& keys, Duration limit) override {
    return colligo::get_all(ask(), keys, limit);
  }
  std::int64_t add(const std::string& key, std::int64_t n, Duration limit) override { return ask().add(key, n, limit); }
  bool wait(const std::string& key, Duration limit) override { return ask().wait(key, limit); }

  std::atomic<int> requests = 0;
  std::atomic<int> list_reads = 0;

 private:
  Store& ask() {
    ++requests;
    return *inner_;
  }

  std::shared_ptr<Store> inner_;
};

TEST(Scale, StartingTakesNoMoreStoreRequestsPerRankInALargerJob) {
  for (const int size : {8, 48}) {
    std::vector<int> hosts(size);
    for (int rank = 0; rank < size; ++rank) hosts[rank] = rank / 4;
    before_init({.size = size, .hosts = hosts}, [&](Options options) {
      const auto store = std::make_shared<CountingStore>(options.store);
      options.store = store;
      const Group world = join(options);
      std::array totals{store->requests.load(), store->list_reads.load()};
      world.all_reduce(totals);
      EXPECT_LE(totals[0], 28 * size);
      EXPECT_EQ(totals[1], 2 * size / 4) << "each host reads the lists of two rendezvous";
    });
  }
}

TEST(Resources, AThousandGroupsLeakNothing) {
  on_ranks({.size = 2}, [](const Group& world) {
    const auto use_one = [&] {
      const Group group = world.subgroup({1, 0});
      std::array<int, 1> value{world.rank()};
      const Work recv = group.recv_async(value, group.rank());
      group.barrier_async().then([&] { group.send(std::span(&value[0], 0), group.rank()); }).wait();
      recv.wait();
    };
    const auto collector = [] { return std::tuple(entries("/proc/self/fd"), segments().size()); };
    for (int i = 0; i < 20; ++i) use_one();
    const auto before = collector();
    const std::size_t heap = heap_bytes();
    for (int i = 0; i < 1000; ++i) use_one();
    EXPECT_EQ(collector(), before);
    EXPECT_LT(heap_bytes(), heap + 16'000) << "16 bytes for each group";
    // A joined thread takes a moment to leave the list. What stays is this one, the one that shows it is alive, the
    // RPC server and the progress thread.
    for (int i = 0; i < 1000 && entries("/proc/self/task") > 4; ++i) std::this_thread::sleep_for(1ms);
    EXPECT_EQ(entries("/proc/self/task"), 4);
  });
}

TEST(Resources, AThousandIdleGroupsHaveNoMoreThreadsOrDescriptorsThanNone) {
  on_ranks({.size = 2}, [](const Group& world) {
    const auto census = [] { return std::pair(entries("/proc/self/task"), entries("/proc/self/fd")); };
    const auto use = [&](const Group& group, int seed) {
      const std::vector<std::int32_t> sent = pattern(3, seed + group.rank());
      std::vector<std::int32_t> received(3);
      const Work recv = group.recv_async(received);
      group.barrier_async().then([&] { group.send(sent, 1 - group.rank()); }).wait();
      recv.wait();
      ASSERT_EQ(received, pattern(3, seed + 1 - group.rank()));
    };
    const auto before = census();
    std::vector<Group> groups;
    for (int i = 0; i < 1000; ++i) use(groups.emplace_back(world.subgroup({0, 1})), i);
    for (int i = 0; i < 6000 && census() != before; ++i) std::this_thread::sleep_for(10ms);
    EXPECT_EQ(census(), before);
    for (int i = 0; i < 1000; i += 50) use(groups[i], i);  // Their threads start again.
  });
}

TEST(Resources, MemoryIsBoundedWhateverIsSentAndNotReceived) {
  for (const int size : {2, 5}) {
    on_ranks({.size = size}, [](const Group& world) {
      auto data = pattern(4 << 20, world.rank());
      const std::size_t heap = heap_bytes();
      world.all_reduce(data);
      constexpr int messages = 500;
      const auto message = [&](int i) { return std::span(data).first(i % 2 == 0 ? 2000 : 100'000); };
      std::array<int, 1> last{};
      if (world.rank() != 0) {
        for (int i = 0; i < messages; ++i) world.send_async(message(i), 0);
        world.send(last, 0, {.tag = 1});
      } else {
        for (int peer = 1; peer < world.size(); ++peer) world.recv(last, peer, {.tag = 1});
        std::size_t shared = 0;
        for (const std::size_t bytes : segments()) shared += bytes;
        EXPECT_LT(heap_bytes() - heap + shared / world.size(), 8 << 20);
        for (int i = 0; i < messages * (world.size() - 1); ++i) world.recv(data);
      }
      world.barrier();
    });
  }
}

TEST(Resources, MessagesInASteadyFlowAllocateNothing) {
  on_ranks({.size = 2}, [](const Group& world) {
    const int peer = 1 - world.rank();
    const std::vector<std::int32_t> sent = pattern(100'000, world.rank());
    std::vector<std::int32_t> received(sent.size());
    // A wait that is long enough to sleep may diagnose a hang, which allocates. So some rounds of each size may, but
    // one that allocated for the message itself would do so in every round.
    for (const std::size_t count : {8, 256, 4096, 100'000}) {
      const auto out = std::span(sent).first(count);
      const auto in = std::span(received).first(count);
      std::size_t fewest = SIZE_MAX;
      for (int round = 0; round < 200; ++round) {
        const std::size_t before = allocations;
        world.sendrecv(out, peer, in, peer);
        const std::array expected{world.recv_async(in, peer), world.send_async(out, peer)};
        wait_all(expected);
        const Work send = world.send_async(out, peer, {.tag = 7});
        world.probe(any_source, {.tag = 7});  // The message is now an unexpected one.
        world.recv(in, any_source, {.tag = any_tag});
        send.wait();
        fewest = std::min(fewest, allocations - before);
      }
      EXPECT_EQ(fewest, 0) << "with " << count << " elements";
      EXPECT_TRUE(std::ranges::equal(in, pattern(count, peer)));
    }
  });
}

TEST(Scale, AHundredThousandPendingMessagesMatchInReverse) {
  on_ranks({.size = 2}, [](const Group& world) {
    constexpr int count = 100'000;
    const std::vector<std::int32_t> sent = pattern(count, 0);
    std::vector<std::int32_t> received(count);
    std::vector<Work> works;
    for (const int first : {0, 1}) {  // The rank that posts all of its calls before the other begins.
      if (world.rank() != first) line_up();
      for (int i = 0; i < count; ++i) {
        const int last = count - 1 - i;
        works.push_back(world.rank() == 0 ? world.send_async(std::span(&sent[i], 1), 1, {.tag = i})
                                          : world.recv_async(std::span(&received[last], 1), i % 2 - 1, {.tag = last}));
      }
      if (world.rank() == first) line_up();
      wait_all(std::exchange(works, {}));
      EXPECT_TRUE(world.rank() == 0 || std::exchange(received, std::vector<std::int32_t>(count)) == sent);
    }
  });
}

TEST(Resources, ABlockingCollectiveOnFlatBuffersAllocatesNothing) {
  on_ranks({.size = 1}, [](const Group& world) {
    std::vector<float> a(100'000);
    std::vector<float> b(100'000);
    const std::size_t before = allocations;
    world.barrier();
    world.all_reduce(a, Op::avg);
    world.reduce(a, b, 0);
    world.broadcast(a, 0);
    world.gather(a, b, 0);
    world.all_gather(a, b);
    world.scatter(a, b, 0);
    world.reduce_scatter(a, b);
    world.all_to_all(a, b);
    EXPECT_EQ(allocations, before);
  });
}

}  // namespace
}  // namespace colligo::test
