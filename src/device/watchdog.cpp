#include "device/watchdog.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>

#include "fault/hang_detector.hpp"
#include "util/stopwatch.hpp"

namespace colligo::device {

using namespace std::chrono_literals;

struct HangCheckState {
  // Keeps alive the registry that `hang_detector` uses, because the group may be closed first.
  std::shared_ptr<const fault::PeerTable> job;
  Stopwatch stopwatch{};
  std::vector<int> others{};
  std::unique_ptr<fault::HangDetector> hang_detector{};
};

bool poll_briefly(const std::function<bool()>& ready) noexcept {
  try {
    const Deadline end(5s);
    bool done = false;
    poll_until([&] { return (done = ready()) || end.passed(); }, [] {});
    return done;
  } catch (...) {
    return false;
  }
}

Watchdog Watchdog::for_message_with(int peer) const {
  Watchdog copy = *this;
  copy.call_ = fault::Wait::message;
  copy.peer_ = peer;
  return copy;
}

// The needed ranks that have died. A rank that left in good order is not listed: it finished its device work first.
std::vector<int> Watchdog::dead() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < comm_state_->size(); ++rank) {
    if (needs(rank) && comm_state_->died(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void Watchdog::check_own_device() {
  if (deadline_.passed())
    comm_state_->fail(comm_state_->rank_map().late(subject_ + ", on its device", {comm_state_->rank()}, timeout_));
  // A peer's death alone does not end this wait, which needs no peer. A wait that needs the peer will detect it.
  if (comm_state_->failed()) check_peers();
}

void Watchdog::check_launch_order() {
  comm_state_->check_interrupt();
  if (comm_state_->failed()) std::rethrow_exception(comm_state_->error());
  if (!deadline_.passed()) return;
  const std::string text = fmt::format(
      "timed out after {:g} s: {} has not launched a call that it made earlier on the same device in another group; "
      "ranks must make their calls on a device in the same order across groups",
      seconds(timeout_), comm_state_->introduce(comm_state_->rank()));
  comm_state_->fail({Fault::timeout, {comm_state_->rank()}, comm_state_->headline(subject_, text)});
}

void Watchdog::check_vendor(HangCheck& hang_check) {
  comm_state_->check_interrupt();
  if (comm_state_->size() > 1 && !comm_state_->failed()) look_for_frozen_ranks(hang_check);
  check_peers();
}

// Fails the group if a needed rank is frozen. A vendor's library does not say which rank it waits for, so a rank that
// is merely late cannot be named.
void Watchdog::look_for_frozen_ranks(HangCheck& hang_check) {
  if (!hang_check) hang_check = std::make_shared<HangCheckState>(HangCheckState{comm_state_->rank_map().job});
  const Duration lasted = hang_check->stopwatch.read();
  if (lasted < fault::HangDetector::threshold) return;
  if (!hang_check->hang_detector) {
    hang_check->hang_detector = std::make_unique<fault::HangDetector>(
        fault::HangDetector::Config{comm_state_->rank_map(), call_, subject_, timeout_});
    for (int rank = 0; rank < comm_state_->size(); ++rank) {
      if (needs(rank)) hang_check->others.push_back(rank);
    }
  }
  const auto failure =
      hang_check->hang_detector->poll_once({.lasted = lasted, .missing = hang_check->others, .attended = false});
  if (failure && failure->fault == Fault::unresponsive) comm_state_->fail(*failure);
}

void Watchdog::check_peers() {
  // Wait for `grace` before failing. That also lets a rank whose own device is late report itself first.
  if (!end_of_grace_ && has_cause_to_stop()) end_of_grace_.emplace(grace);
  if (!end_of_grace_ || !end_of_grace_->passed()) return;
  if (const std::vector<int> lost = dead(); !lost.empty()) comm_state_->fail(comm_state_->lost(subject_, lost));
  const std::string text = fmt::format("timed out after {:g} s inside the vendor's library", seconds(timeout_));
  comm_state_->fail({Fault::timeout, {}, comm_state_->headline(subject_, text)});
}

void Watchdog::await(Driver& driver, const Event& event) {
  if (!event) return;
  poll_until([&] { return driver.reached(event); }, [&] { comm_state_->check_interrupt(), check_own_device(); });
}

void Watchdog::fail(const std::string& why) {
  // Wait briefly for a death that would explain the error. A dying process's sockets may close before its death shows.
  const Deadline settled(100ms);
  poll_briefly(
      [&] { return comm_state_->size() == 1 || comm_state_->failed() || !dead().empty() || settled.passed(); });
  if (const std::vector<int> lost = dead(); !lost.empty()) comm_state_->fail(comm_state_->lost(subject_, lost));
  const std::string text = fmt::format("{} failed: {}", comm_state_->introduce(comm_state_->rank()), why);
  comm_state_->fail({Fault::aborted, {comm_state_->rank()}, comm_state_->headline(subject_, text)});
}

}  // namespace colligo::device
