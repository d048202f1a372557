// Starts the ranks, each with its environment, its cores and its streams.
#pragma once

#include <colligo/store.hpp>
#include <csignal>
#include <memory>
#include <vector>

#include "base/descriptor.hpp"
#include "job.hpp"
#include "relay.hpp"

namespace colligo::cli {

/// The ranks, and what they need for as long as they run.
struct Spawned {
  std::vector<pid_t> pids;  ///< Each leads a process group.
  int exec_error = 0;       ///< The errno with which the program could not be run, if so.
  std::shared_ptr<Store> store;
  Descriptor master_port;
};

/// The ranks start with `signal_mask`, and are killed if the calling thread ends.
Spawned spawn(const Job& job, Relay& relay, const sigset_t& signal_mask);

}  // namespace colligo::cli
