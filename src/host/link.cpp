#include "host/link.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>
#include <cstring>

#include "base/blame.hpp"
#include "host/roster.hpp"
#include "net/heartbeat.hpp"
#include "rendezvous/bystander.hpp"

namespace colligo::host {
namespace {

using namespace std::chrono_literals;
using health::Fate;
using health::Monitor;

std::vector<int> ascending_set(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

}  // namespace

Link::Link(Setup setup) : setup_(std::move(setup)), seats_(size(), -1), layout_(nullptr, 1) {
  for (int rank = 0; rank < size(); ++rank) {
    if (!setup_.roster->is_local(setup_.members[rank])) continue;
    seats_[rank] = static_cast<int>(locals_.size());
    locals_.push_back(rank);
  }
  layout_ = Layout(setup_.segment.get(), static_cast<int>(locals_.size()));
  if (!setup_.heartbeat) return;

  const auto adopt = [this](const std::string& bytes) {
    Report report{};
    bytes.copy(reinterpret_cast<char*>(&report), sizeof report);
    report.text.back() = '\0';
    record(report);
  };
  setup_.heartbeat->with([&](Monitor& monitor) { monitor.join(setup_.key, {[this] { return call(); }, adopt}); });
}

Link::~Link() {
  if (setup_.heartbeat) setup_.heartbeat->with([this](Monitor& monitor) { monitor.quit(setup_.key); });
}

std::string Link::introduce(int rank) const { return fmt::format("rank {} {}", rank, whereabouts(rank)); }

std::string Link::whereabouts(int rank) const {
  const int in_job = setup_.members[rank];
  return setup_.roster->identity(in_job).whereabouts(rank, in_job);
}

std::string Link::headline(const std::string& subject, const std::string& text) const {
  return fmt::format("colligo: group \"{}\"{}{}: {}", name(), subject.empty() ? "" : ", ", subject, text);
}

const Report& Link::first_report() const {
  return layout_.member(layout_.commons().reporter.load(std::memory_order_acquire) - 1).report;
}

std::exception_ptr Link::error() const {
  if (!failed()) return nullptr;
  const Report& report = first_report();
  // Whoever learns of the failure may exit, so other hosts must hear of it first, even if its reporter has died.
  if (setup_.heartbeat) {
    const std::string bytes(reinterpret_cast<const char*>(&report), sizeof report);
    setup_.heartbeat->with([&](Monitor& monitor) { monitor.fail(setup_.key, bytes); });
  }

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

void Link::record(const Report& report) {
  const std::lock_guard lock(reporting_);
  if (failed()) return;
  // Each rank writes a report of its own before it claims to be first, so dying halfway leaves none torn.
  layout_.member(seat(rank())).report = report;
  int nobody = 0;
  layout_.commons().reporter.compare_exchange_strong(nobody, seat(rank()) + 1, std::memory_order_acq_rel);
  wake_everyone();
}

void Link::report(const Failure& failure) {
  Report report{.fault = failure.fault};
  for (const int culprit : failure.culprits) report.culprits.set(culprit);
  clip(failure.text, report.text.size() - 1).copy(report.text.data(), report.text.size());
  record(report);
  if (setup_.heartbeat) error();
}

void Link::fail(const Failure& failure) {
  report(failure);
  std::rethrow_exception(error());
}

void Link::abort(const std::string& why) {
  const std::string text = fmt::format("{} aborted{}{}", introduce(rank()), why.empty() ? "" : ": ", why);
  report({Fault::aborted, {rank()}, headline({}, text)});
}

Link::Standing Link::standing(int rank) const {
  const int in_job = setup_.members[rank];
  if (seat(rank) >= 0) {
    // The process first: if it shut the group down before it ended, the stage then shows that.
    const Presence presence = setup_.roster->presence(in_job);
    const Fate fate = presence == Presence::ended  ? Fate::died
                      : presence == Presence::left ? Fate::left
                                                   : Fate::present;
    return {layout_.member(seat(rank)).stage.load(std::memory_order_acquire), {fate, {}}};
  }
  return setup_.heartbeat->with([&](const Monitor& monitor) {
    const auto& stages = monitor.group(setup_.key).stages;
    const auto stage = stages.find(in_job);
    const auto loss = monitor.losses().find(in_job);
    return Standing{stage == stages.end() ? Stage::open : static_cast<Stage>(stage->second),
                    loss == monitor.losses().end() ? health::Loss() : loss->second};
  });
}

bool Link::gone(int rank, Stage stage) const {
  const Standing now = standing(rank);
  return now.stage >= stage || now.loss.fate != Fate::present;
}

bool Link::died(int rank) const {
  const Standing now = standing(rank);
  return now.stage == Stage::open && now.loss.fate > Fate::left;
}

Link::Casualties Link::casualties() const {
  Casualties found;
  if (!setup_.heartbeat || setup_.heartbeat->with([](const Monitor& monitor) { return monitor.losses().empty(); })) {
    return found;
  }
  for (int rank = 0; rank < size(); ++rank) {
    if (!died(rank)) continue;
    found.ended.push_back(rank);
    found.any_cut_off = found.any_cut_off || cut_off(rank);
  }
  return found;
}

std::vector<int> Link::roll_call(std::vector<int> waiting_for) const {
  if (!setup_.heartbeat) return waiting_for;
  constexpr Duration time_to_answer = 700ms;
  const auto membership = [this](auto look) {
    return setup_.heartbeat->with([&](const Monitor& monitor) { return look(monitor.group(setup_.key)); });
  };
  const auto await = [this](Duration limit, auto done) {
    Bell none;
    const Deadline end(limit);
    wait_until(
        none, {}, [&] { return failed() || done(); }, [&] { return std::min<Duration>(end.left(), 2ms); });
  };

  // Most members time out together, and one verdict serves them all.
  if (membership([](const auto& mine) { return mine.inquired; })) await(2 * time_to_answer, [] { return false; });
  if (failed()) return waiting_for;
  setup_.heartbeat->with([this](Monitor& monitor) { monitor.inquire(setup_.key); });
  const auto answered = [&] { return membership([](const auto& mine) { return std::ssize(mine.answers); }); };
  // Until all have answered, or none has for a while.
  for (std::ptrdiff_t heard = -1; heard < answered() && answered() + 1 < size() && !failed();) {
    heard = answered();
    await(time_to_answer, [&] { return answered() > heard; });
  }

  const auto answers = membership([](const auto& mine) { return mine.answers; });
  std::vector<int> absent;
  for (int other = 0; other < size(); ++other) {
    const auto answer = answers.find(setup_.members[other]);
    const bool arrived = other == rank() || (answer != answers.end() && answer->second >= call());
    if (!arrived && (!gone(other) || died(other))) absent.push_back(other);
  }
  return absent.empty() ? waiting_for : absent;
}

Failure Link::lost(const std::string& subject, std::vector<int> ranks) const {
  if (std::ranges::any_of(ranks, [this](int rank) { return cut_off(rank); })) {
    std::ranges::copy(casualties().ended, std::back_inserter(ranks));  // A host goes with all of its ranks.
  }
  ranks = ascending_set(std::move(ranks));
  std::string text;
  for (const int rank : ranks) {
    const Standing now = standing(rank);
    const std::string how = !died(rank)                          ? "has left the group"
                            : now.loss.fate == Fate::died        ? "has died or exited"
                            : now.loss.fate == Fate::unreachable ? "has died, or " + now.loss.reason
                                                                 : now.loss.reason;
    text += fmt::format("{}{} {}", text.empty() ? "" : "; ", introduce(rank), how);
  }
  return {Fault::peer_lost, std::move(ranks), headline(subject, text)};
}

Failure Link::severed(const std::string& subject, int other, const std::string& reason) const {
  const std::string text = fmt::format("{}, seen from host {}: {}", introduce(other),
                                       setup_.roster->identity(setup_.members[rank()]).host, reason);
  return {Fault::peer_lost, {other}, headline(subject, text)};
}

Failure Link::late(const std::string& subject, std::vector<int> ranks, Duration timeout) const {
  ranks = ascending_set(std::move(ranks));
  const std::string who = ranks.size() == 1 ? introduce(ranks.front()) : name_ranks(ranks);
  return {Fault::timeout, std::move(ranks),
          headline(subject, fmt::format("timed out after {:g} s waiting for {}", seconds(timeout), who))};
}

void Link::advance(Stage stage) {
  layout_.member(seat(rank())).stage.store(stage, std::memory_order_release);
  wake_everyone();
  if (!setup_.heartbeat) return;
  error();  // Passes on a failure, which is the cause, before the departure that follows from it.
  setup_.heartbeat->with([&](Monitor& monitor) { monitor.advance(setup_.key, static_cast<int>(stage)); });
}

void Link::check_interrupt() const {
  if (setup_.interrupted && !on_library_thread() && setup_.interrupted()) {
    throw Aborted(headline({}, "interrupted"), {rank()});
  }
}

Pace Link::pace() const {
  // A spinner keeps its core from the rank that it waits for when cores are short, and one of the library's own
  // threads that stays awake for long keeps it from the caller's computation.
  return {.spin = crowded_.load(std::memory_order_relaxed) ? 0us : 30us, .yield = on_library_thread() ? 0us : 1000us};
}

void Link::wake_everyone() const {
  layout_.commons().steps.ring();
  for (int seat = 0; seat < std::ssize(locals_); ++seat) layout_.member(seat).mail.ring();
}

}  // namespace colligo::host
