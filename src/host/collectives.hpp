#pragma once

#include <colligo/call.hpp>
#include <vector>

#include "host/steps.hpp"
#include "host/tuning.hpp"

namespace colligo::host {

/// What ranks learn by comparing a call.
struct Agreement {
  std::size_t longest = 0;  ///< Bytes of the longest block on any rank.
  std::uint8_t flags = 0;   ///< Those that any rank raised.
};

/// The collectives among the ranks of one host. Used by one thread at a time, on calls whose arguments are valid.
///
/// Each method is itself a collective. It returns only if all ranks made the same call, and otherwise throws
/// `Disagreement`, or the group's failure.
class Collectives {
 public:
  explicit Collectives(Turn& turn);

  Steps& steps() { return steps_; }
  void tune(const Tuning& tuning) { tuning_ = tuning; }

  /// Carries out a call on host buffers.
  void run(const Call& call);

  /// Only compares the call, and touches no buffer. The caller gives `flags` their meaning.
  Agreement agree(const Call& call, std::uint8_t flags = 0);

  /// Takes the turn of a call that cannot be made. Returns if all ranks refused theirs.
  void refuse();

 private:
  void meet(Signature signature, std::uint64_t note = 0);
  std::size_t piece_for(int lanes, std::size_t element) const;
  std::size_t longest_note() const;

  template <class Sent, class Received>
  void move(const Call& call, bool personal, Sent sent, Received received);
  void reduce_whole(const Call& call);
  template <class Input, class Output>
  void reduce_slices(const Call& call, Input input, Output output);
  void reduce(const Call& call);
  void combine(const Call& call, bool personal, std::span<const std::byte> own, std::byte* out, std::byte* copy);

  Steps steps_;
  Tuning tuning_;
  int rank_;
  int size_;
  std::vector<const std::byte*> sources_;  // Scratch for `combine`.
  std::vector<double> factors_;
};

}  // namespace colligo::host
