#pragma once

#include <cstdint>
#include <future>
#include <string>
#include <thread>
#include <vector>

#include "transport/shm/segment.hpp"
#include "transport/shm/tuning.hpp"

namespace colligo::fault {

/// What a process of the job published about itself during `init`.
struct PeerInfo {
  std::string host;
  int pid = 0;
  std::string fd_exchange;
  int host_number = 0;  ///< Equal for the ranks that can share memory.

  /// "(host node7, pid 31877)". Includes the job rank `in_job` if that differs from the group rank `rank`.
  std::string whereabouts(int rank, int in_job) const;
};

enum class Presence : std::uint32_t { expected, present, left, ended };

/// Which of a job's processes on this host are alive. Thread-safe.
///
/// Each keeps a robust mutex locked in shared memory, and the kernel marks that mutex when the process ends, however
/// it ends. Unlike a socket, the lock is not inherited by a forked child; unlike a pidfd, it costs no descriptor.
class LocalLiveness {
 public:
  static std::size_t bytes_for(int size);

  /// Initialises the mutexes in a new segment. Call before sharing it.
  static void format(const shm::Segment& segment, int size);

  /// Marks this rank as present, until destruction. `peer_infos` covers the whole job.
  LocalLiveness(shm::Segment segment, std::vector<PeerInfo> peer_infos, int rank);
  ~LocalLiveness();
  LocalLiveness(const LocalLiveness&) = delete;

  /// `rank` must be on this host.
  Presence presence(int rank) const;
  bool some_ended() const;

  /// Marks this rank as having left, without waiting for the destructor.
  void leave() const;

  /// Stores the error that other ranks report if this rank goes missing. Truncated to `max_error_bytes`. Used by one
  /// thread at a time.
  void set_last_error(const std::string& text) const;
  std::string last_error(int rank) const;
  static constexpr std::size_t max_error_bytes = 1800;

  /// `hardware` and `node` return the same on every local rank, once all of them have constructed this object.
  shm::Hardware hardware() const;
  /// The NUMA node that holds all the cores of a rank on this host, or -1.
  int node(int rank) const;

 private:
  struct Entry;
  static Entry* entries_in(const shm::Segment& segment);

  shm::Segment segment_;
  std::vector<PeerInfo> peer_infos_;
  std::vector<int> places_;  // Each job rank's index among those on this host, or -1.
  int count_ = 0;
  int rank_;
  std::promise<void> leave_;
  std::thread mutex_holder_;  // Holds the robust mutex. The caller's threads cannot, since they may exit.
};

}  // namespace colligo::fault
