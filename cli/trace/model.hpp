// The data model of `colligo trace`, and the stages that fill it in.
#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <map>
#include <optional>
#include <ostream>
#include <string>
#include <unordered_set>
#include <vector>

namespace colligo::cli::trace {

using Time = std::int64_t;  ///< Nanoseconds: as read, on a host's own clock; once aligned, since 1970.

struct Process;
struct Span;

/// One collective: the span of each member that entered it.
using CollectiveSpans = std::vector<Span*>;

struct Group {
  std::string name;
  std::vector<int> members;                               ///< Ranks in the job, like every rank in this model.
  std::map<std::int64_t, CollectiveSpans> collectives{};  ///< By the call's number.
};

/// One call of one process.
struct Span {
  enum class Type : std::uint8_t { collective, send, recv };
  enum class Outcome : std::uint8_t { unfinished, done, failed };

  Process* process;
  Group* group;
  const std::string* text;
  Time begin;
  Time end;             ///< If unfinished, `align` sets it to `Job::end`.
  std::int64_t number;  ///< A collective's sequence number, or a message's tag.
  int peer = -1;        ///< A message's peer, or -1 if unknown.
  Type type;
  Outcome outcome = Outcome::unfinished;
  bool blocking = true;
  const Span* partner = nullptr;  ///< The other end of a message.
  Time waited_until = 0;          ///< When the last of `awaited` entered the call.
  std::vector<int> awaited{};     ///< The ranks that this call waited for: those that entered last, or never.
};

/// What one rank did after one `init`. A rank that was replaced has several.
struct Process {
  int rank = 0;
  int pid = 0;
  std::string host;
  int clock = 0;
  Time wall_offset = 0;
  bool trimmed = false;      ///< Its earliest calls are no longer on file.
  bool cut_short = false;    ///< Its latest calls are missing, so nothing is known of it after its last line.
  std::deque<Span> spans{};  ///< In the order in which they began.
};

struct Job {
  std::string id;
  int size = 0;
  std::deque<Process> processes{};  ///< By rank.
  std::map<std::uint64_t, Group> groups{};
  std::unordered_set<std::string> texts{};
  Time begin = 0;  ///< Set by `align`: the start of the first call,
  Time end = 0;    ///< and the latest time in any trace.
  /// Set by `find_waits` if some trace is cut short: the first time at which one ends. No later wait is charged.
  std::optional<Time> known_until{};
};

/// Reads every job with a trace in `folder`. Warns on standard error about anything that it skips.
std::deque<Job> read_jobs(const std::filesystem::path& folder);

/// Puts all of a job's times on one clock.
void align(Job& job);

/// Pairs messages, and finds whom each span waited for.
void find_waits(Job& job);

/// For each rank, the time during which it kept at least one other waiting.
std::map<int, Time> blame(const Job& job);

std::string summary(const Job& job);

/// In the JSON format of Chrome's traces, which Perfetto opens.
void write_events(const std::vector<const Job*>& jobs, std::ostream& out);

}  // namespace colligo::cli::trace
