// Notices, questions and their answers, each with the state machine that takes it in.
#include "fault/deadlock.hpp"
#include "fault/diagnosis.hpp"
#include "fault/failure_detector.hpp"
#include "fault/rpc_request.hpp"
#include "fuzz.hpp"
#include "util/serialize.hpp"

namespace colligo::fuzz {
namespace {

constexpr int size = 5;

/// Calls `take` with one value after another, until the input makes none.
template <class Value, class Take>
void for_each(std::string_view input, Take take) {
  for (serialize::Reader reader{input}; !reader.rest.empty();) {
    const auto value = reader.next<Value>();
    const std::string packed = pack(value);
    const auto again = unpack<Value>(packed);
    require(again && pack(*again) == packed, "what was packed unpacks");
    take(value);
  }
}

void hear_notices(std::string_view input) {
  fault::FailureDetector detector(1, {0, 0, 2, 2, 4});
  detector.join(0, {[](const std::string&) {}});
  for_each<fault::GossipMessage>(input, [&](const fault::GossipMessage& gossip) {
    detector.hear(2 + static_cast<int>(gossip.serial % 3), gossip);
    for (const auto& letter : detector.take_outgoing()) {
      require(letter.to >= 0 && letter.to < size && letter.to != 1, "letters go to other ranks of the job");
    }
    require(!detector.losses().contains(1), "a rank never takes itself for lost");
  });
}

void answer_questions(std::string_view input) {
  fault::Acceptor acceptor;
  for_each<fault::RpcRequest>(input, [&](const fault::RpcRequest& question) {
    const fault::Acceptor before = acceptor;
    acceptor.hear(question.paxos_message);
    require(!before.decided || acceptor.answer_to({}).decision == before.decision, "a verdict that is decided stays");
  });
}

void count_votes(std::string_view input) {
  fault::Proposer proposer(1, size, fault::no_ballot);
  int rank = 0;
  for_each<fault::Acceptor>(input, [&](const fault::Acceptor& answer) {
    proposer.hear(rank, answer);
    if (++rank < 3) return;
    rank = 0;
    proposer.close({});
  });
}

void weigh_sightings(std::string_view input) {
  fault::Survey survey;
  for_each<fault::RankSnapshot>(input, [&](const fault::RankSnapshot& snapshot) {
    survey.seen.emplace(survey.seen.size(), snapshot);
    require(!diagnose(0, {.missing = {1}}, {0, 1, 2}, survey).causes.empty(), "a wait has a cause");
  });
}

void look_for_deadlocks(std::string_view input) {
  std::map<fault::Id, fault::Activity> seen;
  for_each<fault::Activity>(input, [&](const fault::Activity& activity) {
    seen.emplace(seen.size(), activity);
    for (const std::int64_t call : {fault::Wait::callback, fault::Wait::message, std::int64_t{1}}) {
      const auto found = find_deadlock({0, 0, call, {1, 2}}, seen, activity.state).deadlock;
      require(!found || !found->cycle.empty(), "a deadlock has a cycle");
    }
  });
}

}  // namespace

void check(std::string_view input) {
  constexpr std::array readers{hear_notices, answer_questions, count_votes, weigh_sightings, look_for_deadlocks};
  const unsigned choice = take_byte(input);
  readers[choice % readers.size()](input);
}

}  // namespace colligo::fuzz
