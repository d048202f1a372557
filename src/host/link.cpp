#include "host/link.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>

#include "base/blame.hpp"
#include "host/roster.hpp"
#include "rendezvous/bystander.hpp"

namespace colligo::host {

using namespace std::chrono_literals;

Link::Link(Setup setup) : setup_(std::move(setup)), layout_(setup_.segment.get(), size()) {}

std::string Link::introduce(int rank) const { return fmt::format("rank {} {}", rank, whereabouts(rank)); }

std::string Link::whereabouts(int rank) const {
  const int in_job = setup_.members[rank];
  return setup_.roster->identity(in_job).whereabouts(rank, in_job);
}

std::string Link::headline(const std::string& subject, const std::string& text) const {
  return fmt::format("colligo: group \"{}\"{}{}: {}", name(), subject.empty() ? "" : ", ", subject, text);
}

std::exception_ptr Link::error() const {
  const int reporter = layout_.commons().reporter.load(std::memory_order_acquire);
  if (reporter == 0) return nullptr;
  const Report& report = layout_.member(reporter - 1).report;
  std::vector<int> culprits;
  for (int rank = 0; rank < size(); ++rank) {
    if (report.culprits[rank]) culprits.push_back(rank);
  }
  if ((report.fault == Fault::peer_lost || report.fault == Fault::aborted) && !report.culprits[rank()]) {
    rendezvous::declare_bystander();
  }
  switch (report.fault) {
    case Fault::mismatch: return std::make_exception_ptr(Mismatch(report.text.data(), culprits));
    case Fault::peer_lost: return std::make_exception_ptr(PeerLost(report.text.data(), culprits));
    case Fault::timeout: return std::make_exception_ptr(Timeout(report.text.data(), culprits));
    case Fault::aborted: break;
  }
  return std::make_exception_ptr(Aborted(report.text.data(), culprits));
}

void Link::report(const Failure& failure) {
  const std::lock_guard lock(reporting_);
  if (failed()) return;
  // Each rank writes a report of its own before it claims to be first, so dying halfway leaves none torn.
  Report& report = layout_.member(rank()).report;
  report.fault = failure.fault;
  for (const int culprit : failure.culprits) report.culprits.set(culprit);
  clip(failure.text, report.text.size() - 1).copy(report.text.data(), report.text.size());
  int nobody = 0;
  layout_.commons().reporter.compare_exchange_strong(nobody, rank() + 1, std::memory_order_acq_rel);
  wake_everyone();
}

void Link::fail(const Failure& failure) {
  report(failure);
  std::rethrow_exception(error());
}

void Link::abort(const std::string& why) {
  const std::string text = fmt::format("{} aborted{}{}", introduce(rank()), why.empty() ? "" : ": ", why);
  report({Fault::aborted, {rank()}, headline({}, text)});
}

bool Link::gone(int rank, Stage stage) const {
  return layout_.member(rank).stage.load(std::memory_order_acquire) >= stage ||
         setup_.roster->presence(setup_.members[rank]) >= Presence::left;
}

bool Link::died(int rank) const {
  return setup_.roster->presence(setup_.members[rank]) == Presence::ended &&
         layout_.member(rank).stage.load(std::memory_order_acquire) == Stage::open;
}

Failure Link::lost(const std::string& subject, std::vector<int> ranks) const {
  std::string text;
  for (const int rank : ranks) {
    const bool left = layout_.member(rank).stage.load(std::memory_order_acquire) != Stage::open ||
                      setup_.roster->presence(setup_.members[rank]) == Presence::left;
    text += fmt::format("{}{} {}", text.empty() ? "" : "; ", introduce(rank),
                        left ? "has left the group" : "has died or exited");
  }
  return {Fault::peer_lost, std::move(ranks), headline(subject, text)};
}

Failure Link::late(const std::string& subject, std::vector<int> ranks, Duration timeout) const {
  const std::string who = ranks.size() == 1 ? introduce(ranks.front()) : name_ranks(ranks);
  return {Fault::timeout, std::move(ranks),
          headline(subject, fmt::format("timed out after {:g} s waiting for {}", seconds(timeout), who))};
}

void Link::advance(Stage stage) {
  layout_.member(rank()).stage.store(stage, std::memory_order_release);
  wake_everyone();
}

void Link::check_interrupt() const {
  if (setup_.interrupted && !on_library_thread() && setup_.interrupted()) {
    throw Aborted(headline({}, "interrupted"), {rank()});
  }
}

Pace Link::pace() const {
  // A spinner keeps its core from the rank that it waits for when cores are short, and one of the library's own
  // threads that stays awake for long keeps it from the caller's computation.
  return {.spin = crowded_ ? 0us : 30us, .yield = on_library_thread() ? 0us : 1000us};
}

void Link::wake_everyone() const {
  layout_.commons().steps.ring();
  for (int rank = 0; rank < size(); ++rank) layout_.member(rank).mail.ring();
}

}  // namespace colligo::host
