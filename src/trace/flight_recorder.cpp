#include "trace/flight_recorder.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "trace/trace_writer.hpp"

namespace colligo::trace {
namespace {

constexpr const char* opening = "\n  the last calls of this process in the group:";

bool is_message(const Run& run) { return run.entry.verb() == Verb::send || run.entry.verb() == Verb::recv; }

std::string line_for(const Run& run) {
  const std::string text = run.entry.text();
  if (is_message(run)) return run.times == 1 ? text : fmt::format("{} times: {}", run.times, text);
  if (run.times == 1) return fmt::format("call {}: {}", run.after + 1, text);
  return fmt::format("calls {}-{}: {}", run.after + 1, run.after + run.times, text);
}

}  // namespace

void FlightRecorder::trace_to(std::shared_ptr<TraceWriter> trace_writer, std::uint64_t key, const std::string& name,
                              const std::vector<int>& members) {
  trace_writer_ = std::move(trace_writer);
  key_ = key;
  if (trace_writer_) trace_writer_->declare(key, name, members);
}

FlightRecorder::~FlightRecorder() {
  if (trace_writer_) trace_writer_->forget(key_);
}

std::uint64_t FlightRecorder::trace(std::int64_t number, const Entry& entry) const {
  return trace_writer_->begin_collective(key_, number, entry);
}

std::uint64_t FlightRecorder::trace_message(Entry entry, bool blocking) const {
  return trace_writer_->begin_message(key_, entry, blocking);
}

void FlightRecorder::end(std::uint64_t id, bool succeeded, const Received& received) const {
  if (trace_writer_) trace_writer_->end(id, succeeded, received);
}

std::vector<Run> FlightRecorder::runs() const {
  std::vector<Run> runs = collectives_.read();
  std::ranges::copy(messages_.read(), std::back_inserter(runs));
  // Newest first. Among runs with the same `after`, the messages were posted before the collective began, so the stable
  // sort keeps the collective ahead of them.
  std::ranges::stable_sort(runs, std::greater(), &Run::after);
  return runs;
}

std::string FlightRecorder::latest() const {
  const std::vector<Run> recent = in_call() ? collectives_.read() : runs();
  return (recent.empty() ? Entry::forming() : recent.front().entry).text();
}

std::vector<std::string> FlightRecorder::last_calls(std::size_t count) const {
  std::vector<Run> recent = runs();
  std::erase_if(recent, [](const Run& run) { return run.entry.verb() == Verb::form; });
  recent.resize(std::min({recent.size(), count, std::size_t{CallHistory::capacity}}));
  std::vector<std::string> lines(recent.size());
  std::ranges::transform(recent, lines.rbegin(), line_for);
  return lines;
}

std::string FlightRecorder::quote() const {
  constexpr std::size_t quoted = 4;
  std::string text;
  for (const std::string& line : last_calls(quoted)) text += fmt::format("\n    {}", line);
  return text.empty() ? text : opening + text;
}

std::string FlightRecorder::unquoted(std::string_view text) { return std::string(text.substr(0, text.rfind(opening))); }

}  // namespace colligo::trace
