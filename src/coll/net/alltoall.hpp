// Network algorithms for collectives with a separate block for each pair of ranks: gather, scatter and all_to_all.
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

/// Pairwise exchange: sends each block straight to its rank, so it crosses the network once. Does not copy this rank's
/// own block. Blocks are cut into pieces of `piece` bytes, which must be the same on all ranks. The first piece of
/// every block goes first, then the second, and so on, so that all links stay busy. Two batches of about `batch_bytes`
/// are in flight.
void exchange_directly(NetPrimitives& net, const AlltoallBlocks& exchange, std::size_t piece, std::size_t batch_bytes,
                       Scratch& scratch);

/// Bruck's algorithm, for blocks of at most `longest` bytes. In round k a block moves 2^k ranks ahead if bit k of its
/// distance is set, so a distance of 5 is a hop of 1 and a hop of 4. Takes ceil(log2(ranks)) rounds, each with one send
/// and one recv. Does not copy this rank's own block.
void exchange_in_hops(NetPrimitives& net, const AlltoallBlocks& exchange, std::size_t longest, Scratch& scratch);

}  // namespace colligo::coll
