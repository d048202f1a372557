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

/// For a binding to another interface: how errors, `status` and traces describe a call in that interface's words. What
/// it points to must last as long as the process. Ranks compare only `signature`.
struct Label {
  struct Type {
    const char* name;  ///< "MPI_INT".
    std::size_t size;  ///< In bytes, and not 0. Counts are shown in these units.
  };

  const char* function = nullptr;  ///< "MPI_Allreduce". Without it, `type` and `op` are not shown.
  const Type* type = nullptr;      ///< Null if the buffers are the binding's own, and not worth showing.
  const char* op = nullptr;        ///< "MPI_SUM".
  /// Stands for the types of the data. In a collective, ranks that exchange data must have the same one, unless either
  /// has 0. A message carries it to `Envelope::signature`, and the binding compares it there.
  std::uint16_t signature = 0;
};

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
  Label label{};
};

/// Wildcards for a recv or probe.
inline constexpr int any_source = -1;
inline constexpr std::int64_t any_tag = INT64_MIN;

/// What a recv or probe can learn about its message besides `Received`.
struct Envelope {
  std::uint32_t ticket = 0;     ///< See `MessageOptions::reserve`.
  std::uint16_t signature = 0;  ///< From the send's `Label`.
};

/// The options of one send or recv.
struct MessageOptions {
  std::int64_t tag = 0;
  std::optional<Duration> timeout{};    ///< Overrides the group's timeout. Counts from the post.
  std::shared_ptr<const void> owner{};  ///< As `Call::owner`.
  std::optional<Backend> backend{};     ///< Overrides the group's backend, for device memory only.
  /// For a send: completes only once a recv has matched it, however short it is.
  bool synchronous : 1 = false;
  /// For a probe: hides the message from all other calls, and gives it an `Envelope::ticket`.
  bool reserve : 1 = false;
  /// Follows MPI's looser rules, for a binding that checks messages itself. Host memory only.
  /// - A recv takes a message that is too long, and stores what fits. `Received::bytes` is the message's whole length.
  /// - An asynchronous recv stays posted after its source shuts the group down, so that it can be cancelled. Waiting
  ///   for it fails if nothing else can end the wait.
  /// - A short send is buffered even when many are unreceived.
  /// - The buffer may overlap those of other calls in flight.
  bool lenient : 1 = false;
  /// For a recv: takes the message that was reserved with this ticket, and no other.
  std::uint32_t ticket = 0;
  /// Replaces the group's timeout if `timeout` is unset. Like the group's, it counts only while a thread waits.
  std::optional<Duration> wait_timeout{};
  /// For a recv or probe: where to store the message's envelope. It must outlive the call, as the buffer must.
  Envelope* envelope = nullptr;
  const Label* label = nullptr;  ///< Copied when the call is made.
};

/// What a recv got, or a probe found. The message may be shorter than the buffer.
struct Received {
  int source = any_source;
  std::size_t bytes = 0;
  std::int64_t tag = 0;
};

}  // namespace colligo
