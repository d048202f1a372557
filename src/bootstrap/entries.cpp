#include "bootstrap/entries.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>

namespace colligo::bootstrap {

void check_request(const ForkGuard& fork_guard, std::string_view key, std::string_view value) {
  if (fork_guard.forked()) throw Error("a forked child cannot use its parent's store");
  if (key.size() > max_key_bytes) {
    throw InvalidArgument(fmt::format("a store's key may have {} bytes, not {}", max_key_bytes, key.size()));
  }
  if (value.size() > max_value_bytes) {
    throw InvalidArgument(fmt::format("a store's value may have {} bytes, not {}", max_value_bytes, value.size()));
  }
}

std::int64_t counter_plus(std::string_view key, std::string_view text, std::int64_t amount) {
  const auto value = parse_integer<std::int64_t>(text);
  if (!value) throw InvalidArgument(fmt::format("cannot add to key \"{}\": its value is not an integer", key));
  std::int64_t sum = 0;
  if (__builtin_add_overflow(*value, amount, &sum)) {
    throw InvalidArgument(fmt::format("cannot add to key \"{}\": {} + {} overflows 64 bits", key, *value, amount));
  }
  return sum;
}

void throw_key_not_set(std::string_view key, Duration timeout) {
  throw Timeout(fmt::format("key \"{}\" was not set in the store within {:g} s", key, seconds(timeout)));
}

}  // namespace colligo::bootstrap
