#pragma once

#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <string>

#include "fabric/progress_thread.hpp"
#include "mpi/calls.hpp"
#include "mpi/finalize_barrier.hpp"

namespace colligo::plugin {

/// The MPI state that all transports of a process share: private communicators, incoming messages sorted by tag, and
/// abandoned transfers. The caller must hold `mutex` for all methods but `background_progress` and `close`.
class MpiContext final : public ProgressHook {
 public:
  /// A private communicator. There is at most one for each set of members, and it lasts until MPI is finalised.
  struct Communicator {
    std::uint64_t key = 0;     ///< The same on all members.
    std::vector<int> members;  ///< Ranks of MPI_COMM_WORLD, ascending.
    std::optional<MpiCalls::Handle> handle{};
    std::string trouble{};  ///< Why creating it failed or it can no longer be used. Otherwise empty.

    bool ready() const { return handle && trouble.empty(); }
    int place_of(int world_rank) const;
  };

  /// A transport's arrivals, by their sender's rank in MPI_COMM_WORLD. No queue is empty.
  using Inbox = std::map<int, std::deque<MpiCalls::Arrival>>;

  /// Every transfer goes through one of these. MPI cannot cancel a send or a receive that has begun, so it must never
  /// be given the caller's memory.
  struct BounceBuffer {
    std::unique_ptr<std::byte[]> bytes;
    std::size_t capacity = 0;
    MpiCalls::Handle request = 0;
  };

  static std::shared_ptr<MpiContext> create(MpiCalls& mpi, const bootstrap::MpiExit& exit,
                                            std::optional<FinalizeBarrier> finalize_barrier);
  explicit MpiContext(MpiCalls& calls) : mpi(calls), world(calls.world()), highest_tag_(calls.highest_tag()) {}

  std::mutex mutex;
  MpiCalls& mpi;
  const bootstrap::MpiWorld world;

  /// Returns the communicator of `members`, and starts creating it in the background if it is new. Only the members
  /// take part.
  const Communicator& communicator_of(std::vector<int> members);
  const Communicator& communicator(std::uint64_t key) const { return communicators_.at(key); }

  /// The keys of the communicators that are ready, largest first.
  std::vector<std::uint64_t> ready_communicators() const;

  /// Creates an inbox and returns its tag. Tags are never reused, so no message for an earlier transport can reach it.
  int open_inbox();
  Inbox& inbox(int tag) { return inboxes_.at(tag); }
  void close_inbox(int tag);

  /// Sorts what has arrived into the inboxes.
  void collect(const Communicator& communicator);

  BounceBuffer take_bounce_buffer(std::size_t bytes);
  void recycle(BounceBuffer bounce);

  /// Keeps the bounce buffer until MPI is done with it.
  void abandon(BounceBuffer bounce) { abandoned_.push_back(std::move(bounce)); }

  /// Receives the message and drops it, so that its send can complete.
  void discard(const MpiCalls::Arrival& arrival);

  Outcome background_progress() override;

  /// Ends all use of MPI. MPI_Finalize also calls this, through a hook; a second call does nothing.
  void close(const bootstrap::MpiExit& exit, std::optional<FinalizeBarrier> finalize_barrier);

 private:
  void make(Communicator& communicator);
  void tidy();
  bool has_ended(MpiCalls::Handle request);

  static constexpr int goodbye_tag = 0;  // No inbox has it.

  const int highest_tag_;
  int last_tag_ = goodbye_tag;
  int goodbyes_ = 0;
  int being_made_ = 0;
  bool closed_ = false;
  std::map<std::uint64_t, Communicator> communicators_;
  std::map<int, Inbox> inboxes_;
  std::list<BounceBuffer> abandoned_;
  std::multimap<std::size_t, BounceBuffer> spare_;  // By capacity.
  std::size_t spare_bytes_ = 0;
};

}  // namespace colligo::plugin
