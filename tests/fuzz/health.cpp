// Notices, questions and their answers, each with the state machine that takes it in.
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
  for (record::Reader reader{input}; !reader.rest.empty();) {
    const auto value = reader.next<Value>();
    const std::string packed = pack(value);
    const auto again = unpack<Value>(packed);
    require(again && pack(*again) == packed, "what was packed unpacks");
    take(value);
  }
}

void hear_notices(std::string_view input) {
  health::Monitor monitor(1, {0, 0, 2, 2, 4});
  monitor.join(0, {[](const std::string&) {}});
  for_each<health::Notice>(input, [&](const health::Notice& notice) {
    monitor.hear(2 + static_cast<int>(notice.serial % 3), notice);
    for (const auto& letter : monitor.take_letters()) {
      require(letter.to >= 0 && letter.to < size && letter.to != 1, "letters go to other ranks of the job");
    }
    require(!monitor.losses().contains(1), "a rank never takes itself for lost");
  });
}

void answer_questions(std::string_view input) {
  health::Voter voter;
  for_each<health::Question>(input, [&](const health::Question& question) {
    const health::Voter before = voter;
    voter.hear(question.motion);
    require(!before.decided || voter.answer_to({}).verdict == before.verdict, "a verdict that is decided stays");
  });
}

void count_votes(std::string_view input) {
  health::Proposer proposer(1, size, health::no_ballot);
  int rank = 0;
  for_each<health::Voter>(input, [&](const health::Voter& answer) {
    proposer.hear(rank, answer);
    if (++rank < 3) return;
    rank = 0;
    proposer.close({});
  });
}

void weigh_sightings(std::string_view input) {
  health::Survey survey;
  for_each<health::Sighting>(input, [&](const health::Sighting& sighting) {
    survey.seen.emplace(survey.seen.size(), sighting);
    require(!diagnose(0, {.missing = {1}}, {0, 1, 2}, survey).causes.empty(), "a wait has a cause");
  });
}

}  // namespace

void check(std::string_view input) {
  constexpr std::array readers{hear_notices, answer_questions, count_votes, weigh_sightings};
  const unsigned choice = take_byte(input);
  readers[choice % readers.size()](input);
}

}  // namespace colligo::fuzz
