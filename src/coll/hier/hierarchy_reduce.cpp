// Reductions across hosts: first along the tree of each host's ranks, then along the tree of hosts.
#include <utility>

#include "coll/hier/hierarchy.hpp"
#include "util/shape.hpp"

namespace colligo::coll {
namespace {

Buffer as(Dtype dtype, Bytes bytes) { return {bytes.data(), bytes.size() / size_of(dtype), dtype}; }

/// Divides one chunk of a reduction into contiguous *parts*, one for each rail and host. With 2 rails and 2 hosts the
/// order is r0h0, r0h1, r1h0, r1h1. The rank on rail r of host h computes the final result of part (r, h).
class Partition {
 public:
  /// For reduce and all_reduce: splits `length` bytes into equal parts of whole elements.
  void divide(const Topology& at, std::size_t length, std::size_t element) {
    hosts_ = at.count();
    const std::size_t parts = hosts_ * at.rails;
    const std::size_t share = round_up((length + parts - 1) / parts, element);
    edges_.clear();
    for (std::size_t part = 0; part <= parts; ++part) edges_.push_back(std::min(part * share, length));
  }

  /// For reduce_scatter: puts a piece of each rank's block in the part of that rank's host, on rail `local_rank %
  /// rails`. Calls `place(rank, offset)` for each piece, which returns the piece's length.
  template <class Place>
  void deal(const Topology& at, Place place) {
    hosts_ = at.count();
    edges_.assign(1, 0);
    for (int rail = 0; rail < at.rails; ++rail) {
      for (const auto& ranks : at.ranks_on) {
        std::size_t end = edges_.back();
        for (std::size_t local_rank = rail; local_rank < ranks.size(); local_rank += at.rails)
          end += place(ranks[local_rank], end);
        edges_.push_back(end);
      }
    }
  }

  std::size_t length() const { return edges_.back(); }
  /// A `rail` beyond the last one is empty, so any local rank may be passed.
  std::size_t rail_start(int rail) const { return edges_[std::min(rail * hosts_, edges_.size() - 1)]; }
  std::size_t rail_length(int rail) const { return rail_start(rail + 1) - rail_start(rail); }
  /// Relative to `rail_start(rail)`.
  std::size_t part_start(int rail, int host) const { return edges_[rail * hosts_ + host] - rail_start(rail); }
  std::size_t part_length(int rail, int host) const { return part_start(rail, host + 1) - part_start(rail, host); }

 private:
  std::size_t hosts_ = 0;
  std::vector<std::size_t> edges_;
};

}  // namespace

void Hierarchy::reduce(const Call& call) {
  const Topology& at = topology_;
  const kernels::Accumulation accumulation(sample_of(call).dtype, call.reduction, at.size);
  const bool scatters = call.kind == Kind::reduce_scatter;
  const int blocks = scatters ? at.size : 1;
  const auto block = [&](int rank) { return bytes_of(scatters ? call.input.block(rank, at.size) : call.input.flat); };
  std::size_t total = 0;
  for (int rank = 0; rank < blocks; ++rank) total += accumulation.wide(block(rank).size());
  if (total > tuning_.longest_carried) {
    open_without_payload(call);
    return paced(is_rooted(call.kind) ? 0 : total / at.rails, [&] { reduce_in_chunks(call, accumulation); });
  }

  std::byte* const payload = signature_exchange_.payload(total);
  std::size_t own = 0;
  std::size_t offset = 0;
  for (int rank = 0; rank < blocks; ++rank) {
    if (rank == at.rank && scatters) own = offset;
    accumulation.lift(block(rank), payload + offset);
    offset += accumulation.wide(block(rank).size());
  }
  const Bytes root = signature_exchange_.exchange(sign(call, at.rank, at.size), {}, &accumulation, total).payload;
  if (shape_of(call, at.rank).output != Side::unused)
    accumulation.finish(root.data() + own, bytes_of(call.output.flat));
}

/// Fills `sources_` with each host's term: `own` for this host, and for any other its equal share of `inbox`.
void Hierarchy::list_terms(const std::byte* own, Bytes inbox) {
  const std::size_t length = inbox.size() / topology_.count();
  sources_.clear();
  for (int host = 0; host < topology_.count(); ++host)
    sources_.push_back(host == topology_.host ? own : inbox.data() + host * length);
}

/// Reduces the partial results in `sources_` into `result`, and uses `inbox` as scratch memory.
void Hierarchy::fold_hosts(const kernels::Accumulation& accumulation, Bytes inbox, Bytes result) {
  if (result.empty()) return;
  const std::size_t length = accumulation.wide(result.size());
  const auto slot = [&](std::size_t host) { return inbox.subspan(host * length, length); };

  // The kernel takes at most `max_sources` inputs, so reduce the hosts in aligned groups of that size first. Each group
  // is a subtree of the reduction tree, so the result is the same.
  std::size_t subtrees = sources_.size();
  if (subtrees > kernels::max_sources) {
    subtrees = 0;
    for (std::size_t first = 0; first < sources_.size(); first += kernels::max_sources) {
      accumulation.fold(window(std::span(sources_), first, kernels::max_sources), slot(first));
      sources_[subtrees++] = slot(first).data();
    }
  }
  accumulation.fold(std::span(sources_).first(subtrees), accumulation.finishes() ? slot(0) : result);
  if (accumulation.finishes()) accumulation.finish(slot(0).data(), result);
}

/// Pipelines each chunk through three stages. `reduce_on_host` reduce-scatters it onto the host's rails, and each rail
/// sends every other host its part, so that a byte leaves a host once. `reduce_over_hosts` reduces each part, and sends
/// the result to the hosts that need it. `distribute` passes the results to the ranks within each host. A host's *term*
/// is the reduction of its own ranks' inputs.
void Hierarchy::reduce_in_chunks(const Call& call, const kernels::Accumulation& accumulation) {
  const Topology& at = topology_;
  const bool scatters = call.kind == Kind::reduce_scatter;
  // With one rank on each host, a host's term is that rank's input. 16-bit floats then travel as they are, and one pass
  // of the kernel widens, reduces and rounds them.
  const bool narrow = accumulation.wide(1) > 1 && call.reduction.op != Op::premul_sum && at.count() == at.size &&
                      std::cmp_less_equal(at.count(), kernels::max_sources);
  // Whether each chunk is first copied to scratch memory, to make each host's part contiguous or to `lift` it. With one
  // rank on each host, a reduce_scatter's parts are contiguous in the input already.
  const bool packs = (scatters && at.count() < at.size) || (accumulation.lifts() && !narrow);
  const Bytes output = shape_of(call, at.rank).output == Side::unused ? Bytes() : bytes_of(call.output.flat);
  const auto wide = [&](std::size_t bytes) { return narrow ? bytes : accumulation.wide(bytes); };
  // In an all_reduce between two hosts, each sends its whole term and computes the whole result, so no result is sent.
  // That moves the same bytes in one round instead of two, and writes the result while the input is still in the cache.
  const bool single_round = call.kind == Kind::all_reduce && at.count() == 2 && wide(1) == 1;
  const auto wants = [&](int host) { return call.kind == Kind::all_reduce || host == at.host_of[call.root]; };

  // A packed chunk is copied whole into scratch memory, so its size is capped at that for two rails.
  const std::size_t element = element_size(call);
  const std::size_t chunk = rail_chunk() * (packs ? std::min(at.rails, 2) : at.rails) / wide(1);
  const std::size_t step = round_up(std::max<std::size_t>(scatters ? chunk / at.size : chunk, 1), element);
  const auto piece = [&](std::size_t index, int rank) {
    return window(bytes_of(scatters ? call.input.block(rank, at.size) : call.input.flat), index * step, step);
  };

  struct InFlight {
    Partition partition;
    ConstBytes term;  // This host's term, for the range that this rank reduces.
    Bytes inbox;
    Bytes result;  // This rail's share of the chunk's result; or, in a reduce_scatter, only this host's part of it.
  };
  std::array<InFlight, 3> flights;

  const auto reduce_on_host = [&](std::size_t index, Batch& batch) {
    InFlight& flight = flights.at(index % 3);
    Partition& partition = flight.partition;
    if (scatters) {
      partition.deal(at, [&](int rank, std::size_t) { return piece(index, rank).size(); });
    } else {
      partition.divide(at, piece(index, 0).size(), element);
    }
    ConstBytes partial = piece(index, 0);  // Becomes this rail's share of this host's sum.
    if (packs) {
      const Bytes packed = (local_ != nullptr ? packed_ : partials_.at(index % 2)).take(wide(partition.length()));
      const auto pack = [&](int rank, std::size_t offset) {
        std::byte* const to = packed.data() + wide(offset);
        narrow ? put(to, piece(index, rank)) : accumulation.lift(piece(index, rank), to);
        return piece(index, rank).size();
      };
      scatters ? partition.deal(at, pack) : static_cast<void>(pack(0, 0));
      partial = packed;
    }
    if (local_ != nullptr) {
      const Dtype dtype = accumulation.dtype();
      std::vector<std::size_t> counts(at.locals().size());
      for (int rail = 0; rail < at.rails; ++rail) counts[rail] = wide(partition.rail_length(rail)) / size_of(dtype);
      const Bytes sum = partials_.at(index % 2).take(wide(partition.rail_length(at.local_rank)));
      const ConstBuffer all(partial.data(), partial.size() / size_of(dtype), dtype);
      local_->run({Kind::reduce_scatter, as(dtype, sum), {all, counts}, accumulation.operation()});
      partial = sum;
    }
    if (!at.on_rail()) return;

    const auto term_for = [&](int host) {
      if (single_round) return partial;
      if (scatters && !packs) return piece(index, at.partner(host));
      return partial.subspan(wide(partition.part_start(at.local_rank, host)),
                             wide(partition.part_length(at.local_rank, host)));
    };
    flight.term = term_for(at.host);
    const std::size_t own = flight.term.size();
    flight.inbox = inboxes_.at(index % 2).take(own * at.count());
    in_rounds([&](int from, int to) {
      net_.recv(batch, at.partner(from), flight.inbox.subspan(from * own, own));
      net_.send(batch, at.partner(to), term_for(to));
    });
  };

  const auto reduce_over_hosts = [&](std::size_t index, Batch& batch) {
    InFlight& flight = flights.at(index % 3);
    flight.result = {};
    if (!at.on_rail()) return;
    const Partition& partition = flight.partition;
    const std::size_t length =
        scatters ? partition.part_length(at.local_rank, at.host) : partition.rail_length(at.local_rank);
    const bool in_output = scatters ? local_ == nullptr : !output.empty();
    flight.result = in_output
                        ? window(output, index * step + (scatters ? 0 : partition.rail_start(at.local_rank)), length)
                        : results_.at(index % 2).take(length);
    const auto part = [&](int host) {
      if (single_round) return flight.result;
      return window(flight.result, scatters ? 0 : partition.part_start(at.local_rank, host),
                    partition.part_length(at.local_rank, host));
    };
    list_terms(flight.term.data(), flight.inbox);
    if (!narrow) {
      fold_hosts(accumulation, flight.inbox, part(at.host));
    } else if (const Bytes result = part(at.host); !result.empty()) {
      kernels::reduce(sample_of(call).dtype, call.reduction,
                      {.sources = sources_, .out = result.data(), .bytes = result.size()});
    }
    if (scatters || single_round) return;
    in_rounds([&](int from, int to) {
      if (wants(at.host)) net_.recv(batch, at.partner(from), part(from));
      if (wants(to)) net_.send(batch, at.partner(to), part(at.host));
    });
  };

  const auto distribute = [&](std::size_t index) {
    const InFlight& flight = flights.at(index % 3);
    const Bytes home = window(output, index * step, step);
    const auto edge = [&](int rail) { return flight.partition.rail_start(rail); };
    if (call.kind == Kind::all_reduce) return share_among_locals(home, edge);
    if (local_ == nullptr || (!scatters && !wants(at.host))) return;

    std::vector<ConstBuffer> sent(at.locals().size());
    std::vector<Buffer> received(at.locals().size());
    if (scatters) {
      received[at.local_rank % at.rails] = home;
      for (std::size_t local_rank = at.local_rank, offset = 0; at.on_rail() && local_rank < sent.size();
           local_rank += at.rails) {
        sent[local_rank] = window(flight.result, offset, piece(index, at.locals()[local_rank]).size());
        offset += sent[local_rank].count;
      }
    } else {
      sent[at.local_rank_of[call.root]] = flight.result;
      for (int rail = 0; rail < at.rails; ++rail)
        received[rail] = window(home, edge(rail), edge(rail + 1) - edge(rail));
    }
    local_->run({.kind = Kind::all_to_all, .output = received, .input = sent});
  };

  const std::size_t longest = longest_block(call, at.rank, at.size);
  pipeline((longest + step - 1) / step, reduce_on_host, reduce_over_hosts, distribute);
}

}  // namespace colligo::coll
