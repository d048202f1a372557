// Carries the ranks' output to the launcher's, a whole line at a time.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "util/deadline.hpp"
#include "util/descriptor.hpp"

namespace colligo::cli {

/// What a standard stream leads to in the end.
struct TerminalInfo {
  bool terminal = false;
  unsigned short rows = 0;
  unsigned short columns = 0;
};
using Terminals = std::array<TerminalInfo, 3>;
Terminals own_terminals();

/// Works on a thread of its own, so that a slow reader holds up the ranks that write, but never the launcher.
class IoForwarder {
 public:
  explicit IoForwarder(const Terminals& terminals = own_terminals());

  /// Returns what a rank writes to in place of `stream`, which is 1 or 2.
  Descriptor open(int stream, std::string tag);
  /// Before `start`: takes in another host's forwarder, which `finish` lets run to its end.
  void adopt(int stream, Descriptor socket);
  /// `on_done` is called on the forwarder's thread after `finish`, when all has been written.
  void start(std::function<void()> on_done);

  /// Adds a line of the launcher's own to standard error, after what the ranks have written by now.
  void say(const std::string& text);
  /// Nobody writes any more.
  void finish();

  bool done() const { return done_; }
  /// Whether output was lost to anything but a reader who left.
  bool failed() const { return failed_; }

 private:
  struct Source {
    Descriptor input;
    int stream;
    std::string tag;
    bool remote = false;
    std::string held{};  // The start of a line.
    Clock::time_point held_since{};
  };
  struct Sink : TerminalInfo {
    bool closed = false;
    const Source* open_line = nullptr;  // Whose unfinished line was written last.
  };

  void run();
  void await_input();
  bool read(Source& source);
  void emit(Source& source, std::size_t bytes);
  void write(int stream, std::string_view bytes);

  std::deque<Source> sources_;  // They never move, as a sink may point at one.
  Source own_{{}, 2, ""};
  std::array<Sink, 3> sinks_;
  bool one_file_ = false;  // Both streams lead to the same place, and so share their lines.
  Descriptor wake_;

  std::mutex mutex_;  // Guards these three.
  std::vector<Source> opened_;
  std::string said_;
  bool finishing_ = false;

  std::atomic<bool> failed_ = false;  // Set before `done_`, and read after it.
  std::atomic<bool> done_ = false;    // Set by the forwarder's thread as its last write; pairs with `done()`.
};

}  // namespace colligo::cli
