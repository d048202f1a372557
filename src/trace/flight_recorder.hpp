#pragma once

#include <memory>
#include <string>
#include <vector>

#include "trace/call_history.hpp"

namespace colligo::trace {

class TraceWriter;

/// What one rank has lately done in one group. Thread-safe, but collectives are entered one at a time, and so are
/// messages.
class FlightRecorder {
 public:
  /// A collective in progress. It counts as failed unless told otherwise.
  class Span {
   public:
    Span(FlightRecorder& recorder, std::uint64_t id) : recorder_(recorder), id_(id) {}
    Span(const Span&) = delete;
    ~Span() {
      recorder_.in_call_.store(false, std::memory_order_relaxed);
      if (id_ != 0) recorder_.end(id_, succeeded_);
    }

    void succeed() { succeeded_ = true; }

   private:
    FlightRecorder& recorder_;
    std::uint64_t id_;
    bool succeeded_ = false;
  };

  /// Before the first call: copies every call to `trace_writer` too, unless that is null.
  void trace_to(std::shared_ptr<TraceWriter> trace_writer, std::uint64_t key, const std::string& name,
                const std::vector<int>& members);
  ~FlightRecorder();

  Span begin(std::int64_t number, const Entry& entry) {
    collectives_.add(entry, number - 1, !message_since_.load(std::memory_order_relaxed));
    message_since_.store(false, std::memory_order_relaxed);
    in_call_.store(true, std::memory_order_relaxed);
    return {*this, trace_writer_ ? trace(number, entry) : 0};
  }

  /// A send or recv that is made after collective `after` began. Returns what to tell `end`.
  std::uint64_t post(std::int64_t after, const Entry& entry, bool blocking);
  void end(std::uint64_t id, bool succeeded, const Received& received = {}) const;

  bool in_call() const { return in_call_.load(std::memory_order_relaxed); }
  /// The collective in progress, or else the last call of any kind.
  std::string latest() const;

  /// Up to `count` lines, oldest first, such as "calls 3-7: barrier" and "2 times: send int32[4] to 1".
  std::vector<std::string> last_calls(std::size_t count) const;
  /// A few of them, to follow the text of an error. Empty before the first call.
  std::string quote() const;
  /// The text of an error as it may be passed on to other ranks.
  static std::string unquoted(std::string_view text);

 private:
  /// Newest first.
  std::vector<Run> runs() const;
  std::uint64_t trace(std::int64_t number, const Entry& entry) const;

  CallHistory collectives_;
  std::shared_ptr<TraceWriter> trace_writer_;
  std::uint64_t key_ = 0;
  std::atomic<bool> message_since_ = false;  // Relaxed: it only keeps a run of collectives from hiding a message.
  std::atomic<bool> in_call_ = false;        // Relaxed: it is only shown.
  std::int64_t last_posted_after_ = 0;
  CallHistory messages_;  // Apart, so that collectives need no lock.
};

}  // namespace colligo::trace
