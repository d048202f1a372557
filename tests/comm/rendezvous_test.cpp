// Who may join a rendezvous, and what an earlier attempt may leave in its store.
#include "comm/rendezvous.hpp"

#include <unistd.h>

#include <atomic>
#include <thread>

#include "support/ranks.hpp"

namespace colligo::test {
namespace {

void expect_right_sum(const Group& group) {
  std::array<int, 2> values{1 << group.rank(), group.rank()};
  group.all_reduce(values);
  EXPECT_EQ(values, (std::array{(1 << group.size()) - 1, group.size() * (group.size() - 1) / 2}));
}

TEST(Rendezvous, RefusesGroupsWithDifferentNames) {
  before_init({.size = 3}, [](Options options) {
    const std::string stem(300, 'x');
    const std::array<std::pair<std::string, std::string>, 4> pairs{
        {{"loss", "grads"}, {"loss", ""}, {stem + "1", stem + "2"}, {"a\n\"b\" \\", "a\r\"b\" \\"}}};
    for (const auto& [usual, odd] : pairs) {
      options.name = options.rank == 1 ? odd : usual;
      EXPECT_TRUE(throws([&] { join(options); }, "Mismatch", {1}, "different names"));
      options.name = usual;
      expect_right_sum(join(options));
    }
  });
}

/// Keeps keys under a prefix. After `changes` calls of `set` and `add` it throws, which to the others is like a death.
class MortalStore final : public Store {
 public:
  struct Death {};

  MortalStore(std::shared_ptr<Store> inner, std::string prefix, int changes = INT_MAX)
      : inner_(std::move(inner)), prefix_(std::move(prefix)), changes_(changes) {}

  void set(const std::string& key, const std::string& value, Duration limit) override {
    if (changes_-- <= 0) throw Death();
    inner_->set(prefix_ + key, value, limit);
  }
  std::int64_t add(const std::string& key, std::int64_t amount, Duration limit) override {
    if (amount != 0 && changes_-- <= 0) throw Death();
    return inner_->add(prefix_ + key, amount, limit);
  }
  std::string get(const std::string& key, Duration limit) override { return inner_->get(prefix_ + key, limit); }
  bool wait(const std::string& key, Duration limit) override { return inner_->wait(prefix_ + key, limit); }

 private:
  std::shared_ptr<Store> inner_;
  std::string prefix_;
  std::atomic<int> changes_;
};

constexpr int changes_to_enter = 3;
constexpr int changes_to_give_up = 7;

/// Leaves under `prefix` what `rank` of `size` would, if it were killed after `changes` changes of the store.
void die_in_rendezvous(const Options& options, const std::string& prefix, int rank, int size, int changes) {
  MortalStore store(options.store, prefix, changes);
  comm::PeerRecord record = comm::PeerRecord::of_this_process(rank, size, "dead");
  record.group = "world";
  EXPECT_THROW(comm::rendezvous(store, record, {.timeout = 1ms}), MortalStore::Death);
}

TEST(Rendezvous, StartsCleanlyWhereverAnEarlierAttemptWasKilled) {
  before_init({.size = 3}, [](const Options& given) {
    int attempt = 0;
    const auto restart_after = [&](const std::vector<int>& dead, int size, int last_changes) {
      const std::string prefix = std::to_string(attempt++) + "/";
      SCOPED_TRACE(testing::PrintToString(std::tuple(dead, size, last_changes)));
      for (const int rank : given.rank == 0 ? dead : std::vector<int>()) {
        die_in_rendezvous(given, prefix, rank, size, rank == dead.back() ? last_changes : changes_to_enter);
      }
      line_up();
      // The dead ranks' successors come last, so that the records seem complete before they do.
      if (std::ranges::count(dead, given.rank) > 0) std::this_thread::sleep_for(50ms);
      Options options = given;
      options.store = std::make_shared<MortalStore>(given.store, prefix);
      expect_right_sum(join(options));
    };
    for (int changes = 1; changes < changes_to_give_up; ++changes) restart_after({2, 0}, 3, changes);
    for (const int size : {2, 3, 4}) restart_after({1}, size, changes_to_enter);
    restart_after({0, 1, 2}, 3, changes_to_enter);
    restart_after({7, 6, 5, 4, 3}, 8, changes_to_enter);
  });
}

TEST(Rendezvous, AStaleRecordDoesNotHideThatItsRankIsMissing) {
  before_init({.size = 2, .timeout = 7s}, [](Options options) {
    options.size = 3;
    if (options.rank == 0) die_in_rendezvous(options, "", 2, 3, changes_to_enter);
    line_up();
    EXPECT_TRUE(throws([&] { join(options); }, "Timeout", {2}, "rank 2 of 3 did not arrive"));
  });
}

TEST(Rendezvous, ARankThatDiedWhileOthersWaitedCanBeStartedAgain) {
  before_init({.size = 3}, [](const Options& options) {
    const auto await_records = [&](std::size_t count) {
      while (comm::waiting(*options.store).size() < count) std::this_thread::sleep_for(1ms);
    };
    if (options.rank == 1) {
      await_records(1);
      die_in_rendezvous(options, "", 1, 3, changes_to_enter);
    } else if (options.rank == 2) {
      options.store->get("colligo/0/ready", 60s);  // Comes only after the round has been closed.
      options.store->get("colligo/0/cards", 60s);
    }
    expect_right_sum(join(options));
  });
}

/// The relay of a process that dies between reading the list and passing it on.
class MortalRelay final : public comm::ListRelay {
 public:
  void send(const std::vector<comm::PeerRecord>&, std::int64_t, const std::string&) override {
    throw MortalStore::Death();
  }
  std::optional<std::string> receive(std::int64_t) override { return std::nullopt; }
};

TEST(Rendezvous, AHostDoesWithoutItsReader) {
  before_init({.size = 4}, [](const Options& options) {
    const auto mine = comm::PeerRecord::of_this_process(*options.rank, 4, "unused");
    MortalRelay relay;
    try {
      const auto records = comm::rendezvous(*options.store, mine, {.timeout = 60s, .relay = &relay});
      for (int rank = 0; rank < 4; ++rank) EXPECT_EQ(records.at(rank).peer_info.pid, pid_of(rank));
    } catch (const MortalStore::Death&) {
      options.store->add("deaths", 1, 60s);
    }
    line_up();
    EXPECT_EQ(options.store->add("deaths", 0, 60s), 1);
  });
}

TEST(Rendezvous, RanksOfTwoUsersOnOneHostUseTheNetwork) {
  if (geteuid() != 0) GTEST_SKIP() << "changing user needs root";
  before_init({.size = 3}, [](const Options& options) {
    ASSERT_EQ(seteuid(options.rank == 1 ? 65534 : 0), 0);
    const Group world = init(options);
    expect_right_sum(world);
    EXPECT_FALSE(world.on_one_host());
    if (world.rank() != 1) {
      EXPECT_TRUE(world.subgroup({0, 2}).on_one_host());
    }
    world.barrier();
    ASSERT_EQ(seteuid(0), 0);
  });
}

TEST(Rendezvous, ControlCharactersInNamesAndReasonsStayOutOfErrors) {
  before_init({.size = 2}, [](Options options) {
    options.name = "a\x1b[2J\nb\xc2\x9b\x9b é€";
    const Group world = join(options);
    line_up();
    if (world.rank() == 1) world.abort("\x1b]0;title\a\r\x7f\nsecond line");
    const std::string text = caught([&] { world.barrier(); }).text;
    EXPECT_NE(text.find("group \"a?[2J?b?? é€\""), std::string::npos) << text;
    EXPECT_NE(text.find("aborted: ?]0;title???\nsecond line"), std::string::npos) << text;
    EXPECT_EQ(world.name(), options.name);
  });
}

}  // namespace
}  // namespace colligo::test
