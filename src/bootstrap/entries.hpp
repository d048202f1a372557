// The rules that every store applies to its keys and values.
#pragma once

#include <algorithm>
#include <charconv>
#include <colligo/common.hpp>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "util/deadline.hpp"
#include "util/process.hpp"

namespace colligo::bootstrap {

inline constexpr std::size_t max_key_bytes = 4 << 10;
inline constexpr std::size_t max_value_bytes = 16 << 20;

/// How long a store may take to return values that are set, in a call whose timeout is only for them to be set.
inline constexpr std::chrono::seconds read_limit(30);

/// Throws InvalidArgument if a key or value is too long, and Error in a child forked since `fork_guard`.
void check_request(const ForkGuard& fork_guard, std::string_view key, std::string_view value = {});

/// Parses `text` as an integer and adds `amount`. Throws InvalidArgument if it is no integer or the sum would overflow.
std::int64_t counter_plus(std::string_view key, std::string_view text, std::int64_t amount);

[[noreturn]] void throw_key_not_set(std::string_view key, Duration timeout);

/// The deadline for reaching the store's data: `timeout`, but at least 500 ms. A very short timeout only asks whether a
/// key is set by now, and a busy machine must not turn that answer into "no".
inline Deadline access_deadline(Duration timeout) {
  return Deadline(std::max<Duration>(timeout, std::chrono::milliseconds(500)));
}

template <class Integer>
std::optional<Integer> parse_integer(std::string_view text) {
  Integer value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

}  // namespace colligo::bootstrap
