#include "fault/status_collector.hpp"

#include "fault/rpc_request.hpp"
#include "util/serialize.hpp"

namespace colligo::context {
namespace {

using namespace std::chrono_literals;
using health::Fate;
using State = RankStatus::State;

constexpr Duration time_to_answer = 1s;

State state_after(Fate fate) {
  return fate == Fate::left ? State::left : fate == Fate::cut_off ? State::cut_off : State::died;
}

}  // namespace

Census::Census(std::shared_ptr<const host::Job> job)
    : job_(std::move(job)), canvass_(job_->canvass(pack(health::Question{health::Question::Topic::sighting}))) {
  for (int rank = 0; rank < job_->size(); ++rank) {
    ranks_.push_back({job_->identities[rank].host, job_->identities[rank].pid, job_->ids[rank]});
    canvass_.ask(rank);
  }
}

std::optional<JobStatus> Census::advance() {
  patience_ = Deadline(2 * time_to_answer);
  for (const auto& [rank, bytes] : canvass_.advance({})) {
    ranks_[rank].state = State::running;
    ranks_[rank].sighting = unpack<health::Sighting>(bytes).value_or(health::Sighting());
  }
  for (const auto& [rank, silence] : canvass_.silences()) {
    const Fate fate = silence > Duration::zero() ? job_->loss(rank).fate : Fate::present;
    if (fate != Fate::present) ranks_[rank].state = state_after(fate);
    if (fate != Fate::present || silence >= time_to_answer) canvass_.forget(rank);
  }
  if (!canvass_.silences().empty()) return std::nullopt;
  return std::move(ranks_);
}

}  // namespace colligo::context
