// Several calls on host memory as one collective.
#pragma once

#include <colligo/call.hpp>
#include <functional>
#include <span>
#include <string>

#include "util/bytes.hpp"

namespace colligo::comm {

/// What is wrong with `calls` on this rank, or nothing.
std::string check_coalesced(std::span<const Call> calls, int rank, int ranks);

/// Carries out lists of valid calls. Short neighbours that are alike are packed end to end and travel as one call,
/// which changes no bit: a result does not depend on its offset. Used only by the running collective.
class Coalescer {
 public:
  using Run = std::function<void(const Call&)>;

  /// `run` carries out one call.
  Coalescer(Run run, int rank, int ranks, std::size_t longest_packed);

  /// The first call that this hands to `run` touches none of the caller's outputs, so it may bear the list's check.
  void run(std::span<const Call> calls);

 private:
  std::size_t count_packable(std::span<const Call> calls) const;
  void run_packed(std::span<const Call> calls);

  Run run_;
  int rank_;
  int ranks_;
  std::size_t longest_packed_;
  Scratch scratch_;
};

}  // namespace colligo::comm
