// A compact record of a call: enough to recognise it, in a few machine words.
#pragma once

#include <colligo/call.hpp>
#include <cstdint>
#include <span>
#include <string>

#include "util/shape.hpp"

namespace colligo::trace {

enum class Verb : std::uint8_t { collective, refused, form, send, recv, coalesced };

struct Entry {
  std::uint64_t what = 0;  ///< The verb, kind, dtype and op in a byte each, and the root or peer above them.
  std::uint64_t count = 0;
  std::int64_t tag = 0;  ///< A message's tag. For a coalesced list, 1 if the list was refused.
  // These are from the call's `Label`.
  const char* function = nullptr;
  const Label::Type* type = nullptr;
  const char* op_name = nullptr;

  static Entry pack(Verb verb, Kind kind, Dtype dtype, Op op, int rank, std::size_t count, std::int64_t tag = 0) {
    const auto byte = [](auto field, int place) {
      return std::uint64_t{static_cast<std::uint8_t>(field)} << 8 * place;
    };
    const std::uint64_t above = std::uint64_t{static_cast<std::uint32_t>(rank)} << 32;
    return {byte(verb, 0) | byte(kind, 1) | byte(dtype, 2) | byte(op, 3) | above, count, tag};
  }

  static Entry of(const Call& call, bool refused) {
    if (refused) return pack(Verb::refused, call.kind, {}, {}, 0, 0).with(call.label);
    const bool by_output =
        call.kind == Kind::broadcast || call.kind == Kind::scatter || call.kind == Kind::reduce_scatter;
    std::size_t count = by_output ? call.output.flat.count : call.input.flat.count;
    if (call.kind == Kind::all_to_all && !call.input.list.empty()) {
      count = 0;
      for (const ConstBuffer& block : call.input.list) count += block.count;
    }
    return pack(Verb::collective, call.kind, sample_of(call).dtype, call.reduction.op, call.root, count)
        .with(call.label);
  }

  static Entry of(std::span<const Call> calls, bool refused) {
    return pack(Verb::coalesced, {}, {}, {}, 0, calls.size(), refused ? 1 : 0);
  }

  static Entry of_message(bool sending, const Buffer& data, int peer, std::int64_t tag) {
    return pack(sending ? Verb::send : Verb::recv, {}, data.dtype, {}, peer, data.count, tag);
  }

  static Entry forming() { return pack(Verb::form, {}, {}, {}, 0, 0); }

  Entry with(const Label& label) const { return {what, count, tag, label.function, label.type, label.op}; }

  Verb verb() const { return static_cast<Verb>(what & 0xff); }
  /// The root or the peer.
  int rank() const { return static_cast<int>(what >> 32); }

  /// "all_reduce float32[4096] sum", or "send int64[2] to 1, tag 7". The count is of this rank's own elements.
  std::string text() const;

  bool operator==(const Entry&) const = default;
};

}  // namespace colligo::trace
