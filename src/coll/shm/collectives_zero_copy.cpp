// Zero-copy collectives, in which ranks access each other's allocated buffers directly and bypass the slots. Each
// returns false, with the buffers unchanged, unless all ranks can use zero-copy.
#include "coll/shm/collectives.hpp"
#include "util/shape.hpp"

namespace colligo::coll {

bool Collectives::move_zero_copy(const Call& call, const Inputs& sent, const Outputs& received) {
  for (int distance = 1; distance < size_; ++distance) {
    // In place, an all_to_all would overwrite a block while the peer reads it.
    const int peer = primitives_.after(distance);
    if (!sent(peer).empty() && sent(peer).data() == received(peer).data()) return false;
  }
  const Signature signature = sign(call, rank_, size_);
  const auto use = [&] {
    // Copy piece by piece, so that all readers of a block reach each piece at about the same time, and it is fetched
    // from memory only once.
    const std::size_t piece = piece_for(1, 1, tuning_.chunk);
    for (std::size_t at = 0, longest = longest_block(call, rank_, size_); at < longest; at += piece) {
      for (int distance = 0; distance < size_; ++distance) {
        const int from = primitives_.after(distance);
        const Bytes to = window(received(from), at, piece);
        if (!to.empty()) copy_engine_.deliver(to, (from == rank_ ? sent(rank_).data() : registered_.input(from)) + at);
      }
    }
    primitives_.meet(signature);
  };
  return registered_.try_zero_copy({signature, sent}, std::cref(use));
}

/// Reduces all ranks' inputs, from `at` to the end of this rank's `input`, into the same place in all `outputs`.
void Collectives::combine_zero_copy(const Call& call, ConstBytes input, std::size_t at,
                                    std::span<std::byte* const> outputs) {
  const std::size_t piece = piece_for(1, element_size(call), tuning_.chunk);
  for (int rank = 0; rank < size_; ++rank) factors_[rank] = registered_.factor(rank);
  for (; at < input.size(); at += piece) {
    const std::size_t length = std::min(piece, input.size() - at);
    for (int rank = 0; rank < size_; ++rank)
      sources_[rank] = (rank == rank_ ? input.data() : registered_.input(rank)) + at;
    std::byte* const result = outputs[0] + at;
    std::byte* const copy = outputs.size() > 1 ? outputs[1] + at : nullptr;
    copy_engine_.reduce(sample_of(call).dtype, call.reduction, {sources_, factors_.data(), result, copy, length});
    for (std::byte* output : window(outputs, 2, size_)) copy_engine_.copy(output + at, {result, length});
  }
}

/// Each rank reduces its slice straight into every rank's output. Peers may write only whole pages of an output, so the
/// unaligned head and tail go through the slots.
bool Collectives::reduce_zero_copy(const Call& call, ConstBytes input, Bytes output) {
  const auto use = [&] {
    const std::size_t element = element_size(call);
    auto [start, end] = registered_.writable(input.size());
    start = round_up(start, element);
    end = std::max(start, end / element * element);

    std::size_t count = 0;
    if (!output.empty()) outputs_[count++] = output.data();
    for (int distance = 1; distance < size_; ++distance) {
      if (std::byte* theirs = registered_.output(primitives_.after(distance))) outputs_[count++] = theirs;
    }
    const std::size_t slice = slice_of(call, end - start);
    const std::size_t at = start + rank_ * slice;
    combine_zero_copy(call, input.first(std::min(end, at + slice)), at, std::span(outputs_).first(count));

    if (start > 0) reduce_staged(call, input.first(start), window(output, 0, start));
    reduce_staged(call, input.subspan(end), window(output, end, SIZE_MAX));
  };
  const auto to_all = [&](int) { return input; };
  return registered_.try_zero_copy({sign(call, rank_, size_), to_all, output, call.reduction.factor}, std::cref(use));
}

bool Collectives::reduce_scatter_zero_copy(const Call& call, const Inputs& input, Bytes output) {
  const Signature signature = sign(call, rank_, size_);
  const auto use = [&] {
    combine_zero_copy(call, input(rank_), 0, std::array{output.data()});
    primitives_.meet(signature);
  };
  return registered_.try_zero_copy({signature, input, {}, call.reduction.factor}, std::cref(use));
}

}  // namespace colligo::coll
