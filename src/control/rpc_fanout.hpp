#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>

#include "control/connection_manager.hpp"
#include "control/rpc_connection.hpp"
#include "util/stopwatch.hpp"

namespace colligo::control {

/// Puts a question to the RPC servers of many ranks, a few at a time, and keeps trying until each has answered.
/// Each is called directly, so a silent rank hides no other. One thread at a time.
class RpcFanout {
 public:
  struct Directory {
    std::function<std::string(int rank)> rpc_server;  ///< Its socket's name; empty for a rank on another host.
    std::shared_ptr<ConnectionManager> connections{};
  };

  struct Answer {
    int rank;
    std::string bytes;
  };

  RpcFanout(Directory directory, std::string question)
      : directory_(std::move(directory)), question_(std::move(question)) {}

  /// Does nothing if `rank` still owes an answer.
  void ask(int rank);
  void forget(int rank);

  /// Goes on for `limit`, or until nobody owes an answer. A limit that is not zero grows with the number who do, so
  /// that the caller can afford to look at them all in between.
  std::vector<Answer> advance(Duration limit);

  /// Who owes an answer, and for how long each has been tried, on a `Stopwatch`. Queueing does not count.
  std::map<int, Duration> silences() const;

 private:
  struct Attempt {
    int rank;
    Duration begun;
    std::shared_ptr<ConnectionManager::AcceptQueue> accept_queue{};  // While it is being dialled.
    std::optional<RpcConnection> rpc{};
    bool spare = false;
  };

  struct Debt {
    Duration earlier{};  // Before it last had to queue.
    std::optional<Duration> since{};
    Duration retry{};

    Duration silence(Duration now) const { return earlier + (now - since.value_or(now)); }
  };

  void begin(int rank, bool spare);
  void requeue(int rank, bool behind_many);
  void launch();
  void open(Attempt& attempt, Socket socket) const;
  bool poll_once(Attempt& attempt, std::vector<Answer>& answers);

  Directory directory_;
  std::string question_;
  Stopwatch stopwatch_;
  Duration now_{};
  std::map<int, Debt> debts_;
  std::deque<int> queue_;
  std::list<Attempt> attempts_;
};

}  // namespace colligo::control
