#include "fault/status_registry.hpp"

#include <algorithm>

#include "fault/heartbeat.hpp"
#include "util/rank_format.hpp"
#include "util/serialize.hpp"

namespace colligo::fault {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_shown = 64;  // Of groups, of waits, and of a root cause's culprits.
constexpr std::size_t max_root_cause_text = 1000;
constexpr Duration root_cause_lasts = 10s;  // Time enough to print the error and exit.

/// A collective's entry stays until the call ends, even if its thread has since got stuck in a custom reduction.
bool is_waiting(const StatusRegistry::WaitEntry& entry) {
  return entry.shown && (!entry.polled || Clock::now() - *entry.polled < 1s);
}

}  // namespace

std::shared_ptr<StatusRegistry> StatusRegistry::of_this_process() {
  // A forked child replaces the registry with a new one. This takes no lock, since a thread of the parent might have
  // held it at the fork. No registry is ever destroyed.
  static std::atomic<const std::shared_ptr<StatusRegistry>*> current = nullptr;
  const std::shared_ptr<StatusRegistry>* seen = current.load();
  if (seen != nullptr && !(*seen)->fork_guard_.forked()) return *seen;
  auto fresh = std::make_unique<const std::shared_ptr<StatusRegistry>>(std::make_shared<StatusRegistry>());
  if (!current.compare_exchange_strong(seen, fresh.get())) return *seen;
  (*fresh)->inherited_ = seen;
  return *fresh.release();
}

std::shared_ptr<const PeerTable> StatusRegistry::widest(std::shared_ptr<const PeerTable> job) {
  const std::lock_guard lock(mutex_);
  for (const JobEntry& other : std::get<std::list<JobEntry>>(entries_)) {
    const auto is_there = [&](Id id) { return other.job->ranks.contains(id); };
    if (other.job->size() > job->size() && std::ranges::all_of(job->ids, is_there)) job = other.job;
  }
  return job;
}

RankSnapshot StatusRegistry::show(std::uint64_t group, std::int64_t call, int asker) {
  const std::lock_guard lock(mutex_);
  RankSnapshot snapshot{.root_cause = root_cause_};
  for (const GroupEntry& entry : std::get<std::list<GroupEntry>>(entries_)) {
    if ((group == 0 || entry.key == group) && snapshot.groups.size() < max_shown) {
      snapshot.groups.push_back(entry.progress());
    }
  }
  for (WaitEntry& entry : std::get<std::list<WaitEntry>>(entries_)) {
    const bool same_call = call >= 0 && entry.wait.group == group && entry.wait.call == call;
    if (same_call) entry.lowest_asker = std::min(entry.lowest_asker.value_or(asker), asker);
    if (is_waiting(entry) && (same_call || snapshot.waits.size() < max_shown)) snapshot.waits.push_back(entry.wait);
  }
  return snapshot;
}

Activity StatusRegistry::activity(bool all_threads) {
  ActivityReport report;
  {
    const std::lock_guard lock(mutex_);
    for (const GroupEntry& entry : std::get<std::list<GroupEntry>>(entries_)) {
      const Progress progress = entry.progress();
      if (!progress.failed) report.activity.groups.push_back({entry.key, progress.begun});
      report.digest.add(progress.begun).add(progress.failed ? 1 : 0);
    }
    for (const WaitEntry& entry : std::get<std::list<WaitEntry>>(entries_)) {
      if (entry.wait.call == Wait::message || !entry.shown) continue;
      if (entry.wait.call == Wait::shrink) report.shrinking = true;
      report.activity.stalls.push_back({entry.wait, entry.timeout, entry.timeout - entry.wait.lasted});
      report.digest.add(entry.progress);
    }
  }
  return threads_.collect(std::move(report), all_threads);
}

void StatusRegistry::announce(const Deadlock& deadlock) {
  const std::lock_guard lock(mutex_);
  for (WaitEntry& entry : std::get<std::list<WaitEntry>>(entries_)) {
    if (std::ranges::count(deadlock.groups, entry.wait.group) > 0) entry.deadlock = deadlock;
  }
}

void StatusRegistry::publish_root_cause(RootCause root_cause) {
  root_cause.culprits.resize(std::min(root_cause.culprits.size(), max_shown));
  root_cause.text = std::string(clip(root_cause.text, max_root_cause_text));
  publish(std::move(root_cause));
}

void StatusRegistry::retract() { publish(std::nullopt); }

void StatusRegistry::publish(std::optional<RootCause> root_cause) {
  const std::string words = root_cause ? pack(*root_cause) : "";
  const std::lock_guard order(publishing_);
  std::vector<std::pair<std::shared_ptr<const PeerTable>, bool>> jobs;
  {
    const std::lock_guard lock(mutex_);
    root_cause_ = std::move(root_cause);
    expiry_ = Deadline(root_cause_lasts);
    has_root_cause_.store(root_cause_.has_value(), std::memory_order_relaxed);
    for (const JobEntry& entry : std::get<std::list<JobEntry>>(entries_)) {
      // Gossip reaches every host, so send the error only to jobs that still have a group that has not failed.
      const bool matters = std::ranges::any_of(std::get<std::list<GroupEntry>>(entries_), [&](const GroupEntry& group) {
        return group.job == entry.job.get() && !group.progress().failed;
      });
      jobs.emplace_back(entry.job, matters);
      if (root_cause_) entry.on_root_cause();
    }
  }
  for (const auto& entry : jobs) {
    const PeerTable& job = *entry.first;
    job.liveness->set_last_error(words);
    if (!job.heartbeat) continue;
    job.heartbeat->with([&](FailureDetector& detector) { detector.set_last_error(entry.second ? words : ""); });
  }
}

Duration StatusRegistry::tidy() {
  std::unique_lock lock(mutex_);
  if (root_cause_ && !expiry_.passed()) return expiry_.left();
  const bool stale = root_cause_.has_value();
  lock.unlock();
  if (stale) retract();
  return 24h;
}

}  // namespace colligo::fault
