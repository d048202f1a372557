// Several calls on host memory as one collective.
#pragma once

#include <colligo/call.hpp>
#include <functional>
#include <span>
#include <string>

#include "util/bytes.hpp"

namespace colligo::comm {

/// Returns why `calls` is invalid on this rank, or "" if it is valid.
std::string check_coalesced(std::span<const Call> calls, int rank, int ranks);

/// Runs lists of valid calls. Adjacent short calls of the same kind are copied end to end into one buffer, a pack, and
/// run as one call. Results are bitwise the same, because an element's result does not depend on its offset. Used only
/// by the running collective.
class Coalescer {
 public:
  using Run = std::function<void(const Call&)>;

  /// `run` executes one call. A call of more than `longest_packed` bytes is not packed.
  Coalescer(Run run, int rank, int ranks, std::size_t longest_packed);

  /// Runs `calls` in order. The first call passed to `run_` is a pack or a barrier, which writes none of the caller's
  /// outputs, so it can carry the signature of the whole list.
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
