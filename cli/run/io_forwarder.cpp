#include "run/io_forwarder.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <termios.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "util/printable.hpp"
#include "util/process.hpp"

namespace colligo::cli {
namespace {

constexpr std::size_t longest_held_line = 16 << 20;  // A longer one goes out in pieces.
constexpr std::size_t pipe_bytes = 64 << 10;
// How long an unfinished line, such as a prompt, is held before it is written to a terminal.
constexpr std::chrono::milliseconds prompt_delay(200);

struct Pipe {
  Descriptor reader;
  Descriptor writer;
};

/// Opens a pseudo-terminal if the launcher's stream is a terminal, and otherwise a pipe. On a terminal, programs flush
/// each line at once.
Pipe open_pipe(const TerminalInfo& terminal_info) {
  if (terminal_info.terminal) {
    constexpr int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
    Descriptor master(posix_openpt(flags));
    Descriptor slave(master && unlockpt(master.get()) == 0 ? ::open(ptsname(master.get()), flags) : -1);
    if (termios mode{}; slave && tcgetattr(slave.get(), &mode) == 0) {
      cfmakeraw(&mode);
      tcsetattr(slave.get(), TCSANOW, &mode);
      const winsize size{terminal_info.rows, terminal_info.columns, 0, 0};
      ioctl(slave.get(), TIOCSWINSZ, &size);
      return {std::move(master), std::move(slave)};
    }
  }
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "open a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

/// Whether a carriage return at `at` redraws the line, as a progress bar's does, rather than belong to a CRLF.
bool redraws(std::string_view text, std::size_t at) {
  return text[at] == '\r' && at + 1 < text.size() && text[at + 1] != '\n';
}

/// The length of the prefix of `text` that can be written: through the last newline, or up to the last redraw. Searches
/// no further back than `from`.
std::size_t finished_bytes(std::string_view text, std::size_t from) {
  for (std::size_t at = text.size(); at-- > from;) {
    if (text[at] == '\n') return at + 1;
    if (redraws(text, at)) return at;
  }
  return 0;
}

}  // namespace

Terminals own_terminals() {
  Terminals terminals;
  for (const int stream : {1, 2}) {
    winsize size{};
    ioctl(stream, TIOCGWINSZ, &size);
    terminals[stream] = {isatty(stream) != 0, size.ws_row, size.ws_col};
  }
  return terminals;
}

IoForwarder::IoForwarder(const Terminals& terminals)
    : wake_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "open an eventfd")) {
  for (const int stream : {1, 2}) sinks_[stream] = {terminals[stream]};
}

Descriptor IoForwarder::open(int stream, std::string tag) {
  Pipe pipe_ends = open_pipe(sinks_[stream]);
  fcntl(pipe_ends.reader.get(), F_SETFL, O_NONBLOCK);
  const std::lock_guard lock(mutex_);
  opened_.push_back({std::move(pipe_ends.reader), stream, std::move(tag)});
  eventfd_write(wake_.get(), 1);
  return std::move(pipe_ends.writer);
}

void IoForwarder::adopt(int stream, control::Socket socket) { sources_.push_back({{}, stream, "", std::move(socket)}); }

void IoForwarder::redirect(int stream, control::Socket socket) { sinks_[stream].socket = std::move(socket); }

void IoForwarder::start(std::function<void()> on_done) {
  std::array<struct stat, 3> files{};
  for (const int stream : {1, 2}) fstat(sinks_[stream].socket ? sinks_[stream].socket.get() : stream, &files[stream]);
  one_file_ = files[1].st_dev == files[2].st_dev && files[1].st_ino == files[2].st_ino;
  // Never joined: it may be stuck in a write when the process has to end.
  start_thread("colligo-relay", [this, on_done = std::move(on_done)] {
    run();
    done_ = true;
    on_done();
  }).detach();
}

void IoForwarder::say(const std::string& text) {
  const std::lock_guard lock(mutex_);
  said_ += fmt::format("colligo: {}\n", printable_lines(text));
  eventfd_write(wake_.get(), 1);
}

void IoForwarder::finish() {
  const std::lock_guard lock(mutex_);
  finishing_ = true;
  eventfd_write(wake_.get(), 1);
}

void IoForwarder::run() {
  for (bool last = false; !last;) {
    await_input();
    {
      const std::lock_guard lock(mutex_);
      for (Source& source : std::exchange(opened_, {})) sources_.push_back(std::move(source));
      own_.held = std::exchange(said_, {});
      last = finishing_;
    }
    last = last && std::ranges::none_of(sources_, [](const Source& source) { return !!source.socket; });
    if (!last && own_.held.empty()) continue;
    for (Source& source : sources_) {
      const bool remote = !!source.socket;
      // Drains the source first, so that its output precedes the launcher's messages. The reads are bounded, since a
      // rank may still be writing, but cover more than a pipe or terminal holds.
      for (int reads = 0; reads < 32 && read(source);) ++reads;
      if (last) emit(source, source.held.size());
      // Wakes the loop again, to see whether this was the last open remote source.
      if (!last && remote && !source.socket) eventfd_write(wake_.get(), 1);
    }
    if (last) {
      const std::lock_guard lock(mutex_);
      own_.held += said_;  // Includes any error message from those last writes.
    }
    emit(own_, own_.held.size());
  }
  for (const Sink& sink : sinks_) {
    if (sink.socket) shutdown(sink.socket.get(), SHUT_WR);
  }
}

void IoForwarder::await_input() {
  std::vector<pollfd> watched;
  int timeout = -1;
  for (Source& source : sources_) {
    const Sink& sink = sinks_[source.stream];
    if (sink.terminal && Clock::now() >= source.held_since + prompt_delay) emit(source, source.held.size());
    if (sink.terminal && !source.held.empty()) timeout = prompt_delay.count() / 4;
    watched.push_back({source.descriptor(), POLLIN, 0});
  }
  if (std::ranges::any_of(sources_, &Source::has_more)) timeout = 0;
  watched.push_back({wake_.get(), POLLIN, 0});
  poll(watched.data(), watched.size(), timeout);
  eventfd_t count = 0;
  if (watched.back().revents != 0) eventfd_read(wake_.get(), &count);
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    if (watched[i].revents != 0 || sources_[i].has_more) read(sources_[i]);
  }
  for (Source& source : sources_) {
    // Closes the source if its sink is closed, so that the rank gets a broken pipe as it would without the launcher.
    if (sinks_[source.stream].closed) source.close();
  }
}

bool IoForwarder::read(Source& source) {
  if (source.descriptor() < 0) return false;
  std::array<char, pipe_bytes> buffer;
  const auto count = source.socket ? source.socket.recv(std::as_writable_bytes(std::span(buffer)))
                                   : ::read(source.pipe.get(), buffer.data(), buffer.size());
  source.has_more = count == std::ssize(buffer);
  if (count <= 0) {
    if (count < 0 && errno == EAGAIN) return false;
    source.close();
    emit(source, source.held.size());
    return false;
  }
  const std::size_t known = source.held.size();
  if (known == 0) source.held_since = Clock::now();
  source.held.append(buffer.data(), count);
  emit(source, finished_bytes(source.held, known == 0 ? 0 : known - 1));
  if (source.held.size() > longest_held_line) emit(source, source.held.size());
  return true;
}

void IoForwarder::emit(Source& source, std::size_t bytes) {
  if (bytes == 0) return;
  const Source*& open_line = sinks_[one_file_ ? 1 : source.stream].open_line;
  std::string text = open_line != nullptr && open_line != &source ? "\n" : "";
  if (source.tag.empty()) {
    text.append(source.held, 0, bytes);
  } else {
    bool at_start = open_line != &source;
    for (std::size_t at = 0; at < bytes; ++at) {
      const bool redraw = redraws(source.held, at);
      if (at_start && !redraw) text += source.tag;
      text += source.held[at];
      at_start = redraw || source.held[at] == '\n';
    }
  }
  open_line = text.back() == '\n' ? nullptr : &source;
  source.held.erase(0, bytes);
  source.held_since = Clock::now();
  write(source.stream, text);
}

void IoForwarder::write(int stream, std::string_view bytes) {
  control::Socket& socket = sinks_[stream].socket;
  while (!bytes.empty() && !sinks_[stream].closed) {
    const auto count =
        socket ? socket.send(std::as_bytes(std::span(bytes))) : ::write(stream, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno == EAGAIN) {
      pollfd watched{socket ? socket.get() : stream, POLLOUT, 0};
      poll(&watched, 1, -1);
    } else if (const int code = errno; code != EINTR) {
      sinks_[stream].closed = true;
      if (code == EPIPE || code == ECONNRESET) return;
      failed_ = true;
      say(fmt::format("cannot write the ranks' output: {}", std::generic_category().message(code)));
    }
  }
}

}  // namespace colligo::cli
