#include "device/watchdog.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>

#include "base/stopwatch.hpp"
#include "host/inquest.hpp"

namespace colligo::device {

using namespace std::chrono_literals;

struct Questions {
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

// A rank that has left is not among them: it finished its device work first.
std::vector<int> Watchdog::dead() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < link_->size(); ++rank) {
    if (link_->died(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void Watchdog::check_own_device() {
  link_->check_interrupt();
  if (deadline_.passed()) link_->fail(link_->party().late(subject_ + ", on its device", {link_->rank()}, timeout_));
  if (link_->failed()) check_trouble();  // This wait needs no other rank. One that does will notice a death.
}

void Watchdog::check_vendor(Inquiry& inquiry) {
  link_->check_interrupt();
  if (link_->size() > 1 && !link_->failed()) ask_around(inquiry);
  check_trouble();
}

// A vendor does not say whom it waits for, so only a rank that is frozen can be named.
void Watchdog::ask_around(Inquiry& inquiry) {
  if (!inquiry) inquiry = std::make_shared<Questions>(Questions{link_->party().job});
  const Duration lasted = inquiry->stopwatch.read();
  if (lasted < host::Inquest::threshold) return;
  if (!inquiry->inquest) {
    inquiry->inquest = std::make_unique<host::Inquest>(host::Inquest::Case{link_->party(), call_, subject_, timeout_});
    for (int rank = 0; rank < link_->size(); ++rank) {
      if (rank != link_->rank()) inquiry->others.push_back(rank);
    }
  }
  const auto failure = inquiry->inquest->pursue({.lasted = lasted, .missing = inquiry->others, .attended = false});
  if (failure && failure->fault == host::Fault::unresponsive) link_->fail(*failure);
}

void Watchdog::check_trouble() {
  // The grace also lets a rank whose own device is late say so first.
  if (!last_chance_ && troubled()) last_chance_.emplace(grace);
  if (!last_chance_ || !last_chance_->passed()) return;
  if (const std::vector<int> lost = dead(); !lost.empty()) link_->fail(link_->lost(subject_, lost));
  const std::string text = fmt::format("timed out after {:g} s inside the vendor's library", seconds(timeout_));
  link_->fail({host::Fault::timeout, {}, link_->headline(subject_, text)});
}

void Watchdog::await(Driver& driver, const Event& event) {
  if (event) poll_until([&] { return driver.reached(event); }, [&] { check_own_device(); });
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
