// The file that COLLIGO_TRACE asks for. cli/trace/reader.cpp reads it, and docs/reference/observing.md defines it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "trace/entry.hpp"
#include "util/descriptor.hpp"

namespace colligo::trace {

inline constexpr std::string_view trace_magic = "colligo-trace";
inline constexpr int trace_version = 1;
inline constexpr std::string_view trace_extension = ".trace";

/// A file whose first line ends with `trace_marked` ends with one of these bytes, unless it was cut short. Each write
/// replaces the mark with its line and a new mark. Readers that do not know the marks ignore them, as a partial line.
inline constexpr std::string_view trace_marked = "marked";
inline constexpr char trace_end_mark = '.';
inline constexpr char trace_continued_mark = '>';  ///< The trace goes on in the next file.

/// Writes one rank's calls since one `init` to a trace file. Thread-safe. It never throws: on an error it prints a
/// warning and stops tracing, so that the job goes on.
///
/// Each line is written with its own system call, so it survives a kill and is visible during a hang. A mapped file
/// would be faster, but raises SIGBUS if the disk fills or the folder is removed over NFS.
class TraceWriter {
 public:
  struct Author {
    std::string job;
    int rank = 0;
    int size = 1;
    int clock = 0;  ///< Equal for the job's ranks that read the same clock.
  };

  /// At this size the trace continues in a new file. Only the last two files are kept.
  static constexpr std::size_t max_file_bytes = std::size_t{64} << 20;

  /// Returns null unless COLLIGO_TRACE is set.
  static std::shared_ptr<TraceWriter> open(const Author& author);
  TraceWriter(const std::string& folder, const Author& author);

  void declare(std::uint64_t key, const std::string& name, const std::vector<int>& members);
  void forget(std::uint64_t key);

  /// Both return a number, never 0, to pass to `end`.
  std::uint64_t begin_collective(std::uint64_t key, std::int64_t number, const Entry& entry);
  std::uint64_t begin_message(std::uint64_t key, const Entry& entry, bool blocking);
  void end(std::uint64_t id, bool succeeded, const Received& received);

 private:
  std::string path(std::int64_t part) const;
  void start_part();
  void append(std::string line);
  void write(std::string text, char mark = trace_end_mark);
  void give_up(const std::string& reason);

  std::string folder_;
  std::string stem_;
  std::string author_;
  std::size_t limit_ = max_file_bytes;

  std::mutex mutex_;
  std::map<std::uint64_t, std::string> groups_;  // The "group" line of each live group. Every new file repeats them.
  Descriptor file_;
  std::int64_t part_ = -1;
  std::size_t bytes_ = 0;  // Without the mark.
  std::uint64_t last_id_ = 0;
};

}  // namespace colligo::trace
