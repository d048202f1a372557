#include "fault/finalize_guard.hpp"

#include <algorithm>
#include <mutex>
#include <set>

#include "bootstrap/mpi.hpp"

namespace colligo::context {
namespace {

struct Departures {
  std::mutex mutex;
  std::set<const Departure*> all;
};

Departures& departures() {
  static auto* const instance = new Departures;  // Groups may outlive any static object.
  return *instance;
}

}  // namespace

Departure::Departure(const host::Roster& roster, net::Heartbeat* heartbeat) : roster_(roster), heartbeat_(heartbeat) {
  rendezvous::before_mpi_holds_exit(announce_all);
  const std::lock_guard lock(departures().mutex);
  departures().all.insert(this);
}

Departure::~Departure() {
  report_deaths();
  const std::lock_guard lock(departures().mutex);
  departures().all.erase(this);
}

void Departure::announce_all() {
  const std::lock_guard lock(departures().mutex);
  for (const Departure* one : departures().all) {
    one->report_deaths();
    one->roster_.leave();
    if (one->heartbeat_ != nullptr) one->heartbeat_->with([](health::Monitor& monitor) { monitor.leave(); });
  }
}

void Departure::report_deaths() const {
  const auto knows_of_one = [](const health::Monitor& monitor) {
    return std::ranges::any_of(monitor.losses(), [](const auto& loss) {
      return loss.second.fate == health::Fate::died || loss.second.fate == health::Fate::cut_off;
    });
  };
  if (roster_.some_ended() || (heartbeat_ != nullptr && heartbeat_->with(knows_of_one))) {
    rendezvous::mpi_lost_a_process();
  }
}

}  // namespace colligo::context
