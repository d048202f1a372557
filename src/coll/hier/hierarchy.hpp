#pragma once

#include <array>

#include "coll/hier/signature_exchange.hpp"

namespace colligo::coll {

/// The collectives of a group that spans hosts, composed of stages on each host and stages between hosts. It has the
/// same interface and guarantees as `Collectives`. Long buffers are cut into *chunks*, which go through `pipeline`.
class Hierarchy {
 public:
  /// `local` runs the stages within this host. It is null if this rank is alone on its host.
  Hierarchy(Topology topology, NetPrimitives& net, Collectives* local, const shm::Tuning& tuning);

  void run(const Call& call);
  CallSummary agree(const Call& call, std::uint8_t flags);
  void refuse();
  SignatureOverride& signature_override() { return signature_exchange_.signature_override; }

 private:
  using Batch = NetPrimitives::Batch;

  static constexpr std::size_t ring_depth = 4;  // The pieces that `ring` has in flight.

  template <class First, class Second, class Third>
  void pipeline(std::size_t chunks, First first, Second second, Third third);
  template <class Parts, class Prepare, class Arrived>
  void ring(std::size_t pieces, Parts parts, Prepare prepare, Arrived arrived);
  template <class Visit>
  void for_other_hosts(Visit visit) const;
  template <class Visit>
  void in_rounds(Visit visit);
  template <class Algorithm>
  void paced(std::size_t bytes, Algorithm algorithm);
  template <class Edge>
  void share_among_locals(Bytes chunk, Edge edge);
  std::size_t rail_chunk() const;
  bool prefers_ring(std::size_t bytes_per_host) const;

  SignatureExchange::Outcome open(const Call& call, ConstBytes payload = {}, std::size_t total = 0,
                                  std::uint8_t flags = 0);
  CallSummary open_without_payload(const Call& call);
  void broadcast(const Call& call);
  void broadcast_by_chain(const Call& call);
  void all_gather(const Call& call);
  void exchange(const Call& call);
  void reduce(const Call& call);
  void reduce_in_chunks(const Call& call, const kernels::Accumulation& accumulation);
  void list_terms(const std::byte* own, Bytes inbox);
  void fold_hosts(const kernels::Accumulation& accumulation, Bytes inbox, Bytes result);

  Topology topology_;
  NetPrimitives& net_;
  Collectives* local_;
  shm::Tuning tuning_;
  SignatureExchange signature_exchange_;
  std::size_t longest_message_ = 0;  // Of a round in the current call, as the ranks' pacers have voted.
  Scratch packed_;
  std::array<Scratch, 2> partials_, inboxes_, results_;  // One of each for each of two chunks in flight.
  std::vector<const std::byte*> sources_;
};

/// Runs each chunk through three stages, so that the network carries two chunks while this host works on a third.
/// `first` and `second` post transfers in the batch that they are given, and a chunk's next stage starts when that
/// batch is done.
///
/// A stage may wait for this host's other ranks, whose paced rounds may in turn need a send that is pending here. That
/// cannot deadlock, because `OpMonitor::watch` drives the transport before each sleep.
template <class First, class Second, class Third>
void Hierarchy::pipeline(std::size_t chunks, First first, Second second, Third third) {
  for (std::size_t beat = 0; beat < chunks + 2; ++beat) {
    if (beat < chunks) first(beat, net_.batch(beat % 2));
    if (beat >= 1 && beat <= chunks) {
      net_.wait(net_.batch((beat - 1) % 2));
      second(beat - 1, net_.batch(2 + (beat - 1) % 2));
    }
    if (beat >= 2) {
      net_.wait(net_.batch(2 + beat % 2));
      third(beat - 2);
    }
  }
}

/// All-gathers over the hosts by a ring, in which each rail sends only to the next host. One steady flow on each link
/// keeps TCP at line rate, which flows to every host at once do not.
///
/// Each host's data is cut into `pieces`, and `ring_depth` of them at a time go all the way round. `parts(index, host,
/// visit)` calls `visit` with each span of piece `index` of `host` that this rank's rail carries. `prepare(index)` is
/// called before this host's piece is sent, and `arrived(index, host)` once another's has come. Those two may wait for
/// this host's other ranks, as the stages of `pipeline` may.
template <class Parts, class Prepare, class Arrived>
void Hierarchy::ring(std::size_t pieces, Parts parts, Prepare prepare, Arrived arrived) {
  const Topology& at = topology_;
  const std::size_t hops = at.count() - 1;
  const auto index_in = [&](std::size_t step) { return step / (ring_depth * hops) * ring_depth + step % ring_depth; };
  const auto hop_in = [&](std::size_t step) { return step / ring_depth % hops; };
  const auto behind = [&](std::size_t distance) {
    return static_cast<int>((at.host + hops + 1 - distance) % (hops + 1));
  };

  const std::size_t steps = round_up(pieces, ring_depth) * hops;
  for (std::size_t step = 0; step < steps + ring_depth; ++step) {
    // The batch holds the step that received what this one forwards.
    Batch& batch = net_.batch(step % ring_depth);
    net_.wait(batch);
    if (const std::size_t index = index_in(step), hop = hop_in(step); step < steps && index < pieces) {
      if (hop == 0) prepare(index);
      if (at.on_rail()) {
        net_.start_round();
        parts(index, behind(hop + 1), [&](Bytes part) { net_.recv(batch, at.partner(behind(1)), part); });
        parts(index, behind(hop), [&](Bytes part) { net_.send(batch, at.partner(behind(hops)), part); });
      }
    }
    if (step >= ring_depth && index_in(step - ring_depth) < pieces)
      arrived(index_in(step - ring_depth), behind(hop_in(step - ring_depth) + 1));
  }
}

/// Calls `visit` for every other host, starting with the next one, so that the hosts do not all send to the same one
/// first.
template <class Visit>
void Hierarchy::for_other_hosts(Visit visit) const {
  for (int distance = 1; distance < topology_.count(); ++distance)
    visit((topology_.host + distance) % topology_.count());
}

/// Calls `visit(from, to)` to post each round of an exchange with all other hosts. In round d a host sends to the one d
/// ahead and receives from the one d behind, so that each link has one sender at a time.
template <class Visit>
void Hierarchy::in_rounds(Visit visit) {
  const int hosts = topology_.count();
  for (int distance = 1; distance < hosts; ++distance) {
    net_.start_round();
    visit((topology_.host + hosts - distance) % hosts, (topology_.host + distance) % hosts);
  }
}

/// Runs `algorithm`, which exchanges about `bytes` with all other hosts. Two hosts need no pacing: all their flows
/// share the same two links.
template <class Algorithm>
void Hierarchy::paced(std::size_t bytes, Algorithm algorithm) {
  topology_.count() > 2 && bytes >= Pacer::least_paced ? net_.paced(algorithm) : algorithm();
}

/// All-gathers `chunk` within this host. Beforehand, the rank on rail r holds the bytes from `edge(r)` to `edge(r +
/// 1)`.
template <class Edge>
void Hierarchy::share_among_locals(Bytes chunk, Edge edge) {
  if (local_ == nullptr) return;
  std::vector<Buffer> parts(topology_.locals().size());
  for (int rail = 0; rail < topology_.rails; ++rail)
    parts[rail] = window(chunk, edge(rail), edge(rail + 1) - edge(rail));
  local_->run({.kind = Kind::all_gather, .output = parts, .input = parts[topology_.local_rank]});
}

}  // namespace colligo::coll
