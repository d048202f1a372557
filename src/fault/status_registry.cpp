#include "fault/status_registry.hpp"

#include <algorithm>

#include "fault/heartbeat.hpp"
#include "util/rank_format.hpp"
#include "util/serialize.hpp"

namespace colligo::host {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_shown = 64;  // Of groups, of waits, and of an excuse's culprits.
constexpr std::size_t max_excuse_text = 1000;
constexpr Duration excuse_lasts = 10s;  // Time enough to print the error and exit.

}  // namespace

std::shared_ptr<Board> Board::of_this_process() {
  // Never destroyed, and replaced without a lock, which a thread of the parent might have held at a fork.
  static std::atomic<const std::shared_ptr<Board>*> current = nullptr;
  const std::shared_ptr<Board>* seen = current.load();
  if (seen != nullptr && !(*seen)->origin_.forked()) return *seen;
  auto fresh = std::make_unique<const std::shared_ptr<Board>>(std::make_shared<Board>());
  if (!current.compare_exchange_strong(seen, fresh.get())) return *seen;
  (*fresh)->inherited_ = seen;
  return *fresh.release();
}

std::shared_ptr<const Job> Board::widest(std::shared_ptr<const Job> job) {
  const std::lock_guard lock(mutex_);
  for (const JobEntry& other : std::get<std::list<JobEntry>>(entries_)) {
    const auto is_there = [&](health::Id id) { return other.job->ranks.contains(id); };
    if (other.job->size() > job->size() && std::ranges::all_of(job->ids, is_there)) job = other.job;
  }
  return job;
}

health::Sighting Board::show(std::uint64_t group, std::int64_t call, int asker) {
  const std::lock_guard lock(mutex_);
  health::Sighting sighting{.excuse = excuse_};
  for (const GroupEntry& entry : std::get<std::list<GroupEntry>>(entries_)) {
    if ((group == 0 || entry.key == group) && sighting.groups.size() < max_shown) {
      sighting.groups.push_back(entry.progress());
    }
  }
  for (WaitEntry& entry : std::get<std::list<WaitEntry>>(entries_)) {
    const bool same_call = call >= 0 && entry.wait.group == group && entry.wait.call == call;
    if (same_call) entry.rival = std::min(entry.rival.value_or(asker), asker);
    if (entry.shown && (same_call || sighting.waits.size() < max_shown)) sighting.waits.push_back(entry.wait);
  }
  return sighting;
}

void Board::excuse(health::Excuse excuse) {
  excuse.culprits.resize(std::min(excuse.culprits.size(), max_shown));
  excuse.text = std::string(clip(excuse.text, max_excuse_text));
  publish(std::move(excuse));
}

void Board::retract() { publish(std::nullopt); }

void Board::publish(std::optional<health::Excuse> excuse) {
  const std::string words = excuse ? pack(*excuse) : "";
  const std::lock_guard order(publishing_);
  std::vector<std::pair<std::shared_ptr<const Job>, bool>> jobs;
  {
    const std::lock_guard lock(mutex_);
    excuse_ = std::move(excuse);
    expiry_ = Deadline(excuse_lasts);
    excused_.store(excuse_.has_value(), std::memory_order_relaxed);
    for (const JobEntry& entry : std::get<std::list<JobEntry>>(entries_)) {
      // News goes to every host, so it is sent only where a group might need it.
      const bool matters = std::ranges::any_of(std::get<std::list<GroupEntry>>(entries_), [&](const GroupEntry& group) {
        return group.job == entry.job.get() && !group.progress().failed;
      });
      jobs.emplace_back(entry.job, matters);
      if (excuse_) entry.on_excuse();
    }
  }
  for (const auto& entry : jobs) {
    const Job& job = *entry.first;
    job.roster->leave_words(words);
    if (!job.heartbeat) continue;
    job.heartbeat->with([&](health::Monitor& monitor) { monitor.leave_words(entry.second ? words : ""); });
  }
}

Duration Board::tidy() {
  std::unique_lock lock(mutex_);
  if (excuse_ && !expiry_.passed()) return expiry_.left();
  const bool stale = excuse_.has_value();
  lock.unlock();
  if (stale) retract();
  return 24h;
}

}  // namespace colligo::host
