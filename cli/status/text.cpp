#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "format.hpp"
#include "status/views.hpp"
#include "util/rank_format.hpp"

namespace colligo::cli {
namespace {

using fault::RankStatus;
using Row = std::vector<std::string>;

std::string table(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) text += fmt::format("{:{}}", printable(row[i]), widths[i] + 2);
    text.erase(text.find_last_not_of(' ') + 1) += '\n';
  }
  return text;
}

/// Joins the first four of `all` with commas, and adds "..." if there are more.
template <class Item>
std::string some_of(const std::vector<Item>& all) {
  constexpr std::ptrdiff_t few = 4;
  const auto shown = all.begin() + std::min(few, std::ssize(all));
  return fmt::format("{}{}", fmt::join(all.begin(), shown, ","), shown == all.end() ? "" : ",...");
}

/// What ranks are doing in one group. Activities with the same `account()` differ only in their numbers, and are merged
/// into one row.
struct Activity {
  std::string group;
  std::string text;
  std::int64_t first_call = 0;
  std::int64_t last_call = 0;
  std::optional<Duration> waited{};  ///< The longest wait among the merged ranks.
  std::set<int> awaited{};

  std::string account() const { return fmt::format("{:?} {:?} {}", group, text, waited ? first_call : -1); }

  void merge(const Activity& other) {
    first_call = std::min(first_call, other.first_call);
    last_call = std::max(last_call, other.last_call);
    waited = std::max(waited, other.waited);
    awaited.insert(other.awaited.begin(), other.awaited.end());
  }
};

Activity progress_in(const fault::Progress& group) {
  const char* how = group.failed ? "failed at" : group.in_call ? "in" : "after";
  return {group.name, fmt::format("{} {}", how, group.last), group.begun, group.begun};
}

/// The activities to show for `rank`. `contested` holds the groups in which some rank waits. A process may have many
/// other groups, which are mostly left out.
std::vector<Activity> activities_of(const ObservedJob& job, const RankStatus& rank,
                                    const std::set<std::uint64_t>& contested) {
  const std::vector<fault::Progress>& groups = rank.snapshot.groups;
  std::vector<Activity> found;
  for (const fault::Wait& wait : rank.snapshot.waits) {
    const auto group = std::ranges::find(groups, wait.group, &fault::Progress::group);
    const std::int64_t call = wait.call >= 0 || group == groups.end() ? wait.call : group->begun;
    const bool known = group != groups.end() && group->in_call && group->begun == wait.call;
    const std::vector<int> awaited = job.awaited(wait);
    found.push_back({wait.name, "in " + (known ? group->last : wait.subject), call, call, wait.lasted,
                     std::set(awaited.begin(), awaited.end())});
  }
  const bool waits = !found.empty();
  for (const fault::Progress& group : groups) {
    if (std::ranges::count(rank.snapshot.waits, group.group, &fault::Wait::group) > 0) continue;
    if (group.in_call || (!waits && contested.contains(group.group))) found.push_back(progress_in(group));
  }
  if (found.empty() && !groups.empty()) {
    found.push_back(progress_in(
        std::ranges::max(groups, {}, [](const auto& group) { return std::pair(!group.failed, group.begun); })));
  }
  return found;
}

/// The text for a rank that has no activity to show.
std::string_view silence_text(RankStatus::State state) {
  using enum RankStatus::State;
  return state == silent    ? "does not answer: frozen or cut off"
         : state == cut_off ? "its host is cut off"
         : state == died    ? "has died or exited"
         : state == left    ? "has left the job"
                            : "in no group";
}

struct Fold {
  std::vector<int> ranks;
  std::vector<Activity> activities;
};

std::vector<Fold> fold(const ObservedJob& job) {
  std::set<std::uint64_t> contested;
  for (const RankStatus& rank : job.ranks) {
    for (const fault::Wait& wait : rank.snapshot.waits) contested.insert(wait.group);
  }
  std::vector<Fold> folds;
  std::map<std::string, std::size_t> places;
  for (int number = 0; number < std::ssize(job.ranks); ++number) {
    const RankStatus& rank = job.ranks[number];
    const std::vector<Activity> activities = activities_of(job, rank, contested);
    std::string account = fmt::format("{} {}", silence_text(rank.state), rank.straggler);
    for (const Activity& activity : activities) account += activity.account();
    const auto [place, fresh] = places.emplace(account, folds.size());
    Fold& same = fresh ? folds.emplace_back(Fold{{}, activities}) : folds[place->second];
    same.ranks.push_back(number);
    for (std::size_t i = 0; i < activities.size(); ++i) same.activities[i].merge(activities[i]);
  }
  return folds;
}

void add_rows(const ObservedJob& job, const Fold& fold, std::vector<Row>& rows) {
  std::vector<std::string> hosts;
  std::vector<int> pids;
  for (const int rank : fold.ranks) {
    if (std::ranges::count(hosts, job.ranks[rank].host) == 0) hosts.push_back(job.ranks[rank].host);
    pids.push_back(job.ranks[rank].pid);
  }
  const RankStatus& sample = job.ranks[fold.ranks.front()];
  const std::size_t first = rows.size();
  if (fold.activities.empty()) rows.push_back({"", "", "", "", "", "", std::string(silence_text(sample.state))});
  for (const Activity& activity : fold.activities) {
    std::string calls = activity.first_call < 0 ? "" : std::to_string(activity.first_call);
    if (activity.last_call > activity.first_call) calls += fmt::format("-{}", activity.last_call);
    const std::vector<int> awaited(activity.awaited.begin(), activity.awaited.end());
    rows.push_back({"", "", "", activity.group, calls, activity.waited ? duration_text(*activity.waited) : "",
                    activity.text + (awaited.empty() ? "" : ", waiting for " + name_ranks(awaited))});
  }
  std::ranges::copy(Row{rank_ranges(fold.ranks), some_of(hosts), some_of(pids)}, rows[first].begin());
  if (sample.straggler) rows[first].back() += "  <- STRAGGLER";
}

std::string ranks_table(const ObservedJob& job) {
  std::vector<Row> rows{{"RANK", "HOST", "PID", "GROUP", "CALL", "TIME", "STATE"}};
  for (const Fold& each : fold(job)) add_rows(job, each, rows);
  return table(rows);
}

}  // namespace

std::string status_text(const std::vector<ObservedJob>& jobs) {
  if (jobs.empty()) return "No job answers on this host.\n";
  constexpr std::size_t longest_command = 80;
  std::vector<Row> rows{{"JOB", "SIZE", "RANKS HERE", "PID", "COMMAND"}};
  for (const ObservedJob& job : jobs) {
    std::vector<int> ranks;
    std::vector<int> pids;
    for (const fault::LocalRank& local : job.summary.locals) {
      ranks.push_back(local.rank);
      pids.push_back(local.pid);
    }
    rows.push_back({short_name(job.summary.name), std::to_string(job.summary.size),
                    rank_ranges(ranks) + (job.summary.met ? "" : " (in init)"), some_of(pids),
                    std::string(clip(job.command, longest_command))});
  }
  if (jobs.size() > 1) return table(rows) + "\n`colligo status JOB` shows the ranks of one.\n";
  return table(rows) + (jobs.front().ranks.empty() ? "" : "\n" + ranks_table(jobs.front()));
}

}  // namespace colligo::cli
