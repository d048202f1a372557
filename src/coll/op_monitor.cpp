#include "coll/op_monitor.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace colligo::coll {

std::string OpMonitor::subject() const {
  return comm_state_.call() == 0 ? "while forming" : fmt::format("call {}", comm_state_.call());
}

std::string OpMonitor::title() const {
  if (comm_state_.call() == 0) return subject();
  return fmt::format("{} ({})", subject(), function_ != nullptr ? function_ : kind_ ? name(*kind_) : "coalesced");
}

OpMonitor::Outlook OpMonitor::outlook() {
  if (!stopwatch_) stopwatch_.emplace();
  return {comm_state_.failed(), stopwatch_->read()};
}

Duration OpMonitor::judge(Outlook outlook, std::vector<int> gone, const std::vector<int>& missing) {
  if (outlook.failed) std::rethrow_exception(comm_state_.error());

  // A rank that died on another host may have finished its part of this call first. So `ended` is reported only if the
  // call fails anyway: a rank that it needs is gone, or a host is cut off.
  const auto [ended, any_cut_off] = comm_state_.remote_losses();
  if (!gone.empty() || any_cut_off) {
    if (const auto deadlock = hang_detector_ ? hang_detector_->announced_deadlock() : std::nullopt)
      comm_state_.fail(*deadlock);
    gone.insert(gone.end(), ended.begin(), ended.end());
    comm_state_.fail(comm_state_.lost(title(), std::move(gone)));
  }
  if (outlook.lasted >= std::min(timeout_, fault::HangDetector::threshold)) inquire(outlook.lasted, missing);

  if (watch) watch();
  comm_state_.check_interrupt();
  if (hang_detector_ && hang_detector_->busy()) return Duration(1);
  return std::clamp<Duration>(timeout_ - outlook.lasted, std::chrono::milliseconds(1), tick);
}

void OpMonitor::inquire(Duration lasted, const std::vector<int>& missing) {
  if (!hang_detector_) {
    // On one host, `missing` lists every late rank. Across hosts it lists only this rank's direct peers, so any other
    // member may be late too.
    std::function<bool(int)> may_be_late;
    if (comm_state_.rank_map().spans_hosts()) may_be_late = [this](int rank) { return !gone(rank); };
    hang_detector_ = std::make_unique<fault::HangDetector>(
        fault::HangDetector::Config{comm_state_.rank_map(), comm_state_.call(), title(), timeout_, may_be_late});
    progress_at_start_ = transfers_ + step_;
  }
  const auto failure = hang_detector_->poll_once({.lasted = lasted,
                                                  .missing = missing,
                                                  .spare = std::chrono::milliseconds(1),
                                                  .progress = transfers_ + step_ - progress_at_start_});
  if (failure) comm_state_.fail(*failure);
}

}  // namespace colligo::coll
