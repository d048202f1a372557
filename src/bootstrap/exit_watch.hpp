// How `colligo run` tells ranks that wait in init about a rank that has exited, and so can never arrive.
#pragma once

#include <colligo/error.hpp>
#include <colligo/store.hpp>
#include <memory>
#include <string>

#include "util/deadline.hpp"

namespace colligo::bootstrap {

/// For the launcher: records in its store that `rank` is gone for good. `how` reads like "exited with status 0". A
/// `secondary` exit, which another rank caused, is recorded only if it is the first.
void announce_exit(Store& store, int rank, const std::string& how, bool secondary) noexcept;

/// Looks for the result of `announce_exit`. It finds nothing unless `colligo run` started this process, and the init
/// needs all of the launcher's ranks.
class ExitWatch {
 public:
  /// For an init as `rank` of `size`. Unless it uses `launchers_store`, this connects to that on first need.
  ExitWatch(int rank, int size, std::shared_ptr<Store> launchers_store = nullptr)
      : rank_(rank), size_(size), store_(std::move(launchers_store)) {}

  /// Whether some rank has exited. Asks the launcher at most once a second, and not in the first half second.
  bool poll();

  /// Names the ranks that have exited, which takes a request for each rank. Call after `poll` has returned true.
  PeerLost error() const;

 private:
  int rank_;
  int size_;
  std::shared_ptr<Store> store_;
  Deadline next_poll_{std::chrono::milliseconds(500)};
};

}  // namespace colligo::bootstrap
