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

std::vector<std::string> Recovery::note(const std::vector<Ending>& endings) {
  // Of ranks that end together, those that failed count as the earlier, but are not replaced in vain.
  const auto finished = [](const Ending& ending) { return ending.status == 0; };
  const bool some_finished = std::ranges::any_of(endings, finished);
  broken_ = broken_ || some_finished;
  std::vector<std::string> news;
  for (const Ending& ending : endings) {
    if (finished(ending)) {
      survived_ = survived_ || ending.bystander;
    } else if (failures_.push_back(ending); ending.host_lost) {
      broken_ = true;
      news.push_back(ending.trouble);
    } else {
      news.push_back(fmt::format("lost {}: it {}{}", ending.who(), describe_end(ending.status), remedy(ending)));
    }
  }
  if (some_finished && !first_late_) first_late_ = failures_.size();
  if (!endings.empty()) {
    stalled_looks_ = 0;
    next_look_ = Deadline(look_interval);
  }
  return news;
}

std::string Recovery::remedy(const Ending& ending) {
  const bool wanted = job_.on_failure == OnFailure::restart && !broken_;
  int& count = restarts_[ending.rank];
  if (wanted && count < job_.max_restarts && ranks_.replace(ending.rank, ++count)) {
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
  ranks_.cull(broken_);
}

int Recovery::status() const {
  std::vector<Ending> fatal = failures_;
  if (first_late_) {
    // Those that finished have gone on without a rank that failed before, or whose loss they saw. Of any other
    // failure they knew nothing.
    fatal.erase(fatal.begin(), fatal.begin() + static_cast<std::ptrdiff_t>(*first_late_));
    std::erase_if(fatal, [&](const Ending& ending) {
      const bool killed = WIFSIGNALED(ending.status) && WTERMSIG(ending.status) == SIGKILL;
      return killed || ending.host_lost || (survived_ && !ending.bystander);
    });
  }
  // The first that did not merely follow another.
  const auto cause = std::ranges::min_element(fatal, {}, &Ending::bystander);
  return cause == fatal.end() ? 0 : shell_status(cause->status);
}

}  // namespace colligo::cli
