#include "coll/op_monitor.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace colligo::host {

std::string Turn::subject() const { return link_.call() == 0 ? "while forming" : fmt::format("call {}", link_.call()); }

std::string Turn::title() const {
  return link_.call() == 0 ? subject() : fmt::format("{} ({})", subject(), kind_ ? name(*kind_) : "coalesced");
}

Turn::Outlook Turn::outlook() {
  if (!stopwatch_) stopwatch_.emplace();
  return {link_.failed(), stopwatch_->read()};
}

Duration Turn::judge(Outlook outlook, std::vector<int> gone, const std::vector<int>& missing) {
  if (outlook.failed) std::rethrow_exception(link_.error());

  // A rank that has ended may just have finished first, so it is named only along with one that is certainly missed.
  const auto [ended, any_cut_off] = link_.casualties();
  if (!gone.empty() || any_cut_off) {
    gone.insert(gone.end(), ended.begin(), ended.end());
    link_.fail(link_.lost(title(), std::move(gone)));
  }
  if (outlook.lasted >= std::min(timeout_, Inquest::threshold)) inquire(outlook.lasted, missing);

  if (watch) watch();
  link_.check_interrupt();
  if (inquest_ && inquest_->busy()) return Duration(1);
  return std::clamp<Duration>(timeout_ - outlook.lasted, std::chrono::milliseconds(1), tick);
}

void Turn::inquire(Duration lasted, const std::vector<int>& missing) {
  if (!inquest_) {
    // On one host a waiter misses every rank that is late. Across hosts it knows only of its own few peers.
    std::function<bool(int)> may_be_late;
    if (link_.party().spans_hosts()) may_be_late = [this](int rank) { return !gone(rank); };
    inquest_ = std::make_unique<Inquest>(Inquest::Case{link_.party(), link_.call(), title(), timeout_, may_be_late});
  }
  const auto failure = inquest_->pursue({.lasted = lasted, .missing = missing, .spare = std::chrono::milliseconds(1)});
  if (failure) link_.fail(*failure);
}

}  // namespace colligo::host
