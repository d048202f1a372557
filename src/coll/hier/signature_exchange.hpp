#pragma once

#include <array>
#include <optional>

#include "coll/hier/topology.hpp"
#include "coll/net/primitives.hpp"
#include "coll/net/recursive_doubling.hpp"
#include "coll/shm/collectives.hpp"
#include "kernels/accumulation.hpp"

namespace colligo::coll {

/// Compares the ranks' signatures at the start of every collective across hosts. Its communication pattern is the same
/// for every call, so it completes even if the ranks made different calls. It also carries a short payload, so a small
/// collective needs no other communication.
///
/// On each host, local rank 0 merges the local ranks' messages, merges the result with the other hosts' by recursive
/// doubling, and posts the outcome to the local ranks.
class SignatureExchange {
 public:
  /// The maximum bytes of the merged payload.
  static constexpr std::size_t capacity = 256 << 10;

  struct Outcome {
    CallSummary summary;
    Bytes payload;  ///< Valid until the next exchange.
  };

  /// `local` is null for a rank that is alone on its host.
  SignatureExchange(const Topology& topology, NetPrimitives& net, ShmPrimitives* local);

  /// Where to write this rank's payload. There must be fewer than `capacity` bytes among all ranks, if they agree.
  std::byte* payload(std::size_t length) { return (own_ = room(0).first(sizeof(Head) + length)).data() + sizeof(Head); }

  /// Reduces the payloads with `accumulation`, or concatenates them host by host if that is null. The result has
  /// `length` bytes. Throws `Disagreement` if the signatures do not agree.
  Outcome exchange(Signature signature, CallSummary summary, const kernels::Accumulation* accumulation,
                   std::size_t length);

  SignatureOverride signature_override;  ///< For the next exchange.

 private:
  struct Head {
    Signature signature;
    std::uint64_t longest;
    std::uint32_t flags;
    std::uint32_t discord;
  };

  Bytes room(std::size_t index) { return rooms_.at(index).take(sizeof(Head) + capacity); }
  Bytes merge(std::span<const ConstBytes> messages, const kernels::Accumulation* accumulation);
  Bytes cross(Bytes own, const kernels::Accumulation* accumulation);

  const Topology& topology_;
  NetPrimitives& net_;
  ShmPrimitives* local_;
  std::vector<Move> moves_;
  std::array<Scratch, 3> rooms_;  // This rank's message, the next merge's result, and a peer's message.
  Bytes own_;
  std::vector<ConstBytes> messages_;
  std::vector<const std::byte*> sources_;
};

}  // namespace colligo::coll
