#pragma once

#include <cstdint>
#include <future>
#include <string>
#include <thread>
#include <vector>

#include "transport/shm/segment.hpp"
#include "transport/shm/tuning.hpp"

namespace colligo::fault {

/// A process of the job, as it introduced itself.
struct PeerInfo {
  std::string host;
  int pid = 0;
  std::string fd_exchange;
  int host_number = 0;  ///< Equal for the ranks that can share memory.

  /// "(host node7, pid 31877)", with its rank in the job if that is not its `rank` in the group at hand.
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

  /// Prepares new memory, before anyone else sees it.
  static void format(const shm::Segment& segment, int size);

  /// Takes this rank's entry, until destroyed. `peer_infos` are those of the whole job.
  LocalLiveness(shm::Segment segment, std::vector<PeerInfo> peer_infos, int rank);
  ~LocalLiveness();
  LocalLiveness(const LocalLiveness&) = delete;

  /// Of a rank on this host.
  Presence presence(int rank) const;
  bool some_ended() const;

  /// Shows this rank as having left, ahead of its destruction.
  void leave() const;

  /// What the others are to say of this rank if they miss it. At most `max_error_bytes` bytes; one thread at a time.
  void set_last_error(const std::string& words) const;
  std::string last_error(int rank) const;
  static constexpr std::size_t max_error_bytes = 1800;

  /// Once all have taken their entries, all give the same answers to these.
  shm::Hardware hardware() const;
  /// The NUMA node that holds all the cores of a rank on this host, or -1.
  int node(int rank) const;

 private:
  struct Entry;
  static Entry* entries_in(const shm::Segment& segment);

  shm::Segment segment_;
  std::vector<PeerInfo> peer_infos_;
  std::vector<int> places_;  // Of each rank among those on this host, or -1.
  int count_ = 0;
  int rank_;
  std::promise<void> leave_;
  std::thread keeper_;  // A mutex belongs to a thread, and the caller's threads may come and go.
};

}  // namespace colligo::fault
