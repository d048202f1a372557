// Tests whose ranks a real launcher must start, as MPI's are. tests/hosts/test_fabrics.py runs one in each job.
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <thread>

#include "support/ranks.hpp"
#include "support/scenario.hpp"
#include "util/deadline.hpp"
#include "util/digest.hpp"
#include "util/process.hpp"
#include "util/settings.hpp"

namespace colligo::test {
namespace {

std::vector<int> hosts_by_name(const Group& group) {
  const std::array own{static_cast<int>(Digest().add(host_name()).value() % 1'000'003)};
  std::vector<int> hosts(group.size());
  group.all_gather(hosts, own);
  return hosts;
}

void match_the_reference(const Group& group, int calls) {
  const std::vector<int> hosts = hosts_by_name(group);
  for (int seed = 0; seed < calls; ++seed) {
    Scenario scenario(seed, group.rank(), group.size(), {0, 8, 1000, 70'000, 300'000}, Values::any, hosts);
    group.run(scenario.call());
    ASSERT_TRUE(scenario.verify());
  }
}

void sum_ranks(const Group& group, std::size_t count = 1) {
  std::vector<int> values(count, group.rank() + 1);
  group.all_reduce(values);
  EXPECT_TRUE(values == std::vector(count, group.size() * (group.size() + 1) / 2));
}

void pass_messages_around(const Group& group) {
  const int previous = (group.rank() + group.size() - 1) % group.size();
  for (const std::size_t count : {0, 5, 30'000, 2'000'000}) {
    const std::vector<std::int32_t> own = pattern(count, group.rank());
    std::vector<std::int32_t> got(count);
    const Work sent = group.send_async(own, (group.rank() + 1) % group.size());
    group.recv(got);
    sent.wait();
    EXPECT_TRUE(got == pattern(count, previous));
  }
}

void name_mismatches(const Group& world) {
  std::vector<float> storage(1'000'000);
  const auto some = [&](std::size_t count) { return std::span(storage).first(count); };
  const bool odd = world.rank() == 3;
  const auto expect = [&](const std::string& part, const std::function<void(const Group&)>& step) {
    const Group doomed = *world.split(0);
    EXPECT_TRUE(throws([&] { step(doomed); }, "Mismatch", {3}, part));
  };
  expect("float32[1000000]", [&](auto& group) { group.all_reduce(some(odd ? 1'000'000 : 4)); });
  expect("float32[0]", [&](auto& group) { group.broadcast(some(odd ? 0 : 500'000), 0); });
  expect("barrier", [&](auto& group) { odd ? group.barrier() : group.all_reduce(some(0)); });
  expect("root 2", [&](auto& group) { group.broadcast(some(6), odd ? 2 : 0); });
  expect("max", [&](auto& group) { group.reduce(some(6), 1, odd ? Op::max : Op::sum); });
  expect("int32[6]", [&](auto& group) { group.all_reduce({storage.data(), 6, odd ? Dtype::int32 : Dtype::float32}); });
  expect("root 7 is out of range", [&](auto& group) { group.broadcast(some(6), odd ? 7 : 0); });
  expect("rank 3 sends 3 elements to rank 0",
         [&](auto& group) { group.gather(some(8), std::span(storage).last(odd ? 3 : 2), 0); });
}

bool has_loaded(std::string_view file) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find(file) != std::string::npos) return true;
  }
  return false;
}

TEST(Job, Collectives) {
  const Group world = init();
  ASSERT_FALSE(world.on_one_host());
  match_the_reference(world, 120);
  pass_messages_around(world);
  if (world.rank() != 1) match_the_reference(world.subgroup({3, 0, 2}), 10);

  name_mismatches(world);

  const Group aborted = *world.split(0);
  std::vector<float> values(4'000'000);
  const auto go_on = [&] {
    for (int turn = 0;; ++turn) {
      const Work work = aborted.all_reduce_async(values);
      if (turn == 1 && world.rank() == 2) aborted.abort("enough");
      work.wait();
    }
  };
  EXPECT_TRUE(throws(go_on, "Aborted", {2}, "enough"));
  sum_ranks(world);
}

TEST(Job, OneCallOnAnotherTransport) {
  const Backend other = backend_named(settings::read("TEST_TRANSPORT").value_or(""));
  const std::string_view library = other == Backend::ucx ? "/libucp." : "/libmpi";
  EXPECT_THAT(available_backends(), testing::Contains(other));
  EXPECT_FALSE(has_loaded(library));
  const Group world = init();
  sum_ranks(world);
  std::vector<int> values(100'000, world.rank() + 1);
  world.run({.kind = Kind::all_reduce, .output = values, .input = values, .backend = other});
  EXPECT_TRUE(values == std::vector(100'000, 3));
  EXPECT_TRUE(has_loaded(library));

  // A matrix matches a flat buffer, which the ranks find out by a second attempt.
  const std::array<std::int64_t, 2> shape{1000, 100};
  const Metadata matrix{shape};
  Buffer shaped(values);
  if (world.rank() == 0) shaped.metadata = &matrix;
  world.run({.kind = Kind::all_reduce, .output = shaped, .input = shaped, .backend = other});
  EXPECT_TRUE(values == std::vector(100'000, 6));
}

TEST(Job, CountsBeyond31Bits) {
  const Group world = init();
  std::vector<std::uint8_t> values((std::size_t{1} << 31) + 5);
  constexpr std::size_t stride = 4093;
  const auto mark = [](std::size_t at, int factor) {
    return static_cast<std::uint8_t>((at / stride % 83 + 1) * factor);
  };
  for (std::size_t at = values.size() % stride - 1; at < values.size(); at += stride)
    values[at] = mark(at, world.rank() + 1);
  world.all_reduce(values);
  for (std::size_t at = values.size() % stride - 1; at < values.size(); at += stride)
    ASSERT_EQ(values[at], mark(at, 3));
}

TEST(Job, ManyGroupsAndInitAgain) {
  const int count = settings::read(settings::transport) == "ucx" ? 40 : 500;  // UCX is slow to make a worker.
  for (int round = 0; round < 2; ++round) {
    const Group world = init();
    for (int turn = 0; turn < count; ++turn) sum_ranks(world.subgroup({turn % 2, 1 - turn % 2}));
  }
}

TEST(Job, AThousandIdleGroupsHoldAsMuchAsTen) {
  const auto count = [](const char* folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); };
  const auto held = [&] { return count("/proc/self/task") + count("/proc/self/fd"); };
  const Group world = init();
  std::vector<Group> groups;
  const auto grow_to = [&](std::size_t size) {
    while (groups.size() < size) sum_ranks(groups.emplace_back(world.subgroup({1, 0})), 10'000);
  };
  grow_to(10);
  const auto before = held();
  grow_to(1000);
  for (const Deadline deadline(30s); held() > before && !deadline.passed();) std::this_thread::sleep_for(10ms);
  EXPECT_LE(held(), before);
}

TEST(Job, ForkAndExitWithoutShutdown) {
  static auto* const world = new Group(init());
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) std::exit(0);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  sum_ranks(*world, 1'000'000);
  pass_messages_around(*world);
}

TEST(Job, AWorldAndASubgroup) {
  const Group world = init();
  sum_ranks(world, 300'000);
  sum_ranks(world.subgroup(world.members()));
  pass_messages_around(world);
  world.barrier();
}

// MPI holds each exit until all processes have come to theirs.
TEST(Job, ARankThatExitsEarlyIsNamed) {
  static auto* const world = new Group(init());
  if (world->rank() == 1) return sum_ranks(*world);
  const auto go_on = [&] {
    for (;;) sum_ranks(*world);
  };
  EXPECT_TRUE(throws(go_on, "PeerLost", {1}, "rank 1"));
}

TEST(Job, AKilledRankIsNamed) {
  const Group world = init();
  sum_ranks(world, 1'000'000);
  world.barrier();
  if (world.rank() == 1) {
    std::thread([] {
      std::this_thread::sleep_for(50ms);
      raise(SIGKILL);
    }).detach();
  }
  const auto go_on = [&] {
    for (;;) sum_ranks(world, 4'000'000);
  };
  EXPECT_TRUE(throws(go_on, "PeerLost", {1}, "rank 1"));
}

TEST(Job, IsRefused) {
  fmt::print("{}\n", caught([] { init(); }).text);
}

}  // namespace
}  // namespace colligo::test
