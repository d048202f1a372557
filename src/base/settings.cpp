#include "base/settings.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <colligo/error.hpp>

namespace colligo::settings {

Duration default_timeout() {
  const auto text = read(timeout);
  if (!text) return std::chrono::minutes(30);
  double value = 0;
  const char* end = text->data() + text->size();
  if (std::from_chars(text->data(), end, value).ptr != end || !(value > 0)) {
    throw InvalidArgument(fmt::format("{} must be a positive number of seconds, not \"{}\"", timeout, *text));
  }
  constexpr double longest = 1e9;
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(std::min(value, longest)));
}

}  // namespace colligo::settings
