#include "fault/heartbeat.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "transport/sleeper.hpp"
#include "util/process.hpp"
#include "util/serialize.hpp"

namespace colligo::fault {
namespace {

using transport::PeerState;

constexpr std::uint64_t transport_key = 0;
constexpr std::size_t max_gossip = 512 << 10;  // Fits a Paxos decision for the largest job.

}  // namespace

Heartbeat::Heartbeat(const std::shared_ptr<control::ConnectionManager>& connections, int rank,
                     const std::vector<int>& hosts)
    : detector_(rank, hosts),
      eager_buffers_(std::make_unique<transport::TcpTransport>(connections, transport_key, rank,
                                                               transport::TcpTransport::Mode::heartbeats),
                     max_gossip) {
  std::vector<int> everyone(hosts.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  transport().connect(std::move(everyone));
  thread_ = start_thread("colligo-health", [this] { serve(); });
}

Heartbeat::~Heartbeat() {
  with([this](FailureDetector& detector) {
    detector.leave();
    stopping_ = true;
  });
  stop_.notify();
  thread_.join();
}

void Heartbeat::await_links(Duration limit) {
  const auto greeted = [this](int rank) {
    return eager_buffers_.dispatched(rank) > 0 || !eager_buffers_.send_error(rank).empty();
  };
  const auto linked = [&](const FailureDetector& detector) {
    return std::ranges::all_of(detector.neighbours(), greeted);
  };
  const Deadline deadline(limit);
  wait_until(
      served_, {}, [&] { return with(linked); }, [&] { return deadline.left(); });
}

void Heartbeat::post(int to, const GossipMessage& gossip) {
  const std::string bytes = pack(gossip);
  eager_buffers_.watch(to);
  eager_buffers_.post(to, bytes.size(), [&](std::byte* room) { std::memcpy(room, bytes.data(), bytes.size()); });
}

void Heartbeat::flush() noexcept {
  for (const auto& message_buffer : detector_.take_outgoing()) post(message_buffer.to, message_buffer.gossip);
}

/// Declares cut off every neighbour whose connection has timed out or is about to, and queues a message that tells it
/// so. Runs before any `cut_off` loss is forwarded. If the partition heals, each host on the other side must first
/// learn that this side has dropped it. Otherwise it would believe this side's reports that the other hosts there are
/// cut off.
void Heartbeat::give_up_fading_links() {
  flush();
  std::set<int> fading = detector_.neighbours();
  std::erase_if(fading, [this](int rank) {
    return transport().peer_state(rank) != PeerState::cut_off && !transport().is_ending(rank);
  });
  for (const int rank : fading)
    post(rank, {.type = GossipMessage::Type::loss, .rank = rank, .number = static_cast<int>(PeerState::cut_off)});
  for (const int rank : fading) {
    const std::string& trouble = eager_buffers_.recv_error(rank);
    detector_.lose(rank, {PeerState::cut_off, trouble.empty() ? "is cut off: it has stopped answering" : trouble});
  }
}

void Heartbeat::listen() {
  // Messages are handled only after `progress` returns, because handling one may post others.
  std::vector<std::pair<int, GossipMessage>> heard;
  const auto keep = [&](int peer, std::span<const std::byte> message_buffer) {
    const auto gossip =
        unpack<GossipMessage>({reinterpret_cast<const char*>(message_buffer.data()), message_buffer.size()});
    if (gossip) heard.emplace_back(peer, *gossip);
  };
  for (bool news = true; news;) {
    flush();
    news = eager_buffers_.progress(keep);
    for (const auto& entry : std::exchange(heard, {})) {
      const GossipMessage& gossip = entry.second;
      if (gossip.type == GossipMessage::Type::loss && gossip.number == static_cast<int>(PeerState::cut_off))
        give_up_fading_links();
      const auto loss = detector_.losses().find(entry.first);
      if (loss == detector_.losses().end() || loss->second.peer_state != PeerState::cut_off)
        detector_.hear(entry.first, gossip);
    }
    for (const int neighbour : std::set(detector_.neighbours())) {
      const std::string& trouble = eager_buffers_.recv_error(neighbour);
      if (trouble.empty()) continue;
      if (transport().peer_state(neighbour) == PeerState::cut_off) give_up_fading_links();
      detector_.lose(neighbour, {transport().peer_state(neighbour), trouble});
    }
  }
}

void Heartbeat::serve() {
  for (transport::Sleeper sleeper;;) {
    Duration limit = std::chrono::hours(1);
    {
      const Access access(*this);
      if (stopping_) return;
      try {
        listen();
      } catch (const std::exception&) {
        limit = tick;  // Out of memory or descriptors. Retry soon; calls still have their timeouts.
      }
    }
    served_.notify();
    sleeper.sleep(transport().arm(), limit, stop_.get());
  }
}

}  // namespace colligo::fault
