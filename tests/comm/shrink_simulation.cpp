#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "comm/control_simulation.hpp"
#include "fault/failure_detector.hpp"
#include "fault/rpc_request.hpp"
#include "util/serialize.hpp"

namespace colligo::test {
namespace {

constexpr std::uint64_t failure_key = 0x1234'5678'9abc'def0;
constexpr std::uint64_t decision_key = failure_key + 1;

class Shrink {
 public:
  Shrink(const std::vector<int>& hosts, int victim, const std::vector<std::int64_t>& notes) : victim_(victim) {
    for (int rank = 0; rank < std::ssize(hosts); ++rank) members_.push_back({{rank, hosts}, {notes[rank]}});
    for (int rank = 0; rank < size(); ++rank) post(rank);
    spread();
    for (Member& member : members_) member.messages = member.bytes = 0;  // Those made the links, during start-up.
  }

  ShrinkCost run() {
    const double start = now_;
    for (const int rank : members_[victim_].detector.neighbours()) {
      members_[rank].detector.lose(victim_, {transport::PeerState::died, "its connection closed"});
      members_[rank].detector.announce(failure_key, std::string(150, 'x'));  // The length of an error's text.
      post(rank);
    }
    dead_ = {victim_};
    spread();
    cost_.seconds_to_notice = now_ - start;

    fault::Proposer proposer(0, size(), fault::no_ballot);
    while (proposer.paxos_message().type != fault::PaxosMessage::Type::decide && !testing::Test::HasFailure()) {
      poll(proposer);
      EXPECT_EQ(proposer.close(dead_), fault::Proposer::Outcome::carried);
    }
    cost_.decision = proposer.paxos_message().decision;
    const std::string decision = pack(cost_.decision);
    members_[0].detector.announce(decision_key, decision);
    post(0);
    spread();
    cost_.seconds = now_ - start;

    for (int rank = 0; rank < size(); ++rank) {
      if (rank == victim_) continue;
      const Member& member = members_[rank];
      EXPECT_TRUE(member.detector.losses().contains(victim_) && member.detector.bulletin(decision_key) == decision);
      cost_.most_messages = std::max(cost_.most_messages, member.messages);
      cost_.most_bytes = std::max(cost_.most_bytes, member.bytes);
    }
    return cost_;
  }

 private:
  struct Member {
    fault::FailureDetector detector;
    fault::Acceptor acceptor;
    std::size_t messages = 0;
    std::size_t bytes = 0;
  };

  int size() const { return static_cast<int>(members_.size()); }
  static double transfer(std::size_t bytes) {
    return model::per_message + model::per_byte * static_cast<double>(bytes);
  }

  /// Sends the gossip that `rank` has queued. Each link keeps its order, as a rank sends one message after another.
  void post(int rank) {
    Member& member = members_[rank];
    double& sent = sent_until_[rank];
    sent = std::max(sent, now_);
    for (auto& outgoing : member.detector.take_outgoing()) {
      const std::size_t bytes = pack(outgoing.gossip).size();
      ++member.messages;
      member.bytes += bytes;
      sent += transfer(bytes);
      in_flight_.emplace(sent + model::latency + model::per_message, std::pair(rank, std::move(outgoing)));
    }
  }

  void spread() {
    while (!in_flight_.empty()) {
      const auto arrival = in_flight_.extract(in_flight_.begin());
      const auto& [from, outgoing] = arrival.mapped();
      now_ = arrival.key();
      if (dead_.contains(outgoing.to)) continue;
      members_[outgoing.to].detector.hear(from, outgoing.gossip);
      post(outgoing.to);
    }
  }

  /// One phase. Each request is charged a handshake, as in a job too large for the pool of connections. 32 are under
  /// way at once, which hides the latency. So the proposer's own work sets the time, of which the others' pings, one a
  /// millisecond, take a share.
  void poll(fault::Proposer& proposer) {
    constexpr double per_request = model::per_handshake + 2 * model::per_message;
    constexpr double pings_share = per_request / 1e-3;
    const fault::PaxosMessage message = proposer.paxos_message();
    const std::size_t bytes =
        pack(fault::RpcRequest{fault::RpcRequest::Topic::paxos_message, failure_key, 0, 0, message}).size();
    for (int rank = 0; rank < size(); ++rank) {
      if (rank == victim_) continue;
      Member& member = members_[rank];
      member.acceptor.hear(message);
      const fault::Acceptor answer = member.acceptor.answer_to(message);
      proposer.hear(rank, answer);
      ++member.messages;
      member.bytes += pack(answer).size();
      ++cost_.proposer_requests;
      cost_.proposer_bytes += bytes;
      now_ += (per_request + model::per_byte * static_cast<double>(bytes)) / (1 - pings_share);
    }
    now_ += 8 * model::latency;
  }

  int victim_;
  std::vector<Member> members_;
  std::set<int> dead_;
  std::map<int, double> sent_until_;
  std::multimap<double, std::pair<int, fault::FailureDetector::Outgoing>> in_flight_;
  double now_ = 0;
  ShrinkCost cost_;
};

}  // namespace

ShrinkCost simulate_shrink(const std::vector<int>& hosts, int victim, const std::vector<std::int64_t>& notes) {
  return Shrink(hosts, victim, notes).run();
}

}  // namespace colligo::test
