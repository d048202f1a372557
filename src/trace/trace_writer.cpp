#include "trace/trace_writer.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/resource.h>

#include <filesystem>
#include <tuple>

#include "util/deadline.hpp"
#include "util/log.hpp"
#include "util/process.hpp"
#include "util/rank_format.hpp"
#include "util/settings.hpp"

namespace colligo::trace {
namespace {

namespace fs = std::filesystem;

template <class AnyClock = Clock>
std::int64_t now() {
  return Duration(AnyClock::now().time_since_epoch()).count();
}

std::string on_one_line(std::string_view text) {
  constexpr std::size_t longest = 1024;
  std::string line;
  for (const char letter : clip(text, longest)) {
    if (letter == '\\' || letter == '\n') line += '\\';
    line += letter == '\n' ? 'n' : letter;
  }
  return line;
}

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

std::shared_ptr<TraceWriter> TraceWriter::open(const Author& author) {
  const auto folder = settings::read(settings::trace);
  return folder ? std::make_shared<TraceWriter>(*folder, author) : nullptr;
}

TraceWriter::TraceWriter(const std::string& folder, const Author& author)
    : folder_(folder),
      stem_(fmt::format("{}-{}-{}", author.job, author.rank, getpid())),
      author_(fmt::format("{} {} {} {} {} {} {}", author.job, author.rank, author.size, getpid(), author.clock,
                          now<std::chrono::system_clock>() - now(), on_one_line(host_name()))) {
  // Keeps each file within RLIMIT_FSIZE. A write beyond it would raise SIGXFSZ, which ends the process.
  if (rlimit files{}; getrlimit(RLIMIT_FSIZE, &files) == 0) limit_ = std::min<rlim_t>(limit_, files.rlim_cur);
  std::error_code trouble;
  const fs::path whole = fs::absolute(folder, trouble);  // The process may change its directory.
  if (!trouble) fs::create_directories(whole, trouble);
  if (trouble) {
    give_up(trouble.message());
  } else {
    folder_ = whole;
    start_part();
  }
}

std::string TraceWriter::path(std::int64_t part) const {
  return fmt::format("{}/{}.{}{}", folder_, stem_, part, trace_extension);
}

void TraceWriter::start_part() {
  if (++part_ >= 2) unlink(path(part_ - 2).c_str());
  Descriptor file(::open(path(part_).c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file) return give_up(last_error());
  file_ = std::move(file);
  bytes_ = 0;
  std::string head = fmt::format("{} {} {}\nprocess {} {}\n", trace_magic, trace_version, trace_marked, part_, author_);
  for (const auto& [key, line] : groups_) head += line;
  write(std::move(head));
}

void TraceWriter::append(std::string line) {
  if (file_ && bytes_ + line.size() >= limit_) {
    write({}, trace_continued_mark);
    if (file_) start_part();
  }
  write(std::move(line));
}

void TraceWriter::write(std::string text, char mark) {
  text += mark;
  if (file_ && bytes_ + text.size() > limit_) give_up("the limit on the size of files is too low");
  for (std::size_t done = 0; file_ && done < text.size();) {
    const ssize_t written = pwrite(file_.get(), &text[done], text.size() - done, static_cast<off_t>(bytes_ + done));
    if (written >= 0) {
      done += written;
    } else if (errno != EINTR) {
      give_up(last_error());
    }
  }
  bytes_ += text.size() - 1;
}

void TraceWriter::give_up(const std::string& reason) {
  // Removes the mark, so that readers know that calls are missing.
  if (file_) std::ignore = ftruncate(file_.get(), static_cast<off_t>(bytes_));
  file_ = Descriptor();
  log_warning(fmt::format("colligo: cannot write to {}={:?}: {}; going on without a timeline", settings::trace, folder_,
                          reason));
}

void TraceWriter::declare(std::uint64_t key, const std::string& name, const std::vector<int>& members) {
  std::string line = fmt::format("group {} {} {}\n", key, rank_ranges(members), on_one_line(name));
  const std::lock_guard lock(mutex_);
  append(line);
  groups_[key] = std::move(line);
}

void TraceWriter::forget(std::uint64_t key) {
  const std::lock_guard lock(mutex_);
  groups_.erase(key);
}

std::uint64_t TraceWriter::begin_collective(std::uint64_t key, std::int64_t number, const Entry& entry) {
  const std::lock_guard lock(mutex_);
  append(fmt::format("call {} {} {} {} {}\n", now(), ++last_id_, key, number, entry.text()));
  return last_id_;
}

std::uint64_t TraceWriter::begin_message(std::uint64_t key, const Entry& entry, bool blocking) {
  const std::lock_guard lock(mutex_);
  append(fmt::format("{} {} {} {} {} {} {:d} {}\n", entry.verb() == Verb::send ? "send" : "recv", now(), ++last_id_,
                     key, entry.rank(), entry.tag, blocking, entry.text()));
  return last_id_;
}

void TraceWriter::end(std::uint64_t id, bool succeeded, const Received& received) {
  const std::lock_guard lock(mutex_);
  append(fmt::format("{} {} {} {} {}\n", succeeded ? "done" : "failed", now(), id, received.source, received.tag));
}

}  // namespace colligo::trace
