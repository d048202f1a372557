#include "run/recovery.hpp"

#include <fmt/core.h>
#include <sys/wait.h>

#include <algorithm>

#include "run/processes.hpp"

namespace colligo::cli {
namespace {

using namespace std::chrono_literals;

constexpr Duration look_interval = 250ms;

}  // namespace

Recovery::Recovery(const Job& job, Ranks& ranks) : job_(job), ranks_(ranks) {}

std::vector<std::string> Recovery::note(const std::vector<RankExit>& exits) {
  // Of ranks that end together, those that failed count as the earlier, but are not replaced in vain.
  const auto finished = [](const RankExit& rank_exit) { return rank_exit.status == 0; };
  const bool some_finished = std::ranges::any_of(exits, finished);
  broken_ = broken_ || some_finished;
  std::vector<std::string> news;
  for (const RankExit& rank_exit : exits) {
    if (finished(rank_exit)) {
      survived_ = survived_ || rank_exit.secondary_failure;
    } else if (failures_.push_back(rank_exit); rank_exit.host_lost) {
      broken_ = true;
      news.push_back(rank_exit.trouble);
    } else {
      news.push_back(
          fmt::format("lost {}: it {}{}", rank_exit.who(), describe_end(rank_exit.status), remedy(rank_exit)));
    }
  }
  if (some_finished && !first_late_) first_late_ = failures_.size();
  if (!exits.empty()) {
    stalled_looks_ = 0;
    next_look_ = Deadline(look_interval);
  }
  return news;
}

std::string Recovery::remedy(const RankExit& rank_exit) {
  const bool wanted = job_.on_failure == OnFailure::restart && !broken_;
  int& count = restarts_[rank_exit.rank];
  if (wanted && count < job_.max_restarts && ranks_.replace(rank_exit.rank, ++count)) {
    return fmt::format("; starting replacement {} of at most {}", count, job_.max_restarts);
  }
  broken_ = true;
  return wanted ? "; no more replacements will be started" : "";
}

void Recovery::look() {
  next_look_ = Deadline(look_interval);
  // Looks are counted, not timed: a scheduler that suspends the whole job suspends this process too.
  stalled_looks_ = ranks_.stalled(broken_) ? stalled_looks_ + 1 : 0;
  if (stalled_looks_ * look_interval <= std::max<Duration>(job_.grace, 1s)) return;
  stalled_looks_ = 0;
  ranks_.kill_stalled(broken_);
}

int Recovery::status() const {
  std::vector<RankExit> fatal = failures_;
  if (first_late_) {
    // Those that finished have gone on without a rank that failed before, or whose loss they saw. Of any other
    // failure they knew nothing.
    fatal.erase(fatal.begin(), fatal.begin() + static_cast<std::ptrdiff_t>(*first_late_));
    std::erase_if(fatal, [&](const RankExit& rank_exit) {
      const bool killed = WIFSIGNALED(rank_exit.status) && WTERMSIG(rank_exit.status) == SIGKILL;
      return killed || rank_exit.host_lost || (survived_ && !rank_exit.secondary_failure);
    });
  }
  // The first that did not merely follow another.
  const auto cause = std::ranges::min_element(fatal, {}, &RankExit::secondary_failure);
  return cause == fatal.end() ? 0 : shell_status(cause->status);
}

}  // namespace colligo::cli
