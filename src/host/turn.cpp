#include "host/turn.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace colligo::host {

std::string Turn::subject() const { return link_.call() == 0 ? "while forming" : fmt::format("call {}", link_.call()); }

std::string Turn::title() const {
  return link_.call() == 0 ? subject() : fmt::format("{} ({})", subject(), name(kind_));
}

Turn::Outlook Turn::outlook() {
  if (!deadline_) deadline_.emplace(timeout_);
  return {link_.failed(), deadline_->passed()};
}

Duration Turn::judge(Outlook outlook, std::vector<int> gone, std::vector<int> missing) {
  if (outlook.failed) std::rethrow_exception(link_.error());

  // A rank that has ended may just have finished first, so it is named only along with one that is certainly missed.
  const auto [ended, any_cut_off] = link_.casualties();
  if (!gone.empty() || any_cut_off) {
    gone.insert(gone.end(), ended.begin(), ended.end());
    link_.fail(link_.lost(title(), std::move(gone)));
  }
  if (outlook.expired) link_.fail(link_.late(title(), link_.roll_call(std::move(missing)), timeout_));

  if (watch) watch();
  link_.check_interrupt();
  return std::clamp(deadline_.value_or(Deadline(tick)).left(), Duration(1), tick);
}

}  // namespace colligo::host
