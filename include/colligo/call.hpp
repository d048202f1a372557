// Calls as values. `Group`'s named methods build these; use them directly to set a timeout, a backend or an owner.
#pragma once

#include <colligo/buffer.hpp>
#include <colligo/reduction.hpp>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace colligo {

enum class Kind : std::uint8_t {
  barrier,
  broadcast,
  reduce,
  all_reduce,
  gather,
  all_gather,
  scatter,
  reduce_scatter,
  all_to_all,
};

COLLIGO_API std::string_view name(Kind kind);

/// One collective. Where the `Group` method takes a single buffer, `output` or `input` is that flat buffer;
/// a broadcast has only an output, which the root reads.
struct Call {
  Kind kind = Kind::barrier;
  Blocks output{};
  ConstBlocks input{};
  Reduction reduction{};
  int root = 0;
  std::optional<Duration> timeout{};  ///< Overrides the group's timeout.
  std::optional<Backend> backend{};   ///< Overrides the group's backend.
  /// Keeps the buffers alive. The library holds it until the call is complete, and may release it on any thread.
  std::shared_ptr<const void> owner{};
  /// For bindings: why the arguments cannot be used. The call uses up a sequence number and fails with this reason.
  std::string refusal{};
};

/// Wildcards for a recv or probe.
inline constexpr int any_source = -1;
inline constexpr std::int64_t any_tag = INT64_MIN;

/// The options of one send or recv.
struct MessageOptions {
  std::int64_t tag = 0;
  std::optional<Duration> timeout{};    ///< Overrides the group's timeout. Counts from the post.
  std::shared_ptr<const void> owner{};  ///< As `Call::owner`.
  std::optional<Backend> backend{};     ///< Overrides the group's backend, for device memory only.
  /// Replaces the group's timeout if `timeout` is unset. Like the group's, it counts only while a thread waits.
  std::optional<Duration> wait_timeout{};
};

/// What a recv got, or a probe found. The message may be shorter than the buffer.
struct Received {
  int source = any_source;
  std::size_t bytes = 0;
  std::int64_t tag = 0;
};

}  // namespace colligo
