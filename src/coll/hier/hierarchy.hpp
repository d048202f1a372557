#pragma once

#include <array>

#include "coll/hier/signature_exchange.hpp"

namespace colligo::coll {

/// The collectives of a group that spans hosts, composed of stages on each host and stages between hosts. It has
/// the interface of `Collectives`, and the same promises.
class Hierarchy {
 public:
  /// `local` serves the ranks on this host, and is null if there is only this one.
  Hierarchy(Topology topology, NetPrimitives& net, Collectives* local, const shm::Tuning& tuning);

  void run(const Call& call);
  CallSummary agree(const Call& call, std::uint8_t flags);
  void refuse();
  SignatureOverride& signature_override() { return signature_exchange_.signature_override; }

 private:
  using Batch = NetPrimitives::Batch;

  template <class First, class Second, class Third>
  void pipeline(std::size_t chunks, First first, Second second, Third third);
  template <class Visit>
  void for_other_hosts(Visit visit) const;
  template <class Edge>
  void share_among_locals(Bytes chunk, Edge edge);
  std::size_t rail_chunk() const;

  SignatureExchange::Outcome open(const Call& call, ConstBytes payload = {}, std::uint8_t flags = 0);
  void broadcast(const Call& call);
  void all_gather(const Call& call);
  void exchange(const Call& call);
  void reduce(const Call& call);
  void reduce_in_chunks(const Call& call, const kernels::Accumulation& accumulation);
  void fold_hosts(const kernels::Accumulation& accumulation, const std::byte* own, Bytes inbox, Bytes result);

  Topology topology_;
  NetPrimitives& net_;
  Collectives* local_;
  shm::Tuning tuning_;
  SignatureExchange signature_exchange_;
  Scratch packed_;
  std::array<Scratch, 2> partials_, inboxes_, results_;  // One of each for each of two chunks in flight.
  std::vector<const std::byte*> sources_;
};

/// Takes chunks through three stages, so that the network carries two while this host works on a third.
/// The first two post transfers in the batch that they are given, and the next stage starts when those are done.
///
/// A stage may wait for this host's other ranks, leaving transfers unattended. That cannot deadlock: all that any
/// rank needs in order to reach the same stage was in batches that are done.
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

/// Each host starts with the next one, so that no host is everyone's first.
template <class Visit>
void Hierarchy::for_other_hosts(Visit visit) const {
  for (int distance = 1; distance < topology_.count(); ++distance)
    visit((topology_.host + distance) % topology_.count());
}

/// Rail r holds the bytes of `chunk` from `edge(r)` to `edge(r + 1)`; afterwards every rank on this host holds all.
template <class Edge>
void Hierarchy::share_among_locals(Bytes chunk, Edge edge) {
  if (local_ == nullptr) return;
  std::vector<Buffer> parts(topology_.locals().size());
  for (int rail = 0; rail < topology_.rails; ++rail)
    parts[rail] = window(chunk, edge(rail), edge(rail + 1) - edge(rail));
  local_->run({.kind = Kind::all_gather, .output = parts, .input = parts[topology_.local_rank]});
}

}  // namespace colligo::coll
