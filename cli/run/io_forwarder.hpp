// Forwards the ranks' output to the launcher's standard streams, a whole line at a time.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "control/socket.hpp"
#include "util/deadline.hpp"
#include "util/descriptor.hpp"

namespace colligo::cli {

/// Whether one of the launcher's standard streams is a terminal, and its size.
struct TerminalInfo {
  bool terminal = false;
  unsigned short rows = 0;
  unsigned short columns = 0;
};
using Terminals = std::array<TerminalInfo, 3>;
Terminals own_terminals();

/// Runs on a thread of its own, so that a slow reader blocks the ranks that write, but never the launcher.
class IoForwarder {
 public:
  explicit IoForwarder(const Terminals& terminals = own_terminals());

  /// Returns what a rank writes to in place of `stream`, which is 1 or 2.
  Descriptor open(int stream, std::string tag);
  /// Adds `socket`, which carries another host's output, as a source. Call before `start`. After `finish`, such sources
  /// are still read to their end.
  void adopt(int stream, control::Socket socket);
  /// Sends the output for `stream` to `socket`, unless that is empty, and ends the connection after `finish`. Call
  /// before `start`.
  void redirect(int stream, control::Socket socket);
  /// `on_done` is called on the forwarder's thread after `finish`, when all has been written.
  void start(std::function<void()> on_done);

  /// Adds a line of the launcher's own to standard error, after what the ranks have written by now.
  void say(const std::string& text);
  /// Declares that the local ranks have ended. The thread writes the remaining output and stops.
  void finish();

  bool done() const { return done_; }
  /// Whether a write failed for any reason other than the reader closing its end.
  bool failed() const { return failed_; }

 private:
  struct Source {
    int descriptor() const { return socket ? socket.get() : pipe.get(); }
    void close() {
      pipe = {};
      socket = {};
      has_more = false;
    }

    Descriptor pipe;  // From a local rank.
    int stream;
    std::string tag;
    control::Socket socket{};  // From another host.
    bool has_more = false;     // The last read filled its buffer, so `socket` may hold input that no poll reports.
    std::string held{};        // Read but not yet written: an unfinished line.
    Clock::time_point held_since{};
  };
  struct Sink : TerminalInfo {
    control::Socket socket{};  // Takes the place of the standard stream, if set.
    bool closed = false;
    const Source* open_line = nullptr;  // The source whose unfinished line was written last, if any.
  };

  void run();
  void await_input();
  bool read(Source& source);
  void emit(Source& source, std::size_t bytes);
  void write(int stream, std::string_view bytes);

  std::deque<Source> sources_;  // A deque, so that `Sink::open_line` stays valid as sources are added.
  Source own_{{}, 2, ""};
  std::array<Sink, 3> sinks_;
  bool one_file_ = false;  // stdout and stderr are the same file, so they share one `open_line`.
  Descriptor wake_;

  std::mutex mutex_;  // Guards these three.
  std::vector<Source> opened_;
  std::string said_;
  bool finishing_ = false;

  std::atomic<bool> failed_ = false;  // Set before `done_`, and read after it.
  std::atomic<bool> done_ = false;    // Set by the forwarder's thread as its last write; pairs with `done()`.
};

}  // namespace colligo::cli
