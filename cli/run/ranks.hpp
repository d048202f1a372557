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
  std::string trouble{};           ///< If not empty, this is the end of all of a host's ranks, and says why.
  bool host_lost = false;          ///< They had been started.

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

  /// Call after SIGCHLD or SIGIO. Deaths that pile up leave one signal, which tells of the `earliest`.
  virtual std::vector<RankExit> collect(pid_t earliest) = 0;
  virtual void signal(int number) = 0;
  /// Starts a rank that has ended for the `count`th time more. Returns false if its host is lost.
  virtual bool replace(int rank, int count) = 0;
  /// Whether each rank was lately found stopped, or waiting for the job to be whole. In a `broken` job it never will.
  virtual bool stalled(bool broken) = 0;
  /// Kills the ranks that are stopped, and in a `broken` job those that wait.
  virtual void kill_stalled(bool broken) = 0;
  /// Repeats a line of the launcher's where the ranks' output does not pass through this process.
  virtual void echo(const std::string& /*text*/) {}

  /// All have ended. Ends what they left behind, so that their output ends too.
  virtual void dismiss(int status) = 0;
  /// Their output has been written.
  virtual void release() {}

 protected:
  std::set<int> running_;
};

}  // namespace colligo::cli
