#include "util/log.hpp"

#include <algorithm>
#include <atomic>
#include <colligo/error.hpp>
#include <cstdio>

#include "util/settings.hpp"

namespace colligo {
namespace {

std::atomic<LogLevel> log_level = LogLevel::warn;  // Guards no data.

}  // namespace

void read_log_level() {
  constexpr std::array<std::string_view, 3> names{"warn", "info", "debug"};
  const std::string given = settings::read(settings::log).value_or("warn");
  std::string lower = given;  // NCCL_DEBUG takes capitals.
  std::ranges::transform(lower, lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
  const auto* const found = std::ranges::find(names, lower);
  if (found == names.end()) {
    throw InvalidArgument(fmt::format("{} must be warn, info or debug, not \"{}\"", settings::log, given));
  }
  log_level = static_cast<LogLevel>(found - names.begin());
}

bool is_logged(LogLevel level) { return level <= log_level; }

// One write, so that the lines of different ranks do not mix.
void log_warning(const std::string& text) { std::fputs((text + '\n').c_str(), stderr); }

}  // namespace colligo
