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

  template <class First, class Second, class Third>
  void pipeline(std::size_t chunks, First first, Second second, Third third);
  template <class Visit>
  void for_other_hosts(Visit visit) const;
  template <class Edge>
  void share_among_locals(Bytes chunk, Edge edge);
  std::size_t rail_chunk() const;

  SignatureExchange::Outcome open(const Call& call, ConstBytes payload = {}, std::size_t total = 0,
                                  std::uint8_t flags = 0);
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

/// Runs each chunk through three stages, so that the network carries two chunks while this host works on a third.
/// `first` and `second` post transfers in the batch that they are given, and a chunk's next stage starts when that
/// batch is done.
///
/// A stage may wait for this host's other ranks, and no transfer progresses meanwhile. That cannot deadlock: whatever
/// those ranks need in order to reach the same stage was in batches that are already done.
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

/// Calls `visit` for every other host, starting with the next one, so that the hosts do not all send to the same one
/// first.
template <class Visit>
void Hierarchy::for_other_hosts(Visit visit) const {
  for (int distance = 1; distance < topology_.count(); ++distance)
    visit((topology_.host + distance) % topology_.count());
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
