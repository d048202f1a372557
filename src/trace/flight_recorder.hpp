#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "trace/call_history.hpp"

namespace colligo::trace {

class TraceWriter;

/// Records one rank's recent calls in one group. Any thread may read it, but calls to `begin` must not overlap each
/// other, and neither may calls to `post`.
class FlightRecorder {
 public:
  /// Scope guard for a collective in progress. The call is recorded as failed unless `succeed` is called.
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

  /// Also writes every call to `trace_writer`, unless that is null. Must precede the first call.
  void trace_to(std::shared_ptr<TraceWriter> trace_writer, std::uint64_t key, const std::string& name,
                const std::vector<int>& members);
  ~FlightRecorder();

  Span begin(std::int64_t number, const Entry& entry) {
    collectives_.add(entry, number - 1, !message_since_.load(std::memory_order_relaxed));
    message_since_.store(false, std::memory_order_relaxed);
    in_call_.store(true, std::memory_order_relaxed);
    return {*this, trace_writer_ ? trace(number, entry) : 0};
  }

  /// Records a send or recv that was posted after collective number `after` began. Returns the id to pass to `end`.
  std::uint64_t post(std::int64_t after, const Entry& entry, bool blocking) {
    messages_.add(entry, after, std::exchange(last_posted_after_, after) == after);
    message_since_.store(true, std::memory_order_relaxed);
    return trace_writer_ ? trace_message(entry, blocking) : 0;
  }
  void end(std::uint64_t id, bool succeeded, const Received& received = {}) const;

  bool in_call() const { return in_call_.load(std::memory_order_relaxed); }
  /// Describes the collective in progress, or else the last call of any kind.
  std::string latest() const;

  /// Up to `count` lines, oldest first, such as "calls 3-7: barrier" and "2 times: send int32[4] to 1".
  std::vector<std::string> last_calls(std::size_t count) const;
  /// The last few calls, formatted for appending to an error message. Empty before the first call.
  std::string quote() const;
  /// Strips what `quote` appended to an error message, so that the message can be sent to other ranks.
  static std::string unquoted(std::string_view text);

 private:
  /// Newest first.
  std::vector<Run> runs() const;
  std::uint64_t trace(std::int64_t number, const Entry& entry) const;
  std::uint64_t trace_message(Entry entry, bool blocking) const;

  CallHistory collectives_;
  std::shared_ptr<TraceWriter> trace_writer_;
  std::uint64_t key_ = 0;
  // Whether a message was posted since the last collective began. Relaxed: it only stops `begin` from extending a run
  // of collectives across that message.
  std::atomic<bool> message_since_ = false;
  std::atomic<bool> in_call_ = false;  // Relaxed: it is only used for display.
  std::int64_t last_posted_after_ = 0;
  CallHistory messages_;  // Separate from `collectives_`, so that each has one writer and collectives need no lock.
};

}  // namespace colligo::trace
