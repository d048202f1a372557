#pragma once

#include <sys/types.h>

#include <set>
#include <string>
#include <vector>

namespace colligo::cli {

struct RankExit {
  int rank = 0;
  pid_t pid = 0;
  int status = 0;                  ///< From waitpid.
  bool secondary_failure = false;  ///< Another rank has made one of its calls fail.
  std::string host{};              ///< Empty in a job on one host.
  /// If not empty, this entry stands for all of a host's ranks, and says why they ended.
  std::string trouble{};
  bool host_lost = false;  ///< With `trouble`: the host was lost, as opposed to failing to start its ranks.

  std::string who() const {
    const std::string place = host.empty() ? "" : "host " + host + ", ";
    return "rank " + std::to_string(rank) + " (" + place + (pid == 0 ? "not started" : "pid " + std::to_string(pid)) +
           ")";
  }
};

/// A job's running ranks, on this host or on several.
class Ranks {
 public:
  virtual ~Ranks() = default;

  const std::set<int>& running() const { return running_; }

  /// Returns the ranks that have exited. Call after SIGCHLD or SIGIO. Several exits may merge into one SIGCHLD, which
  /// has the pid of the first; pass that as `earliest`, so that it is listed first.
  virtual std::vector<RankExit> collect(pid_t earliest) = 0;
  virtual void signal(int number) = 0;
  /// Starts replacement number `count` for `rank`, which has exited. Returns false if its host is lost.
  virtual bool replace(int rank, int count) = 0;
  /// Whether every running rank was, when last checked, stopped by a signal or waiting for other ranks to join.
  /// `broken` means that some rank is gone for good, so that a wait for all ranks can never end.
  virtual bool stalled(bool broken) = 0;
  /// Kills the ranks that are stopped and, if `broken`, those that wait for others to join.
  virtual void kill_stalled(bool broken) = 0;
  /// Prints a launcher's message on the hosts whose output does not pass through this process.
  virtual void echo(const std::string& /*text*/) {}

  /// Call when all ranks have exited. Ends the processes that they left behind, so that their output streams close.
  virtual void dismiss(int status) = 0;
  /// Call when the ranks' output has been written. Lets the agents exit.
  virtual void release() {}

 protected:
  std::set<int> running_;
};

}  // namespace colligo::cli
