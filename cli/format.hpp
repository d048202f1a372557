// Text formatting shared by `colligo status` and `colligo trace`.
#pragma once

#include <fmt/core.h>

#include <colligo/common.hpp>
#include <string>

#include "util/printable.hpp"

namespace colligo::cli {

/// "37 us", "1.2 ms", "4.5 s" or "2 h 05 min".
inline std::string duration_text(Duration duration) {
  const double us = std::chrono::duration<double, std::micro>(duration).count();
  if (us < 1e3) return fmt::format("{:.0f} us", us);
  if (us < 1e6) return fmt::format("{:.1f} ms", us / 1e3);
  const auto seconds = static_cast<long long>(us / 1e6);
  if (seconds < 120) return fmt::format("{:.1f} s", us / 1e6);
  if (seconds < 3600) return fmt::format("{} min {:02} s", seconds / 60, seconds % 60);
  return fmt::format("{} h {:02} min", seconds / 3600, seconds / 60 % 60);
}

/// Enough of a job's random name to tell it from the others.
inline std::string short_name(const std::string& job) { return printable(job.substr(0, 8)); }

}  // namespace colligo::cli
