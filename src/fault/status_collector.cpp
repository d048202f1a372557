#include "fault/status_collector.hpp"

#include "fault/rpc_request.hpp"
#include "util/serialize.hpp"

namespace colligo::fault {
namespace {

using namespace std::chrono_literals;
using transport::PeerState;
using State = RankStatus::State;

constexpr Duration time_for_each_rank = 1s;

State state_after(PeerState peer_state) {
  return peer_state == PeerState::left ? State::left : peer_state == PeerState::cut_off ? State::cut_off : State::died;
}

}  // namespace

StatusCollector::StatusCollector(std::shared_ptr<const PeerTable> job)
    : job_(std::move(job)), fanout_(*job_, pack(RpcRequest{RpcRequest::Topic::snapshot})) {
  for (int rank = 0; rank < job_->size(); ++rank) {
    ranks_.push_back({job_->peer_infos[rank].host, job_->peer_infos[rank].pid, job_->ids[rank]});
    fanout_.ask(rank);
  }
}

std::optional<JobStatus> StatusCollector::advance() {
  expiry_ = Deadline(2 * time_for_each_rank);
  for (const auto& [rank, bytes] : fanout_.advance({})) {
    ranks_[rank].state = State::running;
    ranks_[rank].snapshot = unpack<RankSnapshot>(bytes).value_or(RankSnapshot());
  }
  for (const auto& [rank, silence] : fanout_.silences()) {
    const PeerState peer_state = silence > Duration::zero() ? job_->loss(rank).peer_state : PeerState::present;
    if (peer_state != PeerState::present) ranks_[rank].state = state_after(peer_state);
    if (peer_state != PeerState::present || silence >= time_for_each_rank) fanout_.forget(rank);
  }
  if (!fanout_.silences().empty()) return std::nullopt;
  return std::move(ranks_);
}

}  // namespace colligo::fault
