#include "device/watchdog.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>

#include "fault/hang_detector.hpp"
#include "util/stopwatch.hpp"

namespace colligo::device {

using namespace std::chrono_literals;

struct InquiryState {
  std::shared_ptr<const host::Job> job;  // Whose board the inquest is on. The group may close first.
  Stopwatch stopwatch{};
  std::vector<int> others{};
  std::unique_ptr<host::Inquest> inquest{};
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
  copy.call_ = health::Wait::message;
  copy.peer_ = peer;
  return copy;
}

// A rank that has left is not among them: it finished its device work first.
std::vector<int> Watchdog::dead() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < link_->size(); ++rank) {
    if (needs(rank) && link_->died(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void Watchdog::check_own_device() {
  if (deadline_.passed()) link_->fail(link_->party().late(subject_ + ", on its device", {link_->rank()}, timeout_));
  if (link_->failed()) check_peers();  // This wait needs no other rank. One that does will notice a death.
}

void Watchdog::check_launch_order() {
  link_->check_interrupt();
  if (link_->failed()) std::rethrow_exception(link_->error());
  if (!deadline_.passed()) return;
  const std::string text = fmt::format(
      "timed out after {:g} s: {} has not launched a call that it made earlier on the same device in another group; "
      "ranks must make their calls on a device in the same order across groups",
      seconds(timeout_), link_->introduce(link_->rank()));
  link_->fail({host::Fault::timeout, {link_->rank()}, link_->headline(subject_, text)});
}

void Watchdog::check_vendor(Inquiry& inquiry) {
  link_->check_interrupt();
  if (link_->size() > 1 && !link_->failed()) look_for_frozen_ranks(inquiry);
  check_peers();
}

// A vendor does not say whom it waits for, so only a rank that is frozen can be named.
void Watchdog::look_for_frozen_ranks(Inquiry& inquiry) {
  if (!inquiry) inquiry = std::make_shared<InquiryState>(InquiryState{link_->party().job});
  const Duration lasted = inquiry->stopwatch.read();
  if (lasted < host::Inquest::threshold) return;
  if (!inquiry->inquest) {
    inquiry->inquest = std::make_unique<host::Inquest>(host::Inquest::Case{link_->party(), call_, subject_, timeout_});
    for (int rank = 0; rank < link_->size(); ++rank) {
      if (needs(rank)) inquiry->others.push_back(rank);
    }
  }
  const auto failure = inquiry->inquest->pursue({.lasted = lasted, .missing = inquiry->others, .attended = false});
  if (failure && failure->fault == host::Fault::unresponsive) link_->fail(*failure);
}

void Watchdog::check_peers() {
  // The grace also lets a rank whose own device is late say so first.
  if (!end_of_grace_ && troubled()) end_of_grace_.emplace(grace);
  if (!end_of_grace_ || !end_of_grace_->passed()) return;
  if (const std::vector<int> lost = dead(); !lost.empty()) link_->fail(link_->lost(subject_, lost));
  const std::string text = fmt::format("timed out after {:g} s inside the vendor's library", seconds(timeout_));
  link_->fail({host::Fault::timeout, {}, link_->headline(subject_, text)});
}

void Watchdog::await(Driver& driver, const Event& event) {
  if (!event) return;
  poll_until([&] { return driver.reached(event); }, [&] { link_->check_interrupt(), check_own_device(); });
}

void Watchdog::fail(const std::string& why) {
  // A dying process's sockets may close a moment before its death shows.
  const Deadline settled(100ms);
  poll_briefly([&] { return link_->size() == 1 || link_->failed() || !dead().empty() || settled.passed(); });
  if (const std::vector<int> lost = dead(); !lost.empty()) link_->fail(link_->lost(subject_, lost));
  const std::string text = fmt::format("{} failed: {}", link_->introduce(link_->rank()), why);
  link_->fail({host::Fault::aborted, {link_->rank()}, link_->headline(subject_, text)});
}

}  // namespace colligo::device
