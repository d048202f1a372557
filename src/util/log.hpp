// Log messages on standard error. COLLIGO_LOG sets the level.
#pragma once

#include <fmt/core.h>

#include <string>

namespace colligo {

enum class LogLevel { warn, info, debug };

/// Reads the level from COLLIGO_LOG; each init calls this. Throws InvalidArgument for an unknown level.
void read_log_level();
bool is_logged(LogLevel level);

/// Writes `text`, which begins with "colligo: ", at every level, with its control characters replaced. If standard
/// error is full, returns at once, and the text is written when there is room. Never raises SIGPIPE.
void log_warning(const std::string& text);

/// Writes "colligo: rank RANK: " and the text, where `rank` counts within the job.
template <class... Arguments>
void log_at(LogLevel level, int rank, fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  if (!is_logged(level)) return;
  log_warning(fmt::format("colligo: rank {}: {}", rank, fmt::format(format, std::forward<Arguments>(arguments)...)));
}

}  // namespace colligo
