#include "coll/net/alltoall.hpp"

namespace colligo::coll {
namespace {

constexpr std::size_t batch_requests = 64;

/// The header of each block in `exchange_in_hops`.
struct Label {
  std::uint32_t from;
  std::uint32_t to;
  std::uint32_t length;
};

}  // namespace

// For each piece and distance d there are two rounds: every rank sends d ahead and receives from d behind, and then the
// reverse. So each link has one sender at a time, and a block that is exchanged in place need only be saved for these
// two rounds. This cannot deadlock, wherever each rank ends its batches: all ranks take the pieces and rounds in the
// same order, so the earliest unfinished transfer has been posted at both its ends.
void exchange_directly(NetPrimitives& net, const AlltoallBlocks& exchange, std::size_t piece, std::size_t batch_bytes,
                       Scratch& scratch) {
  struct Peer {
    int rank;
    ConstBytes sent{};
    Bytes received{};

    std::size_t length() const { return std::max(sent.size(), received.size()); }
  };
  const auto peer_at = [&](int distance) {
    const int rank = (exchange.rank + distance) % exchange.ranks;
    return Peer{rank, exchange.sent(rank), exchange.received(rank)};
  };
  std::vector<std::pair<Peer, Peer>> pairs;
  for (int distance = 1; 2 * distance <= exchange.ranks; ++distance)
    pairs.emplace_back(peer_at(distance), peer_at(exchange.ranks - distance));

  std::size_t current = 0;  // Which of two batches is being filled.
  std::size_t batched = 0;
  const auto take_piece = [&](const Peer& peer, std::size_t at) {
    Peer cut{peer.rank, window(peer.sent, at, piece), window(peer.received, at, piece)};
    if (!cut.received.empty() && cut.sent.data() == cut.received.data()) {
      const std::size_t room = batch_bytes + (2 * piece);
      const Bytes copy = scratch.take(2 * room).subspan((current * room) + batched, cut.sent.size());
      put(copy.data(), cut.sent);
      cut.sent = copy;
    }
    batched += cut.length();
    return cut;
  };
  const auto post_round = [&](const Peer& from, const Peer& to) {
    net.start_round();
    net.recv(net.batch(current), from.rank, from.received);
    net.send(net.batch(current), to.rank, to.sent);
  };

  for (std::size_t at = 0; !pairs.empty(); at += piece) {
    for (const auto& pair : pairs) {
      const bool same = pair.first.rank == pair.second.rank;  // Half way round.
      const Peer ahead = take_piece(pair.first, at);
      const Peer behind = same ? ahead : take_piece(pair.second, at);
      post_round(behind, ahead);
      if (!same) post_round(ahead, behind);
      if (batched < batch_bytes && net.batch(current).size() < batch_requests) continue;
      current = 1 - current;
      net.wait(net.batch(current));
      batched = 0;
    }
    std::erase_if(pairs,
                  [&](const auto& pair) { return std::max(pair.first.length(), pair.second.length()) <= at + piece; });
  }
  net.wait(net.batch(1 - current));
  net.wait(net.batch(current));
}

void exchange_in_hops(NetPrimitives& net, const AlltoallBlocks& exchange, std::size_t longest, Scratch& scratch) {
  const auto rank = static_cast<std::uint32_t>(exchange.rank);
  const auto ranks = static_cast<std::uint32_t>(exchange.ranks);
  // A rank never holds more than one block for each distance, or, in a gather or scatter, for each rank.
  const std::size_t capacity = ranks * (sizeof(Label) + longest);
  const Bytes both = scratch.take(2 * capacity);
  const Bytes held = both.first(capacity);
  const Bytes leaving = both.last(capacity);

  std::size_t holding = 0;
  for (std::uint32_t peer = 0; peer < ranks; ++peer) {
    const ConstBytes block = exchange.sent(static_cast<int>(peer));
    if (peer == rank || block.empty()) continue;
    const Label label{rank, peer, static_cast<std::uint32_t>(block.size())};
    std::memcpy(&held[holding], &label, sizeof label);
    put(&held[holding + sizeof label], block);
    holding += sizeof label + block.size();
  }
  const auto for_each_held = [&](auto visit) {
    for (std::size_t at = 0; at < holding;) {
      Label label{};
      get(std::as_writable_bytes(std::span(&label, 1)).first(std::min(sizeof label, holding - at)), &held[at]);
      const std::size_t length = sizeof label + label.length;
      check_wire(length <= holding - at && label.from < ranks && label.to < ranks);
      visit(label, held.subspan(at, length));
      at += length;
    }
  };

  for (std::uint32_t hop = 1; hop < ranks; hop *= 2) {
    std::size_t kept = 0;
    std::size_t gone = 0;
    for_each_held([&](const Label& label, ConstBytes record) {
      const bool hops = ((label.to + ranks - rank) % ranks & hop) != 0;
      std::memmove(hops ? leaving.data() + gone : held.data() + kept, record.data(), record.size());
      (hops ? gone : kept) += record.size();
    });
    net.recv_any(net.batch(), static_cast<int>((rank + ranks - hop) % ranks), held.subspan(kept));
    net.send_any(net.batch(), static_cast<int>((rank + hop) % ranks), leaving.first(gone));
    holding = kept + net.wait(net.batch());
  }

  // Exactly the expected blocks must have arrived. `leaving` is free now, so it marks their senders.
  const Bytes arrived = leaving.first(ranks);
  std::ranges::fill(arrived, std::byte{0});
  for_each_held([&](const Label& label, ConstBytes record) {
    const Bytes block = exchange.received(static_cast<int>(label.from));
    check_wire(label.to == rank && label.from != rank && label.length == block.size());
    get(block, record.data() + sizeof label);
    arrived[label.from] = std::byte{1};
  });
  for (std::uint32_t peer = 0; peer < ranks; ++peer)
    check_wire(peer == rank || arrived[peer] != std::byte{0} || exchange.received(static_cast<int>(peer)).empty());
}

}  // namespace colligo::coll
