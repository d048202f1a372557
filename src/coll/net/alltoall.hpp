// Exchanges in which each rank has a block of its own for each other: gather, scatter and all_to_all.
#pragma once

#include <functional>

#include "coll/net/primitives.hpp"

namespace colligo::coll {

struct AlltoallBlocks {
  int rank;
  int ranks;
  std::function<ConstBytes(int peer)> sent;
  std::function<Bytes(int peer)> received;  ///< May be the same memory as `sent(peer)`.
};

/// Each block goes straight to its rank, so it crosses the network once. This rank's own is left alone.
void exchange_directly(NetPrimitives& net, const AlltoallBlocks& exchange, Scratch& scratch);

/// Blocks of at most `longest` bytes hop by the binary digits of their distance (Bruck's method): ceil(log2(ranks))
/// rounds, with two links each. This rank's own is left alone.
void exchange_in_hops(NetPrimitives& net, const AlltoallBlocks& exchange, std::size_t longest, Scratch& scratch);

}  // namespace colligo::coll
