// Three algorithms carry all collectives: `move`, `reduce_whole` and `reduce_slices`. Each works through its buffers
// in pieces of one step, and posts a piece before it overwrites it, which is what makes them all safe in place.
#include "host/collectives.hpp"

#include <bit>

#include "base/bytes.hpp"
#include "base/shape.hpp"
#include "kernels/reduce.hpp"

namespace colligo::host {
namespace {

static_assert(max_ranks <= kernels::max_sources && kernels::max_element_size <= Slot::capacity / max_ranks);

/// The rank `distance` places after `rank`. Visiting peers in this order spreads the readers over the slots.
int after(int rank, int distance, int ranks) { return rank + distance - (rank + distance < ranks ? 0 : ranks); }

/// The lane in which `from` posts what is meant for `to` alone. A rank's own lane is the last.
int lane_of(int from, int to, int ranks) { return to - from - 1 + (to > from ? 0 : ranks); }

}  // namespace

Collectives::Collectives(Turn& turn)
    : steps_(turn),
      tuning_(Tuning::choose(steps_.size(), true)),
      rank_(steps_.rank()),
      size_(steps_.size()),
      sources_(size_),
      factors_(size_) {}

/// One step with no payload.
void Collectives::meet(Signature signature, std::uint64_t note) {
  steps_.begin(signature, {}, note);
  steps_.post();
  steps_.await();
}

std::size_t Collectives::piece_for(int lanes, std::size_t element) const {
  const auto count = static_cast<std::uint32_t>(std::max(lanes, 1));
  const std::size_t wanted = std::max({tuning_.chunk / count, tuning_.least_piece, round_up(element, line)});
  return std::min(wanted, Slot::capacity / count) / line * line / element * element;
}

std::size_t Collectives::longest_note() const {
  std::size_t longest = 0;
  for (int rank = 0; rank < size_; ++rank) longest = std::max<std::size_t>(longest, steps_.note(rank));
  return longest;
}

/// Every rank r ends up with each rank s's `sent(r)` in its `received(s)`. Unless the blocks are `personal`, a rank
/// sends the same to all who want it, and posts it only once.
template <class Sent, class Received>
void Collectives::move(const Call& call, bool personal, Sent sent, Received received) {
  const int lanes = personal ? size_ - 1 : 1;
  const auto block = [&](int lane) -> ConstBytes { return sent(after(rank_, lane + 1, size_)); };
  const ConstBytes kept = sent(rank_);
  const Bytes home = received(rank_);
  const std::size_t piece = piece_for(lanes, 1);
  std::size_t longest = home.size();
  for (int lane = 0; lane < lanes; ++lane) longest = std::max(longest, block(lane).size());

  steps_.begin(sign(call, rank_, size_), {lanes, std::min(piece, longest)}, longest);
  for (std::size_t at = 0; at == 0 || at < longest; at += piece) {
    for (int lane = 0; lane < lanes; ++lane) put(steps_.outgoing(lane), window(block(lane), at, piece));
    steps_.post();
    get(window(home, at, piece), window(kept, at, piece).data());
    steps_.await();
    if (at == 0) longest = longest_note();
    for (int distance = 1; distance < size_; ++distance) {
      const int peer = after(rank_, distance, size_);
      get(window(received(peer), at, piece), steps_.incoming(peer, personal ? lane_of(peer, rank_, size_) : 0));
    }
  }
}

/// Reduces this rank's `own` piece with those that the peers posted: `personal` ones, or one for everyone.
void Collectives::combine(const Call& call, bool personal, ConstBytes own, std::byte* out, std::byte* copy) {
  if (own.empty()) return;
  for (int rank = 0; rank < size_; ++rank) {
    sources_[rank] = rank == rank_ ? own.data() : steps_.incoming(rank, personal ? lane_of(rank, rank_, size_) : 0);
    factors_[rank] = std::bit_cast<double>(steps_.note(rank));
  }
  kernels::reduce(sample_of(call).dtype, call.reduction, {sources_, factors_.data(), out, copy, own.size()});
}

/// Everyone posts the whole vector, and whoever wants the result reduces it all: one step for a short vector.
void Collectives::reduce_whole(const Call& call) {
  const bool wanted = call.kind == Kind::all_reduce || rank_ == call.root;
  const bool needed = size_ > 1 && (call.kind == Kind::all_reduce || rank_ != call.root);
  const ConstBytes input = bytes_of(call.input.flat);
  const std::size_t piece = piece_for(1, element_size(call));

  steps_.begin(sign(call, rank_, size_), {1, std::min(piece, input.size())},
               std::bit_cast<std::uint64_t>(call.reduction.factor));
  for (std::size_t at = 0; at == 0 || at < input.size(); at += piece) {
    const ConstBytes own = window(input, at, piece);
    if (needed) put(steps_.outgoing(0), own);
    steps_.post();
    steps_.await();
    if (wanted) combine(call, false, own, bytes_of(call.output.flat).data() + at, nullptr);
  }
}

/// Rank r reduces everyone's `input(r)` into its `output(r)`. In all but reduce_scatter it then posts the result for
/// the others' `output(r)`, along with the next piece of input, so that each piece costs one step.
template <class Input, class Output>
void Collectives::reduce_slices(const Call& call, Input input, Output output) {
  const bool distribute = call.kind != Kind::reduce_scatter;
  const int result_lane = size_ - 1;
  const int lanes = distribute ? size_ : size_ - 1;
  const std::size_t piece = piece_for(lanes, element_size(call));
  std::size_t longest = 0;
  for (int rank = 0; rank < size_; ++rank) longest = std::max(longest, input(rank).size());
  const std::size_t end = distribute ? longest + piece : longest;

  steps_.begin(sign(call, rank_, size_), {lanes, std::min(piece, longest)},
               std::bit_cast<std::uint64_t>(call.reduction.factor));
  for (std::size_t at = 0; at == 0 || at < end; at += piece) {
    for (int lane = 0; lane < size_ - 1; ++lane) {
      put(steps_.outgoing(lane), window(input(after(rank_, lane + 1, size_)), at, piece));
    }
    steps_.post();
    steps_.await();

    const ConstBytes own = window(input(rank_), at, piece);
    std::byte* kept = window(output(rank_), at, piece).data();
    std::byte* posted = distribute ? steps_.outgoing(result_lane) : nullptr;
    if (kept == nullptr) std::swap(kept, posted);
    combine(call, true, own, kept, posted);

    for (int distance = 1; distribute && at > 0 && distance < size_; ++distance) {
      const int peer = after(rank_, distance, size_);
      get(window(output(peer), at - piece, piece), steps_.incoming(peer, result_lane));
    }
  }
}

void Collectives::reduce(const Call& call) {
  const ConstBytes input = bytes_of(call.input.flat);
  if (input.size() <= tuning_.longest_whole || size_ == 1) return reduce_whole(call);

  const Bytes output = shape_of(call, rank_).output == Side::unused ? Bytes() : bytes_of(call.output.flat);
  const std::size_t slice = round_up(round_up((input.size() + size_ - 1) / size_, line), element_size(call));
  reduce_slices(
      call, [&](int rank) { return window(input, rank * slice, slice); },
      [&](int rank) { return window(output, rank * slice, slice); });
}

void Collectives::run(const Call& call) {
  const bool root = rank_ == call.root;
  const auto input = [&](int) { return bytes_of(call.input.flat); };
  const auto output = [&](int) { return bytes_of(call.output.flat); };
  const auto input_block = [&](int rank) { return bytes_of(call.input.block(rank, size_)); };
  const auto output_block = [&](int rank) { return bytes_of(call.output.block(rank, size_)); };
  const auto output_from_root = [&](int rank) { return rank == call.root ? output(rank) : Bytes(); };
  const auto only_if = [](bool condition, auto blocks) {
    return [=](int rank) { return condition ? blocks(rank) : decltype(blocks(rank))(); };
  };

  switch (call.kind) {
    case Kind::barrier: return meet(sign(call, rank_, size_));
    case Kind::broadcast: return move(call, false, only_if(root, output), output_from_root);
    case Kind::gather: return move(call, false, input, only_if(root, output_block));
    case Kind::all_gather: return move(call, false, input, output_block);
    case Kind::scatter: return move(call, true, only_if(root, input_block), output_from_root);
    case Kind::all_to_all: return move(call, true, input_block, output_block);
    case Kind::reduce:
    case Kind::all_reduce: return reduce(call);
    case Kind::reduce_scatter: return reduce_slices(call, input_block, output);
  }
}

Agreement Collectives::agree(const Call& call, std::uint8_t flags) {
  meet(sign(call, rank_, size_), longest_block(call, rank_, size_) << 8 | flags);
  for (int rank = 0; rank < size_; ++rank) flags |= static_cast<std::uint8_t>(steps_.note(rank));
  return {longest_note() >> 8, flags};
}

void Collectives::refuse() { meet(refused); }

}  // namespace colligo::host
