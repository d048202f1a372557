#pragma once

#include <exception>
#include <set>

#include "bootstrap/backoff.hpp"
#include "bootstrap/store_address.hpp"
#include "control/connector.hpp"

namespace colligo::bootstrap {

/// Connects to a store that another process serves: resolves its host's names, and retries every address until the
/// job's store answers at one. Used for one call of `connect`.
class StoreConnector {
 public:
  /// When to give up before the timeout.
  enum class GiveUp : std::uint8_t {
    after_one_round,  ///< Every address has failed at least once.
    if_gone,          ///< Every address has failed in a way that rules out a server which was already listening.
    if_unresolved,    ///< No host name has resolved, for longer than a new DNS name takes to propagate.
  };

  struct Result {
    control::Socket socket{};  ///< Empty if no connection was made.
    control::Endpoint endpoint{};
    bool gave_up = false;    ///< The `GiveUp` condition holds.
    bool deferred = false;   ///< The store was found, but asked this client to retry later.
    std::string failures{};  ///< Each address and why it failed, for an error message.
  };

  /// Identifies itself to the server as `rank`, or with -1 as no rank.
  StoreConnector(const StoreAddress& store_address, int rank);
  ~StoreConnector() { strand_.stop(); }

  /// Retries until connected, until `give_up` holds, or until `timeout` has passed and every address has been tried. At
  /// the latest it returns at `access_deadline(timeout)`. Throws if the store refuses this process.
  Result connect(Duration timeout, const std::function<bool()>& interrupted, GiveUp give_up);

 private:
  using Route = control::Connector::Route;

  std::vector<control::Endpoint> resolve();
  std::optional<Duration> retry(const Route& route);
  void check_not_fatal(std::error_code error);
  bool holds(GiveUp give_up) const;
  std::string failures() const;

  const StoreAddress& store_address_;
  std::vector<std::string> unresolved_;
  Deadline next_lookup_{Duration::zero()};
  Clock::time_point start_ = Clock::now();

  control::Strand strand_;  // Guards all below.
  Backoff backoff_;
  std::set<const Route*> ruled_out_;
  bool deferred_ = false;
  // Set when the server first reports that it is out of descriptors. Retries end at this deadline.
  std::optional<Deadline> exhaustion_;
  std::exception_ptr error_;
  control::Connector connector_;
};

}  // namespace colligo::bootstrap
