#include <fmt/core.h>
#include <poll.h>

#include <map>
#include <random>
#include <sstream>

#include "bootstrap/placement.hpp"
#include "bootstrap/socket_store.hpp"
#include "bootstrap/support.hpp"
#include "util/process.hpp"

namespace colligo::bootstrap {
namespace {

/// Replaces the environment with "NAME=value NAME=value".
void become(const std::string& variables) {
  clearenv();
  std::istringstream words(variables);
  for (std::string word; words >> word;) {
    const auto equals = word.find('=');
    setenv(word.substr(0, equals).c_str(), word.substr(equals + 1).c_str(), 1);
  }
}

/// Runs `body` with those variables, in a process of its own.
Process under(const std::string& variables, const std::function<void()>& body) {
  return Process([&] {
    SCOPED_TRACE(variables);
    become(variables);
    body();
  });
}

/// Checks that exactly the job's ranks share the store, and returns once rank 0 may go.
void roll_call(const Placement& placement, const std::string& job) {
  Store& store = *placement.store;
  EXPECT_EQ(store.add(fmt::format("claims/{}", placement.rank), 1, ample), 1);
  store.set(fmt::format("job/{}", placement.rank), job, ample);
  for (int rank = 0; rank < placement.size; ++rank) EXPECT_EQ(store.get(fmt::format("job/{}", rank), ample), job);
  store.set(fmt::format("done/{}", placement.rank), "", ample);
  for (int rank = 0; rank < placement.size && placement.rank == 0; ++rank)
    store.get(fmt::format("done/{}", rank), ample);
}

// {0} is the rank, and {1} the job, which has three.
constexpr std::array environments{
    "RANK={0} WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT={1}",
    "RANK={0} WORLD_SIZE=3 GROUP_WORLD_SIZE=1 MASTER_PORT=29500 TORCHELASTIC_RUN_ID={1}",
    "OMPI_COMM_WORLD_RANK={0} OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE={1}",
    "SLURM_PROCID={0} SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID={1} SLURM_STEP_ID=0",
    "PMI_RANK={0} PMI_SIZE=3 SLURM_PROCID={0} SLURM_NTASKS=3 SLURM_JOB_ID={1} SLURM_STEP_ID=2",
    "PALS_RANKID={0} PALS_APID={1} WORLD_SIZE=3",
    "FLUX_TASK_RANK={0} FLUX_JOB_SIZE=3 FLUX_JOB_NNODES=1 FLUX_JOB_ID=ƒ{1}",
    "RANK={0} WORLD_SIZE=3 MASTER_PORT={1} SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=2",
    "RANK={0} WORLD_SIZE=3 OMPI_COMM_WORLD_RANK={0} OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 "
    "PMIX_NAMESPACE={1}",
};

TEST(Locate, KeepsSixtyFourJobsApart) {
  std::vector<Process> ranks;
  for (const int rank : {2, 1, 0}) {
    for (std::size_t index = 0; index < 64; ++index) {
      const std::string job = fmt::format("{}{:02}", getpid(), index);
      ranks.push_back(under(fmt::format(fmt::runtime(environments[index % environments.size()]), rank, job), [&] {
        const Placement placement = locate({}, ample);
        EXPECT_EQ(std::pair(placement.rank, placement.size), std::pair(rank, 3));
        roll_call(placement, job);
      }));
    }
  }
}

TEST(Locate, IsAloneOutsideALauncher) {
  for (const char* variables : {"", "MASTER_PORT=29500", "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=7",
                                "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=4294967290", "RANK=0 WORLD_SIZE=1",
                                "PBS_NODENUM=0 PBS_TASKNUM=1"}) {
    under(variables, [] {
      const Placement placement = locate({}, ample);
      EXPECT_EQ(std::pair(placement.rank, placement.size), std::pair(0, 1));
      roll_call(placement, "alone");
    });
  }
}

TEST(Locate, NamesWhatIsWrongInTheEnvironment) {
  for (const auto& [variables, complaint] : std::map<std::string, std::string>{
           {"RANK=0", "set WORLD_SIZE"},
           {"WORLD_SIZE=2", "set RANK"},
           {"PALS_RANKID=0 PALS_APID=a", "under PALS, but the job's size is unknown: set WORLD_SIZE"},
           {"PALS_RANKID=0 PALS_APID=a PALS_APINFO=/dev/zero", "under PALS, but the job's size is unknown"},
           {"PALS_RANKID=0 PALS_APID=a PALS_APINFO=/proc/self/exe", "under PALS, but the job's size is unknown"},
           {"RANK=0 WORLD_SIZE=2", "set MASTER_PORT"},
           {"RANK=one WORLD_SIZE=2", "RANK must be a whole number, not \"one\""},
           {"RANK=0 WORLD_SIZE=99999999999", "WORLD_SIZE must be"},
           {"RANK=2 WORLD_SIZE=2", "rank 2 is out of range"},
           {"RANK=0 WORLD_SIZE=2 COLLIGO_STORE=nowhere", "ADDRESS:PORT"},
           {"RANK=0 WORLD_SIZE=2 MASTER_PORT=1 GROUP_WORLD_SIZE=2", "set MASTER_ADDR"},
           {"RANK=0 WORLD_SIZE=4 MASTER_PORT=1 LOCAL_WORLD_SIZE=2", "set MASTER_ADDR"},
           {"PALS_RANKID=0 PALS_LOCAL_SIZE=12 WORLD_SIZE=24 MASTER_ADDR=localhost", "set MASTER_ADDR"},
           {"FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=2 FLUX_JOB_ID=f1", "under Flux does not know rank 0's"},
           {"PBS_NODENUM=1 PBS_TASKNUM=0000000A", "under pbsdsh, but the job's size is unknown"},
           {"SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=2", "set MASTER_ADDR"}}) {
    under(variables, [&text = complaint] { expect_error<InvalidArgument>(text, [] { locate({}, 1s); }); });
  }
}

TEST(Locate, NamesWhatIsWrongInTheOptions) {
  under("", [] {
    const auto refuses = [](const char* complaint, const Options& options) {
      expect_error<InvalidArgument>(complaint, [&] { locate(options, 1s); });
    };
    refuses("at least 1", {.rank = 0, .size = 0});
    refuses("rank -1 is out of range", {.rank = -1, .size = 2});
    refuses("size is unknown", {.rank = 1});
    refuses("no port", {.rank = 0, .size = 2, .address = "127.0.0.1"});
    refuses("not 0", {.rank = 0, .size = 2, .port = 0});
    refuses("not 70000", {.rank = 0, .size = 2, .port = 70000});
    refuses("not both", {.port = 1, .store = locate({}, ample).store});
  });
}

TEST(Locate, PrefersOptionsToTheEnvironment) {
  under("RANK=nonsense WORLD_SIZE=9 COLLIGO_TOKEN=secret", [] {
    const auto store = locate({.size = 1}, ample).store;
    const Placement placement = locate({.rank = 1, .size = 2, .store = store}, ample);
    EXPECT_EQ(std::tie(placement.rank, placement.size, placement.store, placement.token),
              std::tuple(1, 2, store, "secret"));
  });
}

/// The two kinds of store that rank 0 serves: at the caller's port, and at a name made from the launcher's job.
class ServedByRankZero : public testing::TestWithParam<bool> {
 protected:
  Process start(const std::function<void()>& body) const {
    return under(fmt::format("MASTER_PORT={}", port.number), body);
  }
  Options options(int rank, int size) const {
    return {.rank = rank, .size = size, .port = GetParam() ? std::optional(port.number) : std::nullopt};
  }

  ReservedPort port;
};

INSTANTIATE_TEST_SUITE_P(, ServedByRankZero, testing::Bool(),
                         [](const auto& tcp) { return tcp.param ? "tcp" : "unix"; });

TEST_P(ServedByRankZero, GivesEachInitAStoreOfItsOwn) {
  std::vector<Process> ranks;
  for (const int rank : {0, 1, 2}) {
    ranks.push_back(start([&] {
      std::mt19937 random(rank);
      std::vector<Placement> alive;
      for (int round = 0; round < 100; ++round) {
        roll_call(alive.emplace_back(locate(options(rank, 3), ample)), std::to_string(round));
        if (random() % 4 == 0) std::this_thread::sleep_for(1ms);
        if (random() % 2 == 0) alive.clear();
      }
    }));
  }
}

TEST_P(ServedByRankZero, BringsDuplicatesTogether) {
  for (const int twin : {0, 1}) {
    std::vector<Process> ranks;
    for (const int rank : {0, 1, twin}) {
      ranks.push_back(start([&] {
        const auto store = locate(options(rank, 3), ample).store;
        try {
          if (store->add("arrived", 1, ample) == 3) store->set("all", "", ample);
          store->get("all", ample);
        } catch (const PeerLost&) {  // The server's process saw all three, and left.
        }
      }));
    }
  }
}

TEST_P(ServedByRankZero, KeepsARankThatRetriesForTheNextInit) {
  const Process zero = start([&] {
    const auto store = locate(options(0, 3), ample).store;
    store->get("over", ample);
  });
  start([&] {
    const auto first = locate(options(1, 3), ample).store;
    expect_error<Timeout>("did not appear", [&] { locate(options(1, 3), 20ms); });
    first->set("over", "", ample);
  });
}

TEST_P(ServedByRankZero, BlamesRankZero) {
  start([&] {
    EXPECT_EQ(expect_error<Timeout>("rank 0", [&] { locate(options(1, 2), 20ms); }), std::vector{0});
    Options impatient = options(1, 2);
    impatient.interrupted = [asked = 0]() mutable { return ++asked == 3; };
    expect_error<Aborted>("interrupted", [&] { locate(impatient, ample); });
    Process zero([&] {
      const Placement placement = locate(options(0, 2), ample);
      pause();
    });
    const auto store = locate(options(1, 2), ample).store;
    zero.kill();
    EXPECT_EQ(expect_error<PeerLost>("rank 0", [&] { store->get("key", ample); }), std::vector{0});
  });
}

TEST(Locate, SaysWhenAnotherProgramHoldsThePort) {
  const ReservedPort port;
  ASSERT_EQ(listen(port.socket.get(), 8), 0);
  expect_error<Error>("in use", [&] { locate({.rank = 0, .size = 2, .port = port.number}, 50ms); });
}

TEST(Locate, KeepsUsersApart) {
  if (geteuid() != 0) GTEST_SKIP() << "acting as two users needs root";
  const control::Endpoint place = control::Endpoint::abstract("colligo-test-" + random_token());
  const StoreAddress store_address{{place}, "the store", ""};
  const Process owner([&] { meet(store_address, 0, 2, ample, {})->get("over", ample); });
  Process stranger([&] {
    ASSERT_EQ(seteuid(65534), 0);
    expect_error<Error>("another user", [&] { meet(store_address, 1, 2, ample, {}); });
    EXPECT_TRUE(control::await(connect_to(place), POLLRDHUP, Deadline(ample)));
  });
  stranger.join();
  meet(store_address, 1, 2, ample, {})->set("over", "", ample);
}

TEST(Locate, AnotherUserWithTheTokenReachesTheLaunchersStoreAtItsPort) {
  if (geteuid() != 0) GTEST_SKIP() << "acting as two users needs root";
  // The server has a process of its own, because the thread sanitizer cannot follow a fork of one that has threads.
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const Descriptor reading(ends[0]);
  const Descriptor writing(ends[1]);
  const Process launcher([&] {
    const auto served = serve_local_job("token");
    const std::string text = served->address();
    ASSERT_EQ(write(writing.get(), text.data(), text.size()), std::ssize(text));
    served->get("visit of 65534", ample);
    EXPECT_TRUE(served->wait("visit of 0", {}) && served->wait("visit of 65533", {}));
  });
  std::array<char, 64> received{};
  ASSERT_TRUE(control::await(reading, POLLIN, Deadline(ample)));
  ASSERT_GT(read(reading.get(), received.data(), received.size() - 1), 0);
  const std::string address = received.data();
  for (const uid_t user : {0, 65533, 65534}) {
    Process([&] {
      ASSERT_EQ(seteuid(user), 0);
      const StoreAddress store_address = launchers_store_address(address, "token");
      EXPECT_EQ(store_address.endpoints.front().text(), user == 0 ? "" : address);
      const auto store = join(store_address, -1, ample, {});
      EXPECT_EQ(store->address(), address);
      store->set(fmt::format("visit of {}", user), "", ample);
    }).join();
  }
}

}  // namespace
}  // namespace colligo::bootstrap
