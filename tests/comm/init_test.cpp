#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cfenv>
#include <csignal>
#include <fstream>

#include "comm/rendezvous.hpp"
#include "support/ranks.hpp"
#include "transport/shm/fd_exchange.hpp"
#include "transport/shm/segment.hpp"

namespace {

thread_local bool reads_early_end_of_file = false;

}  // namespace

/// Replaces the C library's function in this program, to produce on demand what the kernel does about once in a million
/// deliveries: it reports the end of file although a packet is queued.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the library's names are reserved.
extern "C" ssize_t recvmsg(int socket, msghdr* header, int flags) {
  if (!std::exchange(reads_early_end_of_file, false)) return syscall(SYS_recvmsg, socket, header, flags);
  header->msg_controllen = 0;
  return 0;
}

namespace colligo::test {
namespace {

void expect_working(const Group& world) {
  std::array<int, 1> value{1 << world.rank()};
  world.all_reduce(value);
  EXPECT_EQ(value[0], (1 << world.size()) - 1);
}

TEST(Init, AnEmptyRecordInTheStoreCostsOnlyItsRank) {
  before_init({.size = 1, .timeout = 200ms}, [](Options options) {
    options.store->add("colligo/0/tickets", 1, 60s);
    options.store->set("colligo/0/card/1", "", 60s);
    options.size = 3;
    EXPECT_TRUE(throws([&] { init(options); }, "Timeout", {1, 2}, "did not arrive"));
  });
}

TEST(Init, WorksAgainBesideAndAfterAnEarlierGroup) {
  before_init({.size = 3}, [](const Options& options) {
    const Group first = init(options);
    for (int i = 0; i < 5; ++i) expect_working(init(options));
    expect_working(first);
    first.shutdown();
    expect_working(init(options));
  });
}

TEST(Init, NamesMissingRanksAndCanBeTriedAgain) {
  before_init({.size = 4}, [](Options options) {
    line_up();
    if (*options.rank % 2 == 1) {
      options.timeout = 500ms;
      EXPECT_TRUE(throws([&] { init(options); }, "Timeout", {0, 2}, "ranks 0, 2 of 4 did not arrive"));
    }
    line_up();
    options.timeout = 60s;
    expect_working(init(options));
  });
}

TEST(Init, NamesADuplicateRank) {
  before_init({.size = 3}, [](Options options) {
    options.rank = std::min(*options.rank, 1);
    EXPECT_TRUE(throws([&] { init(options); }, "Mismatch", {1}, "several processes claim rank 1"));
  });
}

TEST(Init, NamesRanksThatDisagreeOnTheSize) {
  before_init({.size = 2}, [](Options options) {
    options.size = 5 + *options.rank;
    EXPECT_TRUE(throws([&] { init(options); }, "Mismatch", {0, 1}, "rank 1: size 6"));
  });
}

/// Rank 2 joins the others with a peer record that `forge` has changed, and goes no further.
void init_with_stranger(const std::function<void(comm::PeerRecord&)>& forge, const std::string& type,
                        const std::string& part) {
  before_init({.size = 3}, [&](const Options& options) {
    if (options.rank != 2) {
      EXPECT_TRUE(throws([&] { init(options); }, type, {2}, part));
      return;
    }
    comm::PeerRecord record = comm::PeerRecord::of_this_process(2, 3, "closed");
    record.group = options.name;
    forge(record);
    caught([&] { comm::rendezvous(*options.store, record, {.timeout = 60s}); });
  });
}

TEST(Init, NamesAnotherVersion) {
  init_with_stranger([](auto& record) { record.version = "99.1.0"; }, "Mismatch", "rank 2: 99.1.0");
}

TEST(Init, NamesARankThatDiffersInEncryption) {
  init_with_stranger([](auto& record) { record.encrypt = false; }, "Mismatch", "disagree on COLLIGO_ENCRYPT");
}

TEST(Init, NamesARankThatDiesBeforeItHasJoined) {
  init_with_stranger([](auto&) {}, "PeerLost", "rank 2 (host ");
}

/// Comes first to the first rendezvous, and so must close it. Then it stops short of publishing the peer records.
class LostCloser final : public Store {
 public:
  explicit LostCloser(std::shared_ptr<Store> inner) : inner_(std::move(inner)) {}
  void set(const std::string& key, const std::string& value, Duration limit) override {
    while (key.ends_with("/cards")) pause();
    inner_->set(key, value, limit);
  }
  std::string get(const std::string& key, Duration limit) override { return inner_->get(key, limit); }
  std::int64_t add(const std::string& key, std::int64_t n, Duration limit) override {
    return inner_->add(key, n, limit);
  }
  bool wait(const std::string& key, Duration limit) override { return inner_->wait(key, limit); }

 private:
  std::shared_ptr<Store> inner_;
};

TEST(Init, NamesARankThatIsLostAsItClosesTheRound) {
  before_init({.size = 3, .victims = {1}}, [](Options options) {
    line_up();
    if (options.rank == 1) {
      options.store = std::make_shared<LostCloser>(options.store);
      caught([&] { init(options); });
      for (;;) pause();
    }
    options.store->wait("colligo/0/card/1", 60s);
    options.timeout = 3s;
    EXPECT_TRUE(throws([&] { init(options); }, "Timeout", {1}, "rank 1 of 3 did not arrive"));
  });
}

TEST(Init, RefusesItsLimitsAtOnce) {
  before_init({.size = 1}, [](const Options& options) {
    EXPECT_TRUE(
        throws([&] { init({.rank = 0, .size = 40000, .store = options.store}); }, "InvalidArgument", {}, "32768"));
    EXPECT_TRUE(throws([&] { init({.timeout = 0s}); }, "InvalidArgument", {}, "timeout must be positive"));
    for (const char* text : {"soon", "-1", "5s", "nan"}) {
      setenv("COLLIGO_TIMEOUT", text, 1);
      EXPECT_TRUE(throws([&] { init(); }, "InvalidArgument", {}, "COLLIGO_TIMEOUT"));
    }
    setenv("COLLIGO_TIMEOUT", "0.25", 1);
    std::array<int, 1> never{};
    EXPECT_TRUE(throws([&] { init({.rank = 0, .size = 1}).recv(never); }, "Timeout", {0}, "after 0.25 s"));
  });
}

TEST(Init, CanBeInterruptedAndTheOthersAreToldByWhom) {
  before_init({.size = 2}, [](Options options) {
    options.size = 3;
    const auto both_came = [&] { return options.store->add("colligo/0/tickets", 0, 60s) == 2; };
    if (options.rank == 0) options.interrupted = both_came;
    EXPECT_TRUE(throws([&] { init(options); }, "Aborted", {0}, "interrupted"));
  });
}

TEST(Init, NamesRanksThatAskForDifferentRoutes) {
  before_init({.size = 3, .hosts = {0, 1, 1}}, [](Options options) {
    options.placement_invariant = options.rank == 1;
    EXPECT_TRUE(throws([&] { join(options); }, "Mismatch", {1}, "rank 1: transport auto, placement invariant"));
  });
}

TEST(Init, RefusesUnknownNetworkSettings) {
  before_init({.size = 2, .hosts = {0, 1}}, [](const Options& options) {
    for (const auto& [name, value] : {std::pair("COLLIGO_TRANSPORT", "pigeon"),
                                      {"COLLIGO_TRANSPORT", "shm"},
                                      {"COLLIGO_HOST_TIMEOUT", "never"},
                                      {"COLLIGO_INTERFACE", "nowhere0"}}) {
      setenv(name, value, 1);
      EXPECT_TRUE(throws([&] { join(options); }, "InvalidArgument", {}, value));
      unsetenv(name);
    }
  });
}

#ifndef __SANITIZE_ADDRESS__  // The checks of types in that build need descriptors of their own.
TEST(Init, ReportsALackOfDescriptors) {
  before_init({.size = 1}, [](const Options& options) {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    const rlimit none{0, limit.rlim_max};
    setrlimit(RLIMIT_NOFILE, &none);
    std::exception_ptr error;
    try {
      init(options);
    } catch (...) {
      error = std::current_exception();
    }
    setrlimit(RLIMIT_NOFILE, &limit);
    ASSERT_TRUE(error);
    EXPECT_TRUE(throws([&] { std::rethrow_exception(error); }, "Error", {}, "Too many open files"));
  });
}
#endif

TEST(Init, NeedsNoWritableDevShm) {
  if (geteuid() != 0) GTEST_SKIP() << "mounting needs root";
  before_init({.size = 2}, [](const Options& options) {
    ASSERT_EQ(unshare(CLONE_NEWNS), 0);
    ASSERT_EQ(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), 0);
    for (const char* folder : {"/dev/shm", "/tmp"}) ASSERT_EQ(mount("none", folder, "tmpfs", MS_RDONLY, "size=4k"), 0);
    ASSERT_FALSE(std::ofstream("/dev/shm/probe"));
    expect_working(init(options));
  });
}

TEST(Init, LeavesSignalsAffinityAndRoundingAlone) {
  const auto settings = [] {
    std::string all = std::to_string(fegetround());
    std::ifstream status("/proc/thread-self/status");
    for (std::string line; std::getline(status, line);) {
      if (line.starts_with("SigBlk") || line.starts_with("Cpus_allowed")) all += line;
    }
    for (int signal = 1; signal < 32; ++signal) {
      struct sigaction action {};
      sigaction(signal, nullptr, &action);
      all += std::to_string(reinterpret_cast<std::uintptr_t>(action.sa_handler));
    }
    return all;
  };
  before_init({.size = 2}, [&](const Options& options) {
    fesetround(FE_UPWARD);
    const std::string before = settings();
    const Group world = init(options);
    std::array<float, 1> value{world.rank() == 0 ? 1.0F : 0x1p-30F};
    world.all_reduce(value);
    world.barrier_async().then([] {}).wait();
    EXPECT_EQ(value[0], 1.0F);
    EXPECT_EQ(settings(), before);
  });
}

TEST(FdExchange, TakesMessagesOnlyWithTheSecret) {
  shm::FdExchange fd_exchange;
  const shm::FdMessage fd_message{7, shm::create_memory(1)};
  for (const char* wrong : {"", "secre", "secrex", "secrets"}) {
    EXPECT_EQ(shm::FdExchange::deliver(fd_exchange.name(), wrong, fd_message), shm::FdExchange::Answer::delivered);
    EXPECT_FALSE(fd_exchange.collect("secret", 7, 0s));
  }
  shm::FdExchange::deliver(fd_exchange.name(), "secret", fd_message);
  EXPECT_FALSE(fd_exchange.collect("secret", 8, 0s));
  EXPECT_TRUE(fd_exchange.collect("secret", 7, 0s));
}

TEST(FdExchange, LosesNothingToAnEarlyEndOfFile) {
  shm::FdExchange fd_exchange;
  EXPECT_TRUE(shm::FdExchange::answers(fd_exchange.name()));  // Leaves a connection that really is empty.
  EXPECT_FALSE(fd_exchange.collect("secret", 7, 0s));
  shm::FdExchange::deliver(fd_exchange.name(), "secret", {7, shm::create_memory(1)});
  reads_early_end_of_file = true;
  EXPECT_TRUE(fd_exchange.collect("secret", 7, 0s));
  EXPECT_FALSE(reads_early_end_of_file);
}

TEST(FdExchange, HandsNothingToAnotherUser) {
  if (geteuid() != 0) GTEST_SKIP() << "changing user needs root";
  const shm::FdExchange roots;
  before_init({.size = 1}, [&](const Options&) {
    ASSERT_EQ(seteuid(65534), 0);
    EXPECT_EQ(shm::FdExchange::deliver(roots.name(), "secret", {7, shm::create_memory(1)}),
              shm::FdExchange::Answer::nobody);
    ASSERT_EQ(seteuid(0), 0);
  });
}

}  // namespace
}  // namespace colligo::test
