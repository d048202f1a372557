#include "bootstrap/exit_watch.hpp"

#include <fmt/format.h>

#include "bootstrap/launchers.hpp"
#include "bootstrap/secondary_failure.hpp"
#include "bootstrap/socket_store.hpp"
#include "util/rank_format.hpp"
#include "util/settings.hpp"

namespace colligo::bootstrap {
namespace {

// The Python package uses these keys too, in _exits.py.
constexpr const char* any_exit_key = "colligo/exited";
std::string exit_key(int rank) { return fmt::format("{}/{}", any_exit_key, rank); }

constexpr std::chrono::seconds request_limit(5);

}  // namespace

void announce_exit(Store& store, int rank, const std::string& how, bool secondary) noexcept try {
  if (secondary && store.wait(any_exit_key, Duration::zero())) return;
  store.set(exit_key(rank), how, request_limit);
  store.set(any_exit_key, "", request_limit);
} catch (const std::exception&) {
  // Ignored: the launcher's host is lost, which ends the job.
}

bool ExitWatch::poll() try {
  if (!next_poll_.passed()) return false;
  next_poll_ = Deadline(std::chrono::seconds(1));
  const Launch launch = find_launch();
  // A replacement rank does not watch. If the job finishes without it, the launcher ends it and reports no failure.
  const bool replacement = settings::read(restart_count).value_or("0") != "0";
  if (launch.store.empty() || launch.size != size_ || (!store_ && launch.rank != rank_) || replacement) {
    next_poll_ = Deadline(Duration::max());
    return false;
  }
  if (!store_) {
    store_ = join(launchers_store_address(launch.store, settings::read(settings::token).value_or("")), -1, {}, {});
  }
  return store_->wait(any_exit_key, Duration::zero());
} catch (const Error&) {
  return false;  // The launcher is busy or unreachable. The init goes on, since it may not need the launcher.
}

PeerLost ExitWatch::error() const {
  std::vector<int> ranks;
  std::vector<RanksByValue> endings;
  for (int rank = 0; rank < size_; ++rank) {
    if (!store_->wait(exit_key(rank), Duration::zero())) continue;
    ranks.push_back(rank);
    add_rank(endings, store_->get(exit_key(rank), request_limit), rank);
  }
  std::vector<std::string> parts;
  parts.reserve(endings.size());
  for (const RanksByValue& ending : endings) parts.push_back(name_ranks(ending.ranks) + " " + ending.view);
  return PeerLost(fmt::format("colligo: init: {} without joining this group", fmt::join(parts, ", and ")), ranks);
}

}  // namespace colligo::bootstrap
