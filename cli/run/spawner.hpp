#pragma once

#include <sys/resource.h>

#include <array>
#include <string>
#include <vector>

#include "run/guard.hpp"
#include "run/job.hpp"
#include "util/descriptor.hpp"

namespace colligo::cli {

Environment own_environment();

/// Starts programs with the signal mask and the limits that the launcher was started with.
class Spawner {
 public:
  struct Child {
    std::vector<std::string> command;
    Environment environment;
    std::array<int, 3> streams;  ///< Descriptors for its standard streams; -1 is /dev/null.
    Cpus cpus{};
    bool raise_descriptor_limit = false;  ///< Gives it the hard `ulimit -n`, and not the soft one.
  };

  /// Raises this process's limit on descriptors, as it holds several for each rank.
  explicit Spawner(const Signals& signals);

  /// Starts `child(0)` to `child(count - 1)`. Each leads a process group, and is killed if the calling thread ends.
  /// Throws a Refusal if a program cannot be run.
  std::vector<pid_t> start(int count, const std::function<Child(int)>& child) const;

 private:
  sigset_t signal_mask_;
  rlimit descriptor_limit_{};
};

}  // namespace colligo::cli
