// Three algorithms implement all collectives over the slots: `move`, `reduce_whole` and `reduce_slices`. Each works
// through its buffers in pieces, where a piece is what one lane holds in one step (see `ShmPrimitives`). Each copies a
// piece of input to the slot before it writes that piece of output, so all are safe in place.
#include "coll/shm/collectives.hpp"

#include <bit>

#include "util/shape.hpp"

namespace colligo::coll {

static_assert(shm::max_ranks <= kernels::max_sources &&
              kernels::max_element_size <= shm::Slot::capacity / shm::max_ranks);

Collectives::Collectives(OpMonitor& op_monitor)
    : primitives_(op_monitor),
      tuning_(shm::Tuning::choose(primitives_.size(), {.oversubscribed = true})),  // Until `tune`.
      copy_engine_(tuning_),
      registered_(primitives_),
      rank_(primitives_.rank()),
      size_(primitives_.size()),
      sources_(size_),
      factors_(size_),
      outputs_(size_) {}

void Collectives::tune(const shm::Tuning& tuning) {
  tuning_ = tuning;
  if (tuning.fan_in > 1) primitives_.use_tree(tuning.fan_in);
}

std::size_t Collectives::slice_of(const Call& call, std::size_t length) const {
  return round_up(round_up((length + size_ - 1) / size_, shm::line), element_size(call));
}

/// Whether to propose zero-copy. Never for a custom reduction: a rank that resumes after the call has failed could pass
/// garbage from reused buffers to the caller's function.
inline bool Collectives::wants_zero_copy(const Call& call) const {
  const ConstBytes sample = bytes_of(sample_of(call));
  return sample.size() >= tuning_.least_zero_copy && size_ > 1 && call.reduction.op != Op::custom &&
         shm::heap::find(sample);
}

/// Copies each rank s's `sent(r)` to rank r's `received(s)`. With `per_peer`, a rank uses one lane for each peer.
/// Otherwise it sends the same block to every receiver, and posts it once, in a single lane.
template <class Sent, class Received>
void Collectives::move(const Call& call, bool per_peer, Sent sent, Received received) {
  if (wants_zero_copy(call) && move_zero_copy(call, std::cref(sent), std::cref(received))) return;

  const int lanes = per_peer ? size_ - 1 : 1;
  const auto block = [&](int lane) -> ConstBytes { return sent(primitives_.after(lane + 1)); };
  const ConstBytes kept = sent(rank_);
  const Bytes home = received(rank_);
  std::size_t piece = piece_for(lanes, 1, tuning_.chunk);
  if (call.kind == Kind::broadcast) piece = std::min(piece, tuning_.broadcast_piece(call.output.flat.size_bytes()));
  // Take ownership of a lane's cache lines if this rank is their only reader. Two ranks that both send need not: they
  // swap slots, so each is about to overwrite the lines that it has read.
  const bool claims = size_ == 2 ? block(0).empty() : per_peer || call.kind == Kind::gather;
  std::size_t longest = home.size();
  for (int lane = 0; lane < lanes; ++lane) longest = std::max(longest, block(lane).size());

  primitives_.begin(sign(call, rank_, size_), {lanes, std::min(piece, longest)}, longest);
  for (std::size_t at = 0; at == 0 || at < primitives_.largest_aux(); at += piece) {
    for (int lane = 0; lane < lanes; ++lane)
      copy_engine_.copy(primitives_.outgoing(lane), window(block(lane), at, piece));
    primitives_.post();
    copy_engine_.deliver(window(home, at, piece), window(kept, at, piece).data());
    primitives_.await();
    for (int distance = 1; distance < size_; ++distance) {
      const int peer = primitives_.after(distance);
      const Bytes to = window(received(peer), at, piece);
      if (to.empty()) continue;
      const std::byte* const lane = primitives_.incoming(peer, per_peer ? primitives_.lane_from(peer) : 0);
      copy_engine_.deliver(to, lane);
      if (claims) copy_engine_.finish({lane, to.size()});
    }
  }
}

/// Reduces this rank's `own` piece with those that each peer posted in its `lane(peer)`.
template <class Lane>
void Collectives::combine(const Call& call, Lane lane, ConstBytes own, std::byte* out, std::byte* copy) {
  if (own.empty()) return;
  for (int rank = 0; rank < size_; ++rank) {
    sources_[rank] = rank == rank_ ? own.data() : primitives_.incoming(rank, lane(rank));
    factors_[rank] = std::bit_cast<double>(primitives_.aux(rank));
  }
  copy_engine_.reduce(sample_of(call).dtype, call.reduction, {sources_, factors_.data(), out, copy, own.size()});
}

/// Calls `CopyEngine::finish` on the peers' lanes that `combine` has just read. No other rank may read those lanes.
void Collectives::finish_sources(std::size_t length) const {
  for (int distance = 1; distance < size_; ++distance)
    copy_engine_.finish({sources_[primitives_.after(distance)], length});
}

/// Every rank posts its whole vector, and each rank that has an output reduces all of it. A short vector takes one
/// step.
void Collectives::reduce_whole(const Call& call, ConstBytes input, Bytes output) {
  const bool needed = size_ > 1 && (call.kind == Kind::all_reduce || rank_ != call.root);
  const std::size_t piece = piece_for(1, element_size(call), tuning_.chunk);
  const auto first_lane = [](int) { return 0; };

  primitives_.begin(sign(call, rank_, size_), {1, std::min(piece, input.size())},
                    std::bit_cast<std::uint64_t>(call.reduction.factor));
  for (std::size_t at = 0; at == 0 || at < input.size(); at += piece) {
    const ConstBytes own = window(input, at, piece);
    if (needed) copy_engine_.copy(primitives_.outgoing(0), own);
    primitives_.post();
    primitives_.await();
    if (output.empty()) continue;
    combine(call, first_lane, own, output.data() + at, nullptr);
    if (call.kind == Kind::reduce) finish_sources(own.size());
  }
}

/// Rank r reduces every rank's `input(r)` into its own `output(r)`, which is a reduce_scatter. For reduce and
/// all_reduce it then posts that result in `result_lane`, and the other ranks copy it to their `output(r)`. The result
/// is posted together with the next piece of input, so each piece costs one step.
template <class Input, class Output>
[[gnu::noinline]] void Collectives::reduce_slices(const Call& call, Input input, Output output) {
  const bool distribute = call.kind != Kind::reduce_scatter;
  const int result_lane = size_ - 1;
  const int lanes = distribute ? size_ : size_ - 1;
  const std::size_t piece = piece_for(lanes, element_size(call), tuning_.chunk);
  std::size_t longest = 0;
  for (int rank = 0; rank < size_; ++rank) longest = std::max(longest, input(rank).size());
  const std::size_t end = distribute ? longest + piece : longest;

  primitives_.begin(sign(call, rank_, size_), {lanes, std::min(piece, longest)},
                    std::bit_cast<std::uint64_t>(call.reduction.factor));
  // With two ranks, the input lane and the result lane change places at every step. The slots also swap owners, so a
  // result overwrites the piece that it was computed from, whose lines are already in this core's cache.
  const bool swaps = distribute && size_ == 2;
  const auto lane_at = [&](int lane, std::size_t step) { return swaps && step % 2 == 1 ? 1 - lane : lane; };
  for (std::size_t step = 0, at = 0; at == 0 || at < end; ++step, at += piece) {
    for (int lane = 0; lane < size_ - 1; ++lane) {
      copy_engine_.copy(primitives_.outgoing(lane_at(lane, step)),
                        window(input(primitives_.after(lane + 1)), at, piece));
    }
    primitives_.post();
    primitives_.await();

    std::byte* kept = window(output(rank_), at, piece).data();
    std::byte* posted = distribute ? primitives_.outgoing(lane_at(result_lane, step + 1)) : nullptr;
    if (kept == nullptr) std::swap(kept, posted);
    const auto lane = [&](int peer) { return lane_at(primitives_.lane_from(peer), step); };
    const ConstBytes own = window(input(rank_), at, piece);
    combine(call, lane, own, kept, posted);
    if (size_ > 2) finish_sources(own.size());

    for (int distance = 1; distribute && at > 0 && distance < size_; ++distance) {
      const int peer = primitives_.after(distance);
      const Bytes to = window(output(peer), at - piece, piece);
      const ConstBytes result{primitives_.incoming(peer, lane_at(result_lane, step)), to.size()};
      copy_engine_.copy(to.data(), result);
      if (call.kind == Kind::reduce && size_ > 2) copy_engine_.finish(result);
    }
  }
}

void Collectives::reduce_staged(const Call& call, ConstBytes input, Bytes output) {
  if (input.size() <= tuning_.longest_whole || size_ == 1) return reduce_whole(call, input, output);

  const std::size_t slice = slice_of(call, input.size());
  reduce_slices(
      call, [&](int rank) { return window(input, rank * slice, slice); },
      [&](int rank) { return window(output, rank * slice, slice); });
}

void Collectives::reduce(const Call& call) {
  const ConstBytes input = bytes_of(call.input.flat);
  const Bytes output = call.kind == Kind::all_reduce || rank_ == call.root ? bytes_of(call.output.flat) : Bytes();
  if (wants_zero_copy(call) && reduce_zero_copy(call, input, output)) return;
  reduce_staged(call, input, output);
}

[[gnu::flatten]] void Collectives::run(const Call& call) {
  primitives_.expect_post();
  const bool root = rank_ == call.root;
  const auto input = [&](int) { return bytes_of(call.input.flat); };
  const auto output = [&](int) { return bytes_of(call.output.flat); };
  const auto input_block = [&](int rank) { return bytes_of(call.input.block(rank, size_)); };
  const auto output_block = [&](int rank) { return bytes_of(call.output.block(rank, size_)); };
  const auto output_from_root = [&](int rank) { return rank == call.root ? output(rank) : Bytes(); };
  const auto only_if = [](bool condition, auto blocks) {
    return [=](int rank) { return condition ? blocks(rank) : decltype(blocks(rank))(); };
  };

  const std::size_t written = total_bytes(call.output);
  copy_engine_.expect(std::max(total_bytes(call.input), written), written);
  switch (call.kind) {
    case Kind::barrier: return primitives_.meet(sign(call, rank_, size_));
    case Kind::broadcast: return move(call, false, only_if(root, output), output_from_root);
    case Kind::gather: return move(call, false, input, only_if(root, output_block));
    case Kind::all_gather: return move(call, false, input, output_block);
    case Kind::scatter: return move(call, true, only_if(root, input_block), output_from_root);
    case Kind::all_to_all: return move(call, true, input_block, output_block);
    case Kind::reduce:
    case Kind::all_reduce: return reduce(call);
    case Kind::reduce_scatter:
      if (wants_zero_copy(call) && reduce_scatter_zero_copy(call, std::cref(input_block), output(rank_))) return;
      return reduce_slices(call, input_block, output);
  }
}

CallSummary Collectives::agree(const Call& call, std::uint8_t flags) {
  primitives_.meet(sign(call, rank_, size_), longest_block(call, rank_, size_) << 8 | flags);
  for (int rank = 0; rank < size_; ++rank) flags |= static_cast<std::uint8_t>(primitives_.aux(rank));
  return {primitives_.largest_aux() >> 8, flags};
}

void Collectives::refuse() { primitives_.meet(refused); }

}  // namespace colligo::coll
