// Prefix reductions over the ranks of a group.
#pragma once

#include <colligo/group.hpp>
#include <memory>
#include <optional>

namespace colligo {

struct ScanOptions {
  /// Leaves out this rank's own input. Rank 0 then gets the op's identity, such as 0 for a sum. `avg` and custom
  /// reductions have none, and leave its output as it is.
  bool exclusive = false;
  std::optional<Duration> timeout{};    ///< Overrides the group's timeout, for each of the scan's collectives.
  std::optional<Backend> backend{};     ///< Overrides the group's backend.
  std::shared_ptr<const void> owner{};  ///< As `Call::owner`.
  const char* function = nullptr;       ///< As `Label::function`.
};

/// A collective that gives rank r the reduction of the inputs of ranks 0 to r, along the fixed tree over those ranks,
/// wherever they run. The buffers are in host memory, and may be the same. The group has at most 1,024 ranks.
COLLIGO_API void scan(const Group& group, Buffer output, ConstBuffer input, Reduction op = {},
                      ScanOptions options = {});
COLLIGO_API Work scan_async(const Group& group, Buffer output, ConstBuffer input, Reduction op = {},
                            ScanOptions options = {});

}  // namespace colligo
