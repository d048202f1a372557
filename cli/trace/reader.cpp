// Reads trace files, each up to its first damaged or incomplete line: its writer may have been killed, or may still be
// writing.
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <colligo/call.hpp>
#include <colligo/error.hpp>
#include <fstream>
#include <tuple>
#include <unordered_map>

#include "run/plan.hpp"
#include "trace/model.hpp"
#include "trace/trace_writer.hpp"

namespace colligo::cli::trace {
namespace {

namespace fs = std::filesystem;

// Upper limits on a host's uptime and on the date, so that sums and differences of a few do not overflow.
constexpr Time max_time = Time{1} << 60;
constexpr Time max_date = Time{1} << 62;

struct Unreadable {
  std::string why;
};

void warn_of(const fs::path& path, const Unreadable& trouble) {
  fmt::print(stderr, "colligo: {:?}: {}\n", path.string(), trouble.why);
}

/// Reads a file's complete lines, word by word.
class Lines {
 public:
  explicit Lines(const fs::path& path) : file_(path), buffer_(max_line) {
    if (!file_) throw Unreadable{std::generic_category().message(errno)};
  }

  bool next() {
    ++number_;
    file_.getline(buffer_.data(), max_line);
    // More may follow a mark, if the writer has replaced it since it was read.
    if (file_.eof() || buffer_[0] == colligo::trace::trace_end_mark) {
      ending_ = file_.gcount() > 0 ? buffer_[0] : '\n';
      return false;
    }
    require(file_.good());
    rest_ = {buffer_.data(), static_cast<std::size_t>(file_.gcount() - 1)};
    return true;
  }

  /// Once `next` has returned false: the first byte after the last complete line, or a newline if there is none.
  char ending() const { return ending_; }

  std::string_view word() {
    const std::string_view word = rest_.substr(0, rest_.find(' '));
    rest_.remove_prefix(std::min(word.size() + 1, rest_.size()));
    return word;
  }

  template <class Number>
  Number parse(std::string_view word, Number least = std::numeric_limits<Number>::min(),
               Number most = std::numeric_limits<Number>::max()) const {
    Number value{};
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    require(error == std::errc() && end == word.data() + word.size() && value >= least && value <= most);
    return value;
  }

  template <class Number, class... Bounds>
  Number number(Bounds... bounds) {
    return parse<Number>(word(), bounds...);
  }

  std::string text() const {
    std::string text;
    for (std::size_t i = 0; i < rest_.size(); ++i) {
      const bool escaped = rest_[i] == '\\' && i + 1 < rest_.size();
      i += escaped ? 1 : 0;
      text += escaped && rest_[i] == 'n' ? '\n' : rest_[i];
    }
    return text;
  }

  void require(bool sound) const {
    if (!sound) throw Unreadable{fmt::format("line {} is damaged; passing over the rest", number_)};
  }

 private:
  static constexpr std::streamsize max_line = 256 << 10;  // Fits the member list of the largest group, in any order.

  std::ifstream file_;
  std::vector<char> buffer_;
  std::string_view rest_;
  std::size_t number_ = 0;
  char ending_ = 0;
};

/// One file of a process's trace, as its two header lines describe it.
struct Part {
  fs::path path;
  std::int64_t index = 0;
  std::string job{};
  int size = 0;
  Process author{};
  bool marked = false;  // It was written with a mark at its end.

  auto identity() const { return std::tie(job, author.rank, author.pid, author.host); }
};

Part read_head(const fs::path& path, Lines& lines) {
  if (!lines.next() || lines.word() != colligo::trace::trace_magic) throw Unreadable{"it is no timeline"};
  if (const int version = lines.number<int>(); version != colligo::trace::trace_version) {
    throw Unreadable{fmt::format("it has version {} of the format, and this Colligo reads version {}", version,
                                 colligo::trace::trace_version)};
  }
  const bool marked = lines.word() == colligo::trace::trace_marked;
  lines.require(lines.next() && lines.word() == "process");
  Part part{path, lines.number<std::int64_t>(0), std::string(lines.word())};
  part.author.rank = lines.number<int>(0, max_ranks - 1);
  part.size = lines.number<int>(part.author.rank + 1, max_ranks);
  part.author.pid = lines.number<int>();
  part.author.clock = lines.number<int>();
  part.author.wall_offset = lines.number<Time>(-max_time, max_date);
  part.author.host = lines.text();
  part.marked = marked;
  part.author.trimmed = part.index > 0;
  return part;
}

/// Reads the files of one process, in order.
class Reader {
 public:
  Reader(Job& job, Process& process) : job_(job), process_(process) {}

  void read(Lines& lines) {
    while (lines.next()) {
      const std::string_view verb = lines.word();
      if (verb == "group") {
        read_group(lines);
      } else if (verb == "done" || verb == "failed") {
        read_end(lines, verb == "done" ? Span::Outcome::done : Span::Outcome::failed);
      } else {
        lines.require(verb == "call" || verb == "send" || verb == "recv");
        read_begin(lines, verb == "call"   ? Span::Type::collective
                          : verb == "send" ? Span::Type::send
                                           : Span::Type::recv);
      }
    }
  }

 private:
  void read_group(Lines& lines) {
    const auto key = lines.number<std::uint64_t>();
    if (job_.groups.contains(key)) return;
    std::vector<int> members;
    for (std::string_view ranges = lines.word(); !ranges.empty();) {
      const std::string_view range = ranges.substr(0, ranges.find(','));
      ranges.remove_prefix(std::min(range.size() + 1, ranges.size()));
      const int first = lines.parse<int>(range.substr(0, range.find('-')), 0);
      const int last = lines.parse<int>(range.substr(range.find('-') + 1), first, job_.size - 1);
      for (int rank = first; rank <= last; ++rank) members.push_back(rank);
      lines.require(std::ssize(members) <= job_.size);
    }
    job_.groups[key] = {lines.text(), std::move(members)};
  }

  void read_begin(Lines& lines, Span::Type type) {
    const Time time = read_time(lines);
    const auto id = lines.number<std::uint64_t>();
    const auto group = job_.groups.find(lines.number<std::uint64_t>());
    lines.require(group != job_.groups.end());
    const bool message = type != Span::Type::collective;
    const int peer = message ? read_peer(lines, group->second) : -1;
    const auto number = lines.number<std::int64_t>();
    const bool blocking = !message || lines.number<int>(0, 1) == 1;
    const std::string* text = &*job_.texts.insert(lines.text()).first;
    Span& span = process_.spans.emplace_back(Span{&process_, &group->second, text, time, time, number, peer, type});
    span.blocking = blocking;
    if (!message) span.group->collectives[number].push_back(&span);
    open_[id] = &span;
  }

  void read_end(Lines& lines, Span::Outcome outcome) {
    const Time time = read_time(lines);
    const auto open = open_.extract(lines.number<std::uint64_t>());
    if (!open) return;  // The call began in an earlier file, which has been deleted.
    Span& span = *open.mapped();
    if (span.type == Span::Type::recv && outcome == Span::Outcome::done) {
      span.peer = read_peer(lines, *span.group);
      if (span.number == any_tag) span.number = lines.number<std::int64_t>();
    }
    span.end = time;
    span.outcome = outcome;
  }

  Time read_time(Lines& lines) { return latest_ = lines.number<Time>(latest_, max_time); }

  static int read_peer(Lines& lines, const Group& group) {
    const int peer = lines.number<int>(-1, static_cast<int>(group.members.size()) - 1);
    return peer < 0 ? peer : group.members[peer];
  }

  Job& job_;
  Process& process_;
  std::unordered_map<std::uint64_t, Span*> open_;
  Time latest_ = 0;
};

std::vector<Part> list_parts(const fs::path& folder) {
  std::error_code trouble;
  const fs::directory_iterator files(folder, trouble);
  if (trouble)
    throw InvalidArgument(fmt::format("cannot read the folder {:?}: {}", folder.string(), trouble.message()));
  std::vector<Part> parts;
  for (const fs::directory_entry& file : files) {
    if (file.path().extension() != colligo::trace::trace_extension || !file.is_regular_file(trouble)) continue;
    try {
      Lines lines(file);
      parts.push_back(read_head(file, lines));
    } catch (const Unreadable& unreadable) {
      warn_of(file, unreadable);
    }
  }
  std::ranges::sort(parts, {}, [](const Part& part) { return std::pair(part.identity(), part.index); });
  return parts;
}

}  // namespace

std::deque<Job> read_jobs(const fs::path& folder) {
  std::deque<Job> jobs;
  std::optional<Reader> reader;
  const Part* previous = nullptr;
  bool readable = true;  // False once a part of this process is incomplete, since its later parts would hide the gap.
  for (const std::vector<Part> parts = list_parts(folder); const Part& part : parts) {
    const bool same_process = previous != nullptr && previous->identity() == part.identity();
    if (same_process && previous->index == part.index) continue;  // Skips a duplicate of the previous file.
    readable = !same_process || (readable && part.index - 1 == previous->index);
    previous = &part;
    if (!readable) continue;
    if (jobs.empty() || jobs.back().id != part.job) jobs.push_back({part.job, part.size});
    if (!same_process || !reader) reader.emplace(jobs.back(), jobs.back().processes.emplace_back(part.author));
    char ending = 0;
    try {
      Lines lines(part.path);
      read_head(part.path, lines);
      reader->read(lines);
      ending = lines.ending();
    } catch (const Unreadable& unreadable) {
      warn_of(part.path, unreadable);
    }
    jobs.back().processes.back().cut_short = ending != (part.marked ? colligo::trace::trace_end_mark : '\n');
    readable = ending == (part.marked ? colligo::trace::trace_continued_mark : '\n');
  }
  return jobs;
}

}  // namespace colligo::cli::trace
