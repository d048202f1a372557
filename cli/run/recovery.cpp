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
  // Within one batch, failures count as coming before successful exits. But `broken_` is set first, so that no
  // replacement is started for a job from which a rank has already exited.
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
  // Counts consecutive stalled checks instead of measuring time. A scheduler that suspends the job suspends this
  // process too, and that time must not count.
  stalled_looks_ = ranks_.stalled(broken_) ? stalled_looks_ + 1 : 0;
  if (stalled_looks_ * look_interval <= std::max<Duration>(job_.grace, 1s)) return;
  stalled_looks_ = 0;
  ranks_.kill_stalled(broken_);
}

int Recovery::status() const {
  std::vector<RankExit> fatal = failures_;
  if (first_late_) {
    // Some rank finished, so drops the failures that the job survived: those before the first successful exit, ranks
    // killed with SIGKILL or lost with their host, and primary failures if a rank saw a loss and still finished. The
    // ranks that finished knew nothing of any other failure, so it still counts.
    fatal.erase(fatal.begin(), fatal.begin() + static_cast<std::ptrdiff_t>(*first_late_));
    std::erase_if(fatal, [&](const RankExit& rank_exit) {
      const bool killed = WIFSIGNALED(rank_exit.status) && WTERMSIG(rank_exit.status) == SIGKILL;
      return killed || rank_exit.host_lost || (survived_ && !rank_exit.secondary_failure);
    });
  }
  // Picks the first failure that is not secondary, or else the first of all.
  const auto cause = std::ranges::min_element(fatal, {}, &RankExit::secondary_failure);
  return cause == fatal.end() ? 0 : shell_status(cause->status);
}

}  // namespace colligo::cli
