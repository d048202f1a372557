#include "util/log.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <colligo/error.hpp>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>

#include "util/deadline.hpp"
#include "util/printable.hpp"
#include "util/process.hpp"
#include "util/settings.hpp"

namespace colligo {
namespace {

std::atomic<LogLevel> log_level = LogLevel::warn;  // Guards no data.

/// Whether a write to standard error would finish or fail within `milliseconds`, or with -1, waits until it would.
bool stderr_is_ready(int milliseconds) {
  pollfd stream{STDERR_FILENO, POLLOUT, 0};
  return poll(&stream, 1, milliseconds) != 0;
}

void write_to_stderr(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(STDERR_FILENO, text.data(), text.size());
    if (written < 0 && errno != EINTR && (errno != EAGAIN || !stderr_is_ready(-1))) return;
    text.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

/// Writes messages on a thread that lives while there are any. A write to a pipe or a terminal can block for ever, and
/// standard error cannot be made non-blocking, since other processes share that flag. The thread also blocks SIGPIPE.
class LogWriter {
 public:
  /// Never destroyed, because its thread may be blocked at exit. A forked child gets a new one.
  static LogWriter& instance() {
    static std::atomic<LogWriter*> current;  // The exchange below publishes a writer to the loads here.
    LogWriter* writer = current.load();
    if (writer != nullptr && !writer->fork_guard_.forked()) return *writer;
    auto fresh = std::make_unique<LogWriter>();
    fresh->parents_ = writer;
    return current.compare_exchange_strong(writer, fresh.get()) ? *fresh.release() : *writer;
  }

  void write(std::string message) {
    std::unique_lock lock(mutex_);
    if (queue_.size() < max_queued) queue_.push_back(std::move(message));
    try {
      if (!running_) start_thread("colligo-log", [this] { drain(); }).detach();
    } catch (const Error&) {
      return write_without_thread();
    }
    running_ = true;
    [[maybe_unused]] static const int registered = std::atexit([] { instance().begin_exit(); });
    await_drained(lock);
  }

 private:
  static constexpr std::size_t max_queued = 1024;  // Later messages are dropped.
  static constexpr Duration patience = std::chrono::seconds(1);

  /// Waits while standard error has room, so that a message precedes whatever the caller prints next. At exit it also
  /// waits briefly for a slow reader, since the messages would be lost.
  void await_drained(std::unique_lock<std::mutex>& lock) {
    const Deadline deadline = exit_deadline_.value_or(Deadline(patience));
    while (running_ && (exit_deadline_ || stderr_is_ready(0)) && !deadline.passed())
      drained_.wait_for(lock, std::chrono::milliseconds(10));
  }

  void begin_exit() {
    std::unique_lock lock(mutex_);
    exit_deadline_.emplace(patience);
    await_drained(lock);
  }

  /// For a process that is out of threads. Writes only while that can neither block nor raise SIGPIPE.
  void write_without_thread() {
    for (pollfd stream{STDERR_FILENO, POLLOUT, 0};
         !queue_.empty() && poll(&stream, 1, 0) > 0 && stream.revents == POLLOUT; queue_.pop_front())
      write_to_stderr(std::string_view(queue_.front()).substr(0, PIPE_BUF));
  }

  void drain() {
    std::unique_lock lock(mutex_);
    while (!queue_.empty()) {
      const std::string message = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      write_to_stderr(message);  // One write for each, so that the lines of different ranks do not mix.
      lock.lock();
    }
    running_ = false;
    drained_.notify_all();
  }

  ForkGuard fork_guard_;
  const LogWriter* parents_ = nullptr;  // The writer from before a fork, which leak checkers would otherwise report.
  std::mutex mutex_;                    // Guards all below.
  std::condition_variable drained_;
  std::deque<std::string> queue_;
  bool running_ = false;
  std::optional<Deadline> exit_deadline_;
};

}  // namespace

void read_log_level() {
  constexpr std::array<std::string_view, 3> names{"warn", "info", "debug"};
  const std::string given = settings::read(settings::log).value_or("warn");
  std::string lower = given;  // NCCL_DEBUG takes capitals.
  std::ranges::transform(lower, lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
  const auto* const found = std::ranges::find(names, lower);
  if (found == names.end()) {
    throw InvalidArgument(fmt::format("{} must be warn, info or debug, not {:?}", settings::log, given));
  }
  log_level = static_cast<LogLevel>(found - names.begin());
}

bool is_logged(LogLevel level) { return level <= log_level; }

void log_warning(const std::string& text) { LogWriter::instance().write(printable_lines(text) + '\n'); }

}  // namespace colligo
