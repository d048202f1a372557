#include "fault/failure_detector.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>

namespace colligo::fault {
namespace {

/// Detectors whose messages arrive in a seeded order, though in order on each link.
class Job {
 public:
  Job(const std::vector<int>& hosts, unsigned seed)
      : told(hosts.size()), frozen(hosts.size()), ended_(hosts.size()), random_(seed) {
    for (int rank = 0; rank < std::ssize(hosts); ++rank) {
      detectors.emplace_back(rank, hosts).join(key, {[this, rank](const std::string& text) { told[rank] += text; }});
    }
    settle();
  }

  void end(int rank, transport::PeerState peer_state) { ended_[rank] = peer_state; }

  void settle() {
    for (bool any = true; any;) {
      any = false;
      for (int rank = 0; rank < std::ssize(detectors); ++rank) collect(rank);
      std::vector<std::pair<int, int>> busy;
      for (const auto& [link, messages] : links_) {
        if (!messages.empty() && !frozen[link.second] && alive(link.second)) busy.push_back(link);
      }
      std::ranges::shuffle(busy, random_);
      for (const auto& link : busy) {
        detectors[link.second].hear(link.first, links_[link].front());
        links_[link].pop_front();
        any = true;
      }
      for (int rank = 0; rank < std::ssize(detectors); ++rank) any = notice_ends(rank) || any;
    }
  }

  bool alive(int rank) const { return ended_[rank] == transport::PeerState::present; }

  static constexpr std::uint64_t key = 9;
  std::deque<FailureDetector> detectors;
  std::vector<std::string> told;
  std::vector<bool> frozen;

 private:
  void collect(int rank) {
    for (const auto& [to, gossip] : detectors[rank].take_outgoing()) links_[{rank, to}].push_back(gossip);
  }

  bool notice_ends(int rank) {
    for (const int other : detectors[rank].neighbours()) {
      if (!alive(rank) || alive(other) || !links_[{other, rank}].empty()) continue;
      detectors[rank].lose(other, {ended_[other], ""});
      return true;
    }
    return false;
  }

  std::vector<transport::PeerState> ended_;
  std::mt19937 random_;
  std::map<std::pair<int, int>, std::deque<GossipMessage>> links_;
};

std::vector<int> interleaved(int ranks, int hosts) {
  std::vector<int> all(ranks);
  for (int rank = 0; rank < ranks; ++rank) all[rank] = rank % hosts;
  return all;
}

TEST(FailureDetector, EachRankKeepsAtMostFourLinksInAJobOfAnySize) {
  for (const int ranks : {2, 3, 5, 17, 100, 1500}) {
    Job job(interleaved(ranks, 2), ranks);
    job.detectors[1].announce(Job::key, "x");
    job.settle();
    for (const FailureDetector& detector : job.detectors) EXPECT_LE(detector.neighbours().size(), 4);
    EXPECT_EQ(job.told, std::vector<std::string>(ranks, "x"));
  }
}

TEST(FailureDetector, SurvivorsLearnOfExactlyTheDeadAndStayInTouch) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    const int ranks = 2 + static_cast<int>(seed);
    Job job(interleaved(ranks, 3), seed);
    std::mt19937 random(seed);
    const int speaker = static_cast<int>(random() % ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      if (rank != speaker && random() % 4 != 0) job.end(rank, transport::PeerState::died);
    }
    job.settle();
    job.detectors[speaker].announce(Job::key, "x");
    job.settle();
    for (int rank = 0; rank < ranks; ++rank) {
      if (!job.alive(rank)) continue;
      EXPECT_EQ(job.told[rank], "x") << "seed " << seed;
      for (int other = 0; other < ranks; ++other)
        EXPECT_NE(job.detectors[rank].losses().contains(other), job.alive(other));
    }
  }
}

TEST(FailureDetector, AFailureIsHeardBeforeItsReportersExit) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    Job job(interleaved(30, 4), seed);
    for (int rank = 0; rank < 30; ++rank) {
      job.detectors[rank].join(Job::key, {[&job, rank](const std::string&) {
                                 job.told[rank] = std::to_string(job.detectors[rank].losses().size());
                               }});
    }
    job.detectors[seed].announce(Job::key, "x");
    job.end(static_cast<int>(seed), transport::PeerState::died);
    job.settle();
    EXPECT_EQ(job.told, std::vector<std::string>(30, "0"));
  }
}

TEST(FailureDetector, NewsGetsPastFrozenRanksThatAreBypassed) {
  Job job(interleaved(50, 5), 1);
  std::set<int> frozen;
  for (int rank = 0; rank < 50; ++rank) {
    if (rank % 25 != 0) job.frozen[*frozen.insert(rank).first] = true;
  }
  for (const int rank : {0, 25}) job.detectors[rank].bypass(frozen);
  job.detectors[0].announce(Job::key, "x");
  job.detectors[25].set_last_error("y");
  job.settle();
  EXPECT_EQ(job.told[25], "x");
  EXPECT_EQ(job.detectors[0].last_error(25), "y");
}

TEST(FailureDetector, AHostThatIsGivenUpLearnsOfItIfTheWayOpensAgain) {
  Job job({0, 0, 1, 1}, 1);
  job.detectors[0].lose(2, {transport::PeerState::cut_off, "silent"});
  job.settle();
  for (const int rank : {0, 1}) job.end(rank, transport::PeerState::died);
  job.settle();
  for (const int rank : {0, 1}) EXPECT_EQ(job.detectors[3].losses().at(rank).peer_state, transport::PeerState::cut_off);
}

TEST(FailureDetector, ALossCarriesItsErrorCodeToEveryRank) {
  Job job({0, 1, 2, 3, 4}, 1);
  job.detectors[0].lose(1, {transport::PeerState::unreachable, "", std::make_error_code(std::errc::host_unreachable)});
  job.settle();
  for (const int rank : {0, 2, 3, 4}) EXPECT_EQ(job.detectors[rank].losses().at(1).error, std::errc::host_unreachable);
}

TEST(FailureDetector, ACutOffHostTakesAllOfItsRanksAlong) {
  FailureDetector detector(0, {0, 1, 1, 2, 1});
  detector.lose(1, {transport::PeerState::cut_off, "silent"});
  EXPECT_EQ(detector.losses().size(), 3);
  EXPECT_EQ(detector.neighbours(), std::set{3});
}

}  // namespace
}  // namespace colligo::fault
