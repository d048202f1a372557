// The real oneCCL, with host memory. The suite OneCcl is one rank of a job, for any launcher; Forked starts its own.
#include <netdb.h>
#include <unistd.h>

#include <gmock/gmock.h>

#include <csignal>
#include <filesystem>

#include "device/rig.hpp"
#include "support/scenario.hpp"
#include "vendor/tables.hpp"

namespace colligo::test {
namespace {

const Group& world() {
  static const Group group = init({.timeout = 120s, .backend = Backend::ccl});
  return group;
}

/// Those that Colligo sets for it. oneCCL sets others for itself.
std::vector<std::string> variables() {
  std::vector<std::string> all;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (const std::string text = *entry; text.starts_with("CCL_") || text.starts_with("FI_PROVIDER"))
      all.push_back(text);
  }
  std::ranges::sort(all);
  return all;
}

void expect_only_loopback() {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    sockaddr_storage storage{};
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    socklen_t length = sizeof storage;
    if (getsockname(std::stoi(entry.path().filename()), address, &length) != 0 || address->sa_family == AF_UNIX)
      continue;
    std::array<char, NI_MAXHOST> host{};
    if (getnameinfo(address, length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) != 0) continue;
    const std::string text = host.data();
    EXPECT_TRUE(text == "127.0.0.1" || text == "::1") << text;
  }
}

/// Whether `call` reached oneCCL.
bool reaches_library(const std::function<void()>& call) {
  const int before = vendor_calls(Backend::ccl);
  call();
  return vendor_calls(Backend::ccl) > before;
}

TEST(OneCcl, StartsWithNoHelpAndLeavesTheEnvironmentAsItWas) {
  const std::vector<std::string> before = variables();
  std::vector<std::int32_t> data = pattern(1000, world().rank());
  EXPECT_TRUE(reaches_library([&] { world().all_reduce(data); }));
  EXPECT_EQ(data, sum_of_patterns(1000, world().size()));
  EXPECT_EQ(variables(), before);
  EXPECT_GT(world().size(), 1) << "start this with a launcher";
}

TEST(OneCcl, GathersAndScattersLists) {
  const int rank = world().rank();
  std::vector<std::vector<std::int32_t>> blocks(world().size());
  for (int peer = 0; peer < world().size(); ++peer) blocks[peer] = pattern(100 + peer, rank);
  std::vector<std::int32_t> own(100 + rank);
  EXPECT_TRUE(reaches_library([&] { world().reduce_scatter(own, blocks); }));
  EXPECT_TRUE(reaches_library([&] { world().all_gather(blocks, own); }));
  for (int peer = 0; peer < world().size(); ++peer)
    EXPECT_EQ(blocks[peer], sum_of_patterns(100 + peer, world().size()));
}

TEST(OneCcl, RandomCallsMatchTheReference) {
  int reached = 0;
  for (int seed = 0; seed < 300; ++seed) {
    const Scenario scenario(seed, world().rank(), world().size(), {0, 16, 1000, 100'000}, Values::in_any_order);
    reached +=
        reaches_library([&] { seed % 2 == 0 ? world().run(scenario.call()) : world().start(scenario.call()).wait(); });
    EXPECT_TRUE(scenario.verify());
  }
  EXPECT_GT(reached, 60);
}

TEST(OneCcl, ASubgroupGetsACommunicatorOfItsOwnAndAMismatchNeverReachesIt) {
  if (world().rank() > 1) return;
  const Group pair = world().subgroup({1, 0});
  std::vector<std::int32_t> data = pattern(10, world().rank());
  EXPECT_TRUE(reaches_library([&] { pair.broadcast(data, 0); }));
  EXPECT_EQ(data, pattern(10, 1));
  expect_only_loopback();
  data.resize(10 + pair.rank());
  EXPECT_FALSE(reaches_library([&] {
    EXPECT_TRUE(throws([&] { pair.all_reduce(data); }, "Mismatch", {0, 1}, "by ccl"));
  }));
}

TEST(Forked, ARankThatDiesInsideTheLibraryIsNamed) {
  const Job job{.victims = {1}, .adjust = [](Options& options) { options.backend = Backend::ccl; }};
  on_ranks(job, [](const Group& pair) {
    static std::vector<std::int32_t> data(1000);  // oneCCL cannot be told to let go of it.
    pair.all_reduce(data);
    line_up();
    if (pair.rank() == 1) device::vendor(Backend::ccl).all_reduce = [](auto...) { return raise(SIGKILL); };
    EXPECT_TRUE(throws([&] { pair.all_reduce(data); }, "PeerLost", {1}, "has died"));
  });
}

TEST(Forked, TheUsersTransportAndLauncherWinOnlyUnderMpiexec) {
  for (const bool under_mpiexec : {true, false}) {
    on_ranks({.size = 1, .adjust = [](Options& options) { options.backend = Backend::ccl; }}, [&](const Group& alone) {
      if (under_mpiexec) setenv("PMI_RANK", "0", 1), setenv("PMI_SIZE", "1", 1);
      setenv("CCL_ATL_TRANSPORT", "mpi", 1);
      setenv("CCL_PROCESS_LAUNCHER", "pmix", 1);
      // There is no MPI here, so oneCCL is stopped before it reads them.
      static std::vector<std::string> seen;
      auto& library = static_cast<plugin::CclFunctions&>(device::vendor(Backend::ccl));
      library.get_id = [](auto...) { return seen = variables(), 1; };
      std::vector<std::int32_t> data(10);
      EXPECT_EQ(caught([&] { alone.all_reduce(data); }).type, "Aborted");
      using testing::Contains;
      EXPECT_THAT(seen, Contains(under_mpiexec ? "CCL_ATL_TRANSPORT=mpi" : "CCL_ATL_TRANSPORT=ofi"));
      EXPECT_THAT(seen, Contains(under_mpiexec ? "CCL_PROCESS_LAUNCHER=pmix" : "CCL_PROCESS_LAUNCHER=none"));
      EXPECT_THAT(seen, Contains("FI_PROVIDER=tcp").Times(under_mpiexec ? 0 : 1));
    });
  }
}

}  // namespace
}  // namespace colligo::test
