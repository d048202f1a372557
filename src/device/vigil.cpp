#include "device/vigil.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>

namespace colligo::device {

using namespace std::chrono_literals;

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
std::vector<int> Vigil::dead() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < link_->size(); ++rank) {
    if (link_->died(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void Vigil::check(Suspect suspect) {
  link_->check_interrupt();
  if (suspect == Suspect::own_device) {
    if (deadline_.passed()) link_->fail(link_->party().late(subject_ + ", on its device", {link_->rank()}, timeout_));
    if (!link_->failed()) return;  // This wait needs no other rank. One that does will notice a death.
  }

  // The grace also lets a rank whose own device is late say so first.
  if (!last_chance_ && troubled()) last_chance_.emplace(grace);
  if (!last_chance_ || !last_chance_->passed()) return;
  if (const std::vector<int> lost = dead(); !lost.empty()) link_->fail(link_->lost(subject_, lost));
  const std::string text = fmt::format("timed out after {:g} s inside the vendor's library", seconds(timeout_));
  link_->fail({host::Fault::timeout, {}, link_->headline(subject_, text)});
}

void Vigil::await(Driver& driver, const Event& event) {
  if (event) poll_until([&] { return driver.reached(event); }, [&] { check(Suspect::own_device); });
}

void Vigil::fail(const std::string& why) {
  // A dying process's sockets may close a moment before its death shows.
  const Deadline settled(100ms);
  poll_briefly([&] { return link_->size() == 1 || link_->failed() || !dead().empty() || settled.passed(); });
  if (const std::vector<int> lost = dead(); !lost.empty()) link_->fail(link_->lost(subject_, lost));
  const std::string text = fmt::format("{} failed: {}", link_->introduce(link_->rank()), why);
  link_->fail({host::Fault::aborted, {link_->rank()}, link_->headline(subject_, text)});
}

}  // namespace colligo::device
