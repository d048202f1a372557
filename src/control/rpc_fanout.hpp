#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>

#include "control/rpc_pool.hpp"
#include "util/stopwatch.hpp"

namespace colligo::control {

/// Sends one request to the RPC servers of many ranks, a few at a time, and retries until each has answered. Each rank
/// is contacted directly, so a silent rank cannot hide the answer of another. It works on the caller's thread,
/// inside `advance`, so a rank's silence is never judged while its answer lies unread. Not thread-safe.
class RpcFanout {
 public:
  struct Directory {
    /// Returns the name of the Unix socket of `rank`'s RPC server, or an empty string if `rank` is on another host.
    std::function<std::string(int rank)> rpc_server;
    std::shared_ptr<RpcPool> pool{};  ///< For the ranks on other hosts.
  };

  struct Answer {
    int rank;
    std::string bytes;
  };

  RpcFanout(Directory directory, std::string request)
      : directory_(std::move(directory)), request_(std::move(request)) {}

  /// Queues the request for `rank`, unless one is already outstanding.
  void ask(int rank);
  void forget(int rank);

  /// Makes progress for `limit`, or until no request is outstanding, and returns the new answers. A nonzero `limit` is
  /// extended in proportion to the outstanding requests, so that the caller can afford to scan them all between calls.
  std::vector<Answer> advance(Duration limit);

  /// For each rank that has not answered, how long it has been tried, by a `Stopwatch`. Time spent queued behind other
  /// ranks does not count.
  std::map<int, Duration> silences() const;

 private:
  struct Attempt {
    int rank;
    Duration begun;
    bool spare;
    std::shared_ptr<RpcConnection> connection;  // Null if the attempt has failed at once.
    std::shared_ptr<RpcConnection::Call> call;
  };

  struct PendingRequest {
    Duration earlier{};  // The silence accumulated before the rank was last requeued.
    std::optional<Duration> since{};
    Duration retry{};

    Duration silence(Duration now) const { return earlier + (now - since.value_or(now)); }
  };

  std::shared_ptr<RpcConnection> connect(int rank, PendingRequest& pending) const;
  void begin(int rank, bool spare);
  void requeue(int rank, bool behind_many);
  void launch();
  bool poll_once(Attempt& attempt, std::vector<Answer>& answers);

  Directory directory_;
  std::string request_;
  Stopwatch stopwatch_;
  Duration now_{};
  std::map<int, PendingRequest> pending_;
  std::deque<int> queue_;
  std::list<Attempt> attempts_;
};

}  // namespace colligo::control
