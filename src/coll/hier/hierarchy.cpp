// The collectives that only move data. Reductions are in hierarchy_reduce.cpp.
#include "coll/hier/hierarchy.hpp"

#include "coll/net/alltoall.hpp"
#include "util/shape.hpp"

namespace colligo::coll {

Hierarchy::Hierarchy(Topology topology, NetPrimitives& net, Collectives* local, const shm::Tuning& tuning)
    : topology_(std::move(topology)),
      net_(net),
      local_(local),
      tuning_(tuning),
      signature_exchange_(topology_, net, local != nullptr ? &local->primitives() : nullptr) {}

/// The bytes that one rail carries in each chunk. A chunk is split among the hosts, so it grows with their number to
/// keep the messages from becoming too short. On a slow link it shrinks, to keep them from becoming too long.
std::size_t Hierarchy::rail_chunk() const {
  return std::min(tuning_.rail_chunk * std::clamp(topology_.count() / 32, 1, 8), longest_message_ * topology_.count());
}

/// Whether a ring or a chain is worth its hops and its shorter messages: a rail's bytes for each host must hide the
/// latency of a hop, and the whole must be several chunks. With two hosts there is only one flow anyway.
bool Hierarchy::prefers_ring(std::size_t bytes_per_host) const {
  return topology_.count() > 2 && bytes_per_host >= tuning_.rail_chunk / 2 &&
         bytes_per_host * topology_.count() >= 4 * tuning_.rail_chunk;
}

/// Compares the call, and concatenates the ranks' payloads, which have `total` bytes.
SignatureExchange::Outcome Hierarchy::open(const Call& call, ConstBytes payload, std::size_t total,
                                           std::uint8_t flags) {
  put(signature_exchange_.payload(payload.size()), payload);
  return signature_exchange_.exchange(sign(call, topology_.rank, topology_.size),
                                      {longest_block(call, topology_.rank, topology_.size), flags}, nullptr, total);
}

/// Compares the call, and agrees on `longest_message_`.
CallSummary Hierarchy::open_without_payload(const Call& call) {
  const std::uint8_t vote = topology_.on_rail() ? net_.pacer().vote() : 0;  // The others never measure a rate.
  const CallSummary summary = open(call, {}, 0, vote).summary;
  longest_message_ = Pacer::longest_message(summary.flags);
  return summary;
}

CallSummary Hierarchy::agree(const Call& call, std::uint8_t flags) { return open(call, {}, 0, flags).summary; }

void Hierarchy::refuse() {
  signature_exchange_.payload(0);
  signature_exchange_.exchange(refused, {}, nullptr, 0);
}

void Hierarchy::run(const Call& call) {
  try {
    if (is_reduction(call.kind)) return reduce(call);
    if (call.kind == Kind::broadcast) return broadcast(call);
    if (call.kind == Kind::all_gather) return all_gather(call);
    if (call.kind != Kind::barrier) return exchange(call);
    open(call);
  } catch (const Disagreement&) {
    throw;  // A mismatch leaves no transfer in flight.
  } catch (...) {
    net_.close();  // Cancel transfers before unwinding frees their buffers.
    throw;
  }
}

/// Unless the data is long enough for a chain, the root's host scatters each chunk among the other hosts, which then
/// all-gather it. Either way no host sends more than about one copy of the data.
void Hierarchy::broadcast(const Call& call) {
  const Topology& at = topology_;
  const Bytes data = bytes_of(call.output.flat);
  if (data.size() <= tuning_.longest_carried) {
    return get(data, open(call, at.rank == call.root ? data : Bytes(), data.size()).payload.data());
  }
  open_without_payload(call);
  if (prefers_ring(data.size() / at.rails / at.count())) return broadcast_by_chain(call);

  const int source = at.host_of[call.root];
  const std::size_t others = at.count() - 1;
  const std::size_t share = (rail_chunk() + others - 1) / others;
  const std::size_t step = share * others * at.rails;
  const auto chunk = [&](std::size_t index) { return window(data, index * step, step); };
  const auto edge = [&](int rail) { return rail * others * share; };
  const auto part = [&](std::size_t index, int host) {
    return window(chunk(index), edge(at.local_rank) + (host < source ? host : host - 1) * share, share);
  };

  const auto scatter = [&](std::size_t index, Batch& batch) {
    if (at.host == source && local_ != nullptr) {
      local_->run({.kind = Kind::broadcast, .output = chunk(index), .root = at.local_rank_of[call.root]});
    }
    if (!at.on_rail()) return;
    if (at.host != source) return net_.recv(batch, at.partner(source), part(index, at.host));
    for_other_hosts([&](int host) { net_.send(batch, at.partner(host), part(index, host)); });
  };
  const auto relay = [&](std::size_t index, Batch& batch) {
    if (!at.on_rail() || at.host == source) return;
    for_other_hosts([&](int host) {
      if (host == source) return;
      net_.recv(batch, at.partner(host), part(index, host));
      net_.send(batch, at.partner(host), part(index, at.host));
    });
  };
  pipeline((data.size() + step - 1) / step, scatter, relay, [&](std::size_t index) {
    if (at.host != source) share_among_locals(chunk(index), edge);
  });
}

/// Passes the data from the root's host to the next, and so on round all hosts, in pieces.
void Hierarchy::broadcast_by_chain(const Call& call) {
  const Topology& at = topology_;
  const Bytes data = bytes_of(call.output.flat);
  const int source = at.host_of[call.root];
  const int previous = (at.host + at.count() - 1) % at.count();
  const int next = (at.host + 1) % at.count();
  // The last host lags by a piece for each host in between, which makes less than one chunk.
  const std::size_t share = (rail_chunk() + at.count() - 2) / (at.count() - 1);
  const std::size_t step = share * at.rails;
  const auto chunk = [&](std::size_t index) { return window(data, index * step, step); };
  const auto edge = [&](int rail) { return rail * share; };
  const auto piece = [&](std::size_t index) { return window(chunk(index), edge(at.local_rank), share); };

  const auto receive = [&](std::size_t index, Batch& batch) {
    if (at.host != source && at.on_rail()) net_.recv(batch, at.partner(previous), piece(index));
    if (at.host == source && local_ != nullptr)
      local_->run({.kind = Kind::broadcast, .output = chunk(index), .root = at.local_rank_of[call.root]});
  };
  const auto forward = [&](std::size_t index, Batch& batch) {
    if (next != source && at.on_rail()) net_.send(batch, at.partner(next), piece(index));
  };
  pipeline((data.size() + step - 1) / step, receive, forward, [&](std::size_t index) {
    if (at.host != source) share_among_locals(chunk(index), edge);
  });
}

/// Each host all-gathers its own ranks' blocks. The rails carry those to the other hosts, directly or round a ring, and
/// there they are all-gathered among the local ranks.
void Hierarchy::all_gather(const Call& call) {
  const Topology& at = topology_;
  const auto block = [&](int rank) { return bytes_of(call.output.block(rank, at.size)); };
  const ConstBytes own = bytes_of(call.input.flat);
  std::size_t total = 0;
  for (int rank = 0; rank < at.size; ++rank) total += block(rank).size();
  if (total <= tuning_.longest_joined) {
    const std::byte* next = open(call, own, total).payload.data();
    for (const auto& ranks : at.ranks_on) {
      for (const int rank : ranks) get(block(rank), std::exchange(next, next + block(rank).size()));
    }
    return;
  }
  open_without_payload(call);

  const std::size_t longest = longest_block(call, at.rank, at.size);
  // Each step of a ring lasts as long as its longest piece, so very uneven blocks go directly.
  const bool rings = prefers_ring(total / at.size) && longest <= 2 * (total / at.size);
  // A ring goes round with `ring_depth` pieces at a time, so their number is a multiple of that.
  const std::size_t longest_piece = std::min(tuning_.rail_chunk, longest_message_);
  const std::size_t ring_pieces = round_up((longest + longest_piece - 1) / longest_piece, ring_depth);
  const std::size_t step =
      rings ? std::max((longest + ring_pieces - 1) / ring_pieces, (longest_piece + ring_depth - 1) / ring_depth)
            : rail_chunk();
  const std::size_t pieces = (longest + step - 1) / step;
  const auto piece = [&](std::size_t index, int rank) { return window(block(rank), index * step, step); };
  // All-gathers piece `index` of the blocks of `ranks` on this host. Local rank i holds the piece of `ranks[i]`.
  const auto share = [&](std::size_t index, std::span<const int> ranks) {
    if (local_ == nullptr) return;
    std::vector<Buffer> held(at.locals().size());
    for (std::size_t local_rank = 0; local_rank < ranks.size(); ++local_rank)
      held[local_rank] = piece(index, ranks[local_rank]);
    local_->run({.kind = Kind::all_gather, .output = held, .input = held[at.local_rank]});
  };

  const auto parts = [&](std::size_t index, int host, auto visit) {
    for (std::size_t local_rank = at.local_rank; local_rank < at.ranks_on[host].size(); local_rank += at.rails)
      visit(piece(index, at.ranks_on[host][local_rank]));
  };
  const auto prepare = [&](std::size_t index) {
    put(piece(index, at.rank).data(), window(own, index * step, step));
    share(index, at.locals());
  };
  const auto arrived = [&](std::size_t index, int host) {
    const std::span<const int> ranks = at.ranks_on[host];
    for (std::size_t local_rank = 0; local_rank < ranks.size(); local_rank += at.rails)
      share(index, window(ranks, local_rank, at.rails));
  };
  if (rings) return paced(total / at.rails, [&] { ring(pieces, parts, prepare, arrived); });

  const auto spread = [&](std::size_t index, Batch& batch) {
    prepare(index);
    if (!at.on_rail()) return;
    in_rounds([&](int from, int to) {
      parts(index, from, [&](Bytes part) { net_.recv(batch, at.partner(from), part); });
      parts(index, at.host, [&](Bytes part) { net_.send(batch, at.partner(to), part); });
    });
  };
  const auto distribute = [&](std::size_t index, Batch&) { for_other_hosts([&](int host) { arrived(index, host); }); };
  paced(total / at.rails, [&] { pipeline(pieces, spread, distribute, [](std::size_t) {}); });
}

/// gather, scatter and all_to_all. Each block has one sender and one receiver, so blocks go from rank to rank and are
/// not aggregated by host.
void Hierarchy::exchange(const Call& call) {
  const Topology& at = topology_;
  const std::size_t longest = open_without_payload(call).longest;
  if (longest == 0) return;
  const Shape shape = shape_of(call, at.rank);
  const auto sent = [&](int peer) { return bytes_of(block_for(call.input, shape.input, call.root, peer, at.size)); };
  const auto received = [&](int peer) {
    return bytes_of(block_for(call.output, shape.output, call.root, peer, at.size));
  };

  const bool hops = at.size > 4 && longest <= tuning_.longest_hopping && longest * at.size <= tuning_.longest_joined;
  if (hops) {
    exchange_in_hops(net_, {at.rank, at.size, sent, received}, longest, packed_);
  } else {
    const auto afar = [&](auto blocks) {
      return [&, blocks](int peer) { return at.host_of[peer] == at.host ? decltype(blocks(peer))() : blocks(peer); };
    };
    // A root's link limits a gather or scatter however it is cut. In an all_to_all, one piece for each peer makes a
    // chunk.
    const std::size_t peers = is_rooted(call.kind) ? 1 : std::clamp(at.size - 1, 1, 16);
    const std::size_t chunk = tuning_.rail_chunk;
    const std::size_t piece = std::min((chunk + peers - 1) / peers, is_rooted(call.kind) ? chunk : longest_message_);
    paced(is_rooted(call.kind) ? 0 : longest * at.size, [&] {
      exchange_directly(net_, {at.rank, at.size, afar(sent), afar(received)}, piece, chunk, packed_);
    });
  }

  if (hops || local_ == nullptr) return get(received(at.rank), sent(at.rank).data());
  if (is_rooted(call.kind) && at.host_of[call.root] != at.host) return;
  Call nearby{.kind = Kind::all_to_all};
  for (const int peer : at.locals()) {
    nearby.input.list.emplace_back(sent(peer));
    nearby.output.list.emplace_back(received(peer));
  }
  local_->run(nearby);
}

}  // namespace colligo::coll
