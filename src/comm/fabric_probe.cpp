#include "comm/fabric_probe.hpp"

#include <algorithm>
#include <thread>

#include "util/stopwatch.hpp"

namespace colligo::comm {

FabricProbe::FabricProbe(std::unique_ptr<transport::Transport> transport, const coll::Topology& topology)
    : transport_(std::move(transport)) {
  const std::vector<int>& next = topology.ranks_on[(topology.host + 1) % topology.count()];
  const std::vector<int>& previous = topology.ranks_on[(topology.host + topology.count() - 1) % topology.count()];
  // Hosts may have different numbers of ranks, so local ranks wrap round on the receiving host.
  for (std::size_t sender = topology.local_rank; sender < previous.size(); sender += topology.locals().size()) {
    Transfer& in = transfers_.emplace_back();
    transport_->recv(previous[sender], {&in.payload, 1}, in.request);
  }
  Transfer& out = transfers_.emplace_back();
  transport_->send(next[topology.local_rank % next.size()], {&out.payload, 1}, out.request);
}

bool FabricProbe::run(Duration limit, const std::function<bool()>& give_up) {
  using State = transport::Request::State;
  const auto count = [this](State state) {
    return std::ranges::count_if(transfers_, [state](const Transfer& one) { return one.request.state == state; });
  };
  for (Stopwatch stopwatch; count(State::done) < std::ssize(transfers_);) {
    if (count(State::broken) > 0 || stopwatch.read() >= limit || give_up()) return false;
    if (!transport_->progress()) std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return true;
}

}  // namespace colligo::comm
