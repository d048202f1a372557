#include "fault/heartbeat.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "util/serialize.hpp"

namespace colligo::fault {
namespace {

using transport::PeerState;

constexpr std::size_t max_gossip = 512 << 10;  // Fits a Paxos decision for the largest job.

}  // namespace

Heartbeat::Heartbeat(const std::shared_ptr<control::ConnectionManager>& connections, int rank,
                     const std::vector<int>& hosts)
    : detector_(rank, hosts),
      eager_buffers_(std::make_unique<transport::TcpTransport>(connections, control::heartbeat_key, rank,
                                                               transport::TcpTransport::Mode::heartbeats),
                     max_gossip),
      event_(strand_, [this] { serve(); }) {
  std::vector<int> everyone(hosts.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  transport().connect(std::move(everyone));
  const std::lock_guard lock(strand_);
  event_.watch(transport().arm(), POLLIN);
  event_.notify();
}

Heartbeat::~Heartbeat() {
  strand_.stop();
  with([](FailureDetector& detector) { detector.leave(); });
}

void Heartbeat::await_links(Duration limit) {
  const auto is_settled = [this](int rank) {
    return eager_buffers_.dispatched(rank) > 0 || !eager_buffers_.send_error(rank).empty();
  };
  const std::lock_guard lock(strand_);
  strand_.wait(Deadline(limit), [&] { return std::ranges::all_of(detector_.neighbours(), is_settled); });
}

void Heartbeat::post(int to, const GossipMessage& gossip) {
  const std::string bytes = pack(gossip);
  eager_buffers_.watch(to);
  eager_buffers_.post(to, bytes.size(), [&](std::byte* room) { std::memcpy(room, bytes.data(), bytes.size()); });
}

void Heartbeat::flush() noexcept {
  for (const auto& [to, gossip] : detector_.take_outgoing()) post(to, gossip);
}

/// Declares cut off every neighbour whose connection has timed out or is about to, and queues a message that tells it
/// so. Runs before any `cut_off` loss is forwarded. If the partition heals, each host on the other side must first
/// learn that this side has dropped it. Otherwise it would believe this side's reports that the other hosts there are
/// cut off.
void Heartbeat::cut_off_silent_neighbours() {
  flush();
  std::set<int> silent = detector_.neighbours();
  std::erase_if(silent, [this](int rank) {
    return transport().peer_state(rank) != PeerState::cut_off && !transport().is_ending(rank);
  });
  for (const int rank : silent)
    post(rank, {.type = GossipMessage::Type::loss, .rank = rank, .number = static_cast<int>(PeerState::cut_off)});
  for (const int rank : silent) {
    const std::string& reason = eager_buffers_.recv_error(rank);
    detector_.lose(rank, {PeerState::cut_off, reason.empty() ? "is cut off: it has stopped answering" : reason});
  }
}

void Heartbeat::receive() {
  // Messages are handled only after `progress` returns, because handling one may post others.
  std::vector<std::pair<int, GossipMessage>> received;
  const auto keep = [&](int peer, std::span<const std::byte> bytes) {
    const auto gossip = unpack<GossipMessage>({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
    if (gossip) received.emplace_back(peer, *gossip);
  };
  for (bool progressed = true; progressed;) {
    flush();
    progressed = eager_buffers_.progress(keep);
    for (const auto& entry : std::exchange(received, {})) {
      const GossipMessage& gossip = entry.second;
      if (gossip.type == GossipMessage::Type::loss && gossip.number == static_cast<int>(PeerState::cut_off))
        cut_off_silent_neighbours();
      const auto loss = detector_.losses().find(entry.first);
      if (loss == detector_.losses().end() || loss->second.peer_state != PeerState::cut_off)
        detector_.hear(entry.first, gossip);
    }
    for (const int neighbour : std::set(detector_.neighbours())) {
      const std::string& reason = eager_buffers_.recv_error(neighbour);
      if (reason.empty()) continue;
      if (transport().peer_state(neighbour) == PeerState::cut_off) cut_off_silent_neighbours();
      detector_.lose(neighbour, {transport().peer_state(neighbour), reason, transport().dial_error(neighbour)});
    }
  }
}

void Heartbeat::serve() try {
  receive();
  flush();
} catch (const std::exception&) {
  event_.schedule(tick);  // Out of memory or descriptors. Retry soon; calls still have their timeouts.
}

}  // namespace colligo::fault
