#pragma once

#include <array>
#include <optional>

#include "coll/hier/topology.hpp"
#include "coll/net/primitives.hpp"
#include "coll/net/recursive_doubling.hpp"
#include "coll/shm/collectives.hpp"
#include "kernels/accumulation.hpp"

namespace colligo::coll {

/// The exchange with which every collective across hosts begins. It is the same whatever the call, so ranks that
/// disagree still meet, and it carries a short payload along, so that a small call needs nothing else.
///
/// Each host's first rank merges what its host posted, then merges that with the other hosts' in log(hosts) rounds,
/// and posts the result for its host.
class SignatureExchange {
 public:
  /// The most that may be merged.
  static constexpr std::size_t capacity = 256 << 10;

  struct Outcome {
    CallSummary summary;
    Bytes payload;  ///< The caller's to use until the next exchange.
  };

  /// `local` is null for a rank that is alone on its host.
  SignatureExchange(const Topology& topology, NetPrimitives& net, ShmPrimitives* local);

  /// Where to write this rank's payload. There must be fewer than `capacity` bytes among all ranks, if they agree.
  std::byte* payload(std::size_t length) { return (own_ = room(0).first(sizeof(Head) + length)).data() + sizeof(Head); }

  /// Payloads are folded by `accumulation` if there is one, and otherwise joined end to end, host by host.
  /// Throws `Disagreement`.
  Outcome exchange(Signature signature, CallSummary summary, const kernels::Accumulation* accumulation);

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
