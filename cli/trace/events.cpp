// Writes Chrome trace events. Each rank appears as a process. For each group it has one track for collectives, and as
// many tracks for messages as are needed to keep them from overlapping.
#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <unordered_map>
#include <utility>

#include "format.hpp"
#include "json.hpp"
#include "trace/model.hpp"
#include "util/rank_format.hpp"

namespace colligo::cli::trace {
namespace {

class Writer {
 public:
  Writer(std::ostream& out, Time origin) : out_(out), origin_(origin) {}

  void write(const Process& process, const std::string& prefix) {
    pid_ = ++last_id_;
    tracks_.clear();
    name("process_name", 0,
         fmt::format("{}rank {} (host {}, pid {})", prefix, process.rank, process.host, process.pid));
    emit(R"("ph":"M","name":"process_sort_index","pid":{0},"args":{{"sort_index":{0}}})", pid_);
    for (const Span& span : process.spans) write(span, track_for(span));
  }

 private:
  template <class... Arguments>
  void emit(fmt::format_string<Arguments...> fields, Arguments&&... arguments) {
    out_ << std::exchange(separator_, ",\n") << '{' << fmt::format(fields, std::forward<Arguments>(arguments)...)
         << '}';
  }

  void name(std::string_view what, std::int64_t tid, const std::string& text) {
    emit(R"("ph":"M","name":"{}","pid":{},"tid":{},"args":{{"name":{}}})", what, pid_, tid, json_string(text));
  }

  /// Formats with integer arithmetic, since a double is no longer exact after a day.
  static std::string microseconds(Time time) { return fmt::format("{}.{:03}", time / 1000, time % 1000); }

  std::string place(std::int64_t tid, Time time) const {
    return fmt::format(R"("pid":{},"tid":{},"ts":{})", pid_, tid, microseconds(time - origin_));
  }

  std::int64_t track_for(const Span& span) {
    const bool message = span.type != Span::Type::collective;
    auto& free_from = tracks_[{span.group, message}];
    std::int64_t tid = 0;
    if (!free_from.empty() && (!message || free_from.begin()->first <= span.begin)) {
      tid = free_from.extract(free_from.begin()).value().second;
    } else {
      tid = ++last_id_;
      name("thread_name", tid, span.group->name + (message ? " messages" : ""));
    }
    free_from.emplace(span.end, tid);
    return tid;
  }

  void write(const Span& span, std::int64_t tid) {
    const char* outcome = span.outcome == Span::Outcome::done     ? "done"
                          : span.outcome == Span::Outcome::failed ? "failed"
                                                                  : "unfinished";
    std::string& title = titles_[{span.text, span.outcome}];
    if (title.empty()) {
      title =
          json_string(span.outcome == Span::Outcome::done ? *span.text : fmt::format("{} ({})", *span.text, outcome));
    }
    emit(R"("ph":"X","name":{},{},"dur":{},"args":{{"{}":{},"outcome":"{}"}})", title, place(tid, span.begin),
         microseconds(span.end - span.begin), span.type == Span::Type::collective ? "call" : "tag", span.number,
         outcome);
    if (span.partner != nullptr) {
      const bool sending = span.type == Span::Type::send;
      const auto flow = flows_.emplace(sending ? &span : span.partner, flows_.size() + 1).first->second;
      emit(R"("ph":"{}","bp":"e","cat":"message","name":"message","id":{},{})", sending ? 's' : 'f', flow,
           place(tid, sending ? span.begin : std::max(span.begin, span.end - 1)));
    }
    if (!span.awaited.empty() && span.waited_until > span.begin) {
      emit(R"("ph":"X","name":"waits for {}",{},"dur":{})", name_ranks(span.awaited), place(tid, span.begin),
           microseconds(span.waited_until - span.begin));
    }
  }

  std::ostream& out_;
  Time origin_;
  const char* separator_ = "";
  std::int64_t pid_ = 0;
  // Numbers both processes and tracks. Perfetto treats a track with a process's number as that process's main thread.
  std::int64_t last_id_ = 0;
  std::map<std::pair<const Group*, bool>, std::set<std::pair<Time, std::int64_t>>> tracks_;
  std::map<std::pair<const std::string*, Span::Outcome>, std::string> titles_;
  std::unordered_map<const Span*, std::size_t> flows_;  // The id of each message's flow arrow, keyed by its send.
};

}  // namespace

void write_events(const std::vector<const Job*>& jobs, std::ostream& out) {
  out << R"({"version":1,"displayTimeUnit":"ns","traceEvents":[)" << '\n';
  Writer writer(out, std::ranges::min(jobs, {}, &Job::begin)->begin);
  for (const Job* job : jobs) {
    const std::string prefix = jobs.size() > 1 ? fmt::format("job {}, ", short_name(job->id)) : "";
    for (const Process& process : job->processes) writer.write(process, prefix);
  }
  out << "\n]}\n";
}

}  // namespace colligo::cli::trace
