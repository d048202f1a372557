#include "fault/finalize_guard.hpp"

#include <algorithm>
#include <mutex>
#include <set>

#include "bootstrap/mpi.hpp"

namespace colligo::fault {
namespace {

struct FinalizeGuards {
  std::mutex mutex;
  std::set<const FinalizeGuard*> all;
};

FinalizeGuards& finalize_guards() {
  static auto* const instance = new FinalizeGuards;  // Groups may outlive any static object.
  return *instance;
}

}  // namespace

FinalizeGuard::FinalizeGuard(const LocalLiveness& liveness, Heartbeat* heartbeat)
    : liveness_(liveness), heartbeat_(heartbeat) {
  bootstrap::before_mpi_holds_exit(announce_all);
  const std::lock_guard lock(finalize_guards().mutex);
  finalize_guards().all.insert(this);
}

FinalizeGuard::~FinalizeGuard() {
  report_deaths();
  const std::lock_guard lock(finalize_guards().mutex);
  finalize_guards().all.erase(this);
}

void FinalizeGuard::announce_all() {
  const std::lock_guard lock(finalize_guards().mutex);
  for (const FinalizeGuard* one : finalize_guards().all) {
    one->report_deaths();
    one->liveness_.leave();
    if (one->heartbeat_ != nullptr) one->heartbeat_->with([](FailureDetector& detector) { detector.leave(); });
  }
}

void FinalizeGuard::report_deaths() const {
  const auto knows_of_one = [](const FailureDetector& detector) {
    return std::ranges::any_of(detector.losses(), [](const auto& loss) {
      return loss.second.peer_state == transport::PeerState::died ||
             loss.second.peer_state == transport::PeerState::cut_off;
    });
  };
  if (liveness_.some_ended() || (heartbeat_ != nullptr && heartbeat_->with(knows_of_one))) {
    bootstrap::mpi_lost_a_process();
  }
}

}  // namespace colligo::fault
