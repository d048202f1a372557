#pragma once

#include <colligo/array.hpp>
#include <colligo/buffer.hpp>
#include <colligo/call.hpp>
#include <colligo/reduction.hpp>
#include <colligo/store.hpp>
#include <colligo/work.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace colligo {

namespace comm {
class Communicator;
}

/// The options of `init`. Unset fields come from the launcher; without a launcher, the process is rank 0 of 1.
struct Options {
  std::optional<int> rank{};
  std::optional<int> size{};
  std::string address{};  ///< Where rank 0 serves the store, with `port`.
  std::optional<int> port{};
  std::shared_ptr<Store> store{};  ///< Instead of `address` and `port`.
  /// The limit for init and for each call. By default `COLLIGO_TIMEOUT` seconds, or else 30 minutes.
  std::optional<Duration> timeout{};
  std::string name = "world";  ///< The group's name in error messages.
  Backend backend = Backend::automatic;
  /// Reduces along one fixed tree over all ranks, so that results do not depend on which ranks share a host. This rules
  /// out vendor libraries.
  bool placement_invariant = false;
  /// Polled about every 20 ms on each of the caller's threads that sleeps in the library. If it returns true, the wait
  /// throws Aborted. If that thread was running a call itself, the call fails, and so does the group.
  std::function<bool()> interrupted{};
};

/// The options of `Group::new_group`. Unset fields are as in the group that it is called on.
struct GroupOptions {
  std::string name{};  ///< By default the members' ranks in the job.
  std::optional<Duration> timeout{};
  std::optional<bool> placement_invariant{};
  /// Set this if the ranks that are left out may be dead or frozen. Failure notices are then routed around them.
  bool others_are_lost = false;
};

/// Ranks that communicate. A handle: copies refer to the same group, which shuts down when the last one goes.
///
/// All members make the same collectives in the same order. Every method may be called from any thread; a group's
/// collectives run one at a time, in the order made. Sends and receives progress independently of them.
/// Outputs come before inputs, and an input is never written unless it is also the output.
class COLLIGO_API Group {
 public:
  explicit Group(std::shared_ptr<comm::Communicator> state) : state_(std::move(state)) {}

  int rank() const;
  int size() const;
  /// Each member's rank in the group that `init` returned, in this group's order.
  const std::vector<int>& members() const;
  /// This process's index among the job's ranks on its host.
  int local_rank() const;
  bool on_one_host() const;
  const std::string& name() const;
  /// The store that `init` used for the rendezvous.
  std::shared_ptr<Store> store() const;

  /// Creates the group of `ranks`, numbered in that order. Only the listed ranks call this.
  Group subgroup(const std::vector<int>& ranks) const;
  /// As `subgroup`, but needs only the listed processes, and so also works after this group has failed.
  Group new_group(const std::vector<int>& ranks, const GroupOptions& options = {}) const;
  /// A collective that groups the ranks of equal `colour`, ordered by `key` and then by rank.
  /// A negative colour joins no group.
  std::optional<Group> split(int colour, int key = 0) const;

  /// Finishes queued collectives and sends, cancels unmatched receives, and leaves the group. Other groups remain
  /// usable.
  void shutdown() const;
  /// Fails the group on every rank, and returns at once.
  void abort(const std::string& reason = {}) const;
  /// The error that failed the group, or null.
  std::exception_ptr error() const;

  /// Returns a new group of the surviving members, in the same order. Every rank that wants to continue calls this,
  /// usually after an error, and all get the same group. This group fails, if it has not already. If a member is lost
  /// during the shrink, the new group's first call may fail. Throws Unresponsive on the side of a partition that lacks
  /// a majority, and Aborted on a rank that the others have excluded.
  Group shrink() const;
  /// For a group from `shrink`: how many collectives each member had completed in the old group. Otherwise empty.
  const std::vector<std::int64_t>& completed_calls() const;

  /// A collective that admits replacements for the job's ranks that this group lacks. Waits up to `patience` until a
  /// replacement for each is waiting in `init`. Then returns the whole job as a new group, which their `init` returns
  /// too; otherwise returns nothing. This group remains usable.
  std::optional<Group> regrow(Duration patience = {}) const;
  /// For a group from `regrow`: the ranks that have just joined, ascending. Otherwise empty.
  const std::vector<int>& newcomers() const;

  void run(const Call& call) const;
  Work start(Call call) const;

  /// For a binding that builds one operation from several calls: queues `task` as if it were a collective. It runs on a
  /// worker thread when it reaches the front of the queue, or on this thread if `run_if_next` is set and nothing is
  /// ahead of it. The task's collectives run at once, and the group's later ones wait until it returns or calls
  /// `leave_place`. If it throws, the group is aborted. Returns a ticket: `run_if_next(ticket)` runs the task on the
  /// calling thread, if it is next and has not begun.
  std::uint64_t enqueue(std::function<void()> task, bool run_if_next) const;
  void run_if_next(std::uint64_t ticket) const;
  void leave_place() const;

  /// For a task of `enqueue`: marks host memory as in use by this group's collectives, until the returned pointer is
  /// released. Throws InvalidArgument if it would race with a message or another group's call that is in flight.
  std::shared_ptr<const void> claim(std::span<const ConstBuffer> written, std::span<const ConstBuffer> read) const;

  /// Reserves a place in the launch order of `device`, for a binding that queues calls itself and makes them later on
  /// another thread. The group's calls on `device` are launched as if they were made now, or just before the earlier
  /// reservation `before`. Later calls of other groups wait until the returned pointer is released.
  std::shared_ptr<const void> reserve_launch(const Device& device, const void* before = nullptr) const;

  /// Runs `calls`, which must be on host memory, as one collective that ranks compare once. Short calls are packed
  /// together. No call's output may overlap another call's buffers. The first call gives the timeout and the backend.
  void run_coalesced(std::span<const Call> calls) const;
  Work start_coalesced(std::vector<Call> calls) const;

  /// Zeroed, page-aligned host memory that peers on this host use directly, which saves collectives a copy. It is not
  /// a collective: any ranks may pass such a buffer, or a part of one, to any group, and it may outlive this one.
  template <detail::Plain T>
  Array<T> allocate(std::size_t count) const {
    return {allocate_elements(count, sizeof(T)), count};
  }

  void barrier() const { run({}); }
  Work barrier_async() const { return start({}); }

  void broadcast(Buffer data, int root) const { run({Kind::broadcast, data, {}, {}, root}); }
  Work broadcast_async(Buffer data, int root) const { return start({Kind::broadcast, data, {}, {}, root}); }

  /// Only the root's `output` is used.
  void reduce(Buffer output, ConstBuffer input, int root, Reduction op = {}) const {
    run({Kind::reduce, output, input, std::move(op), root});
  }
  Work reduce_async(Buffer output, ConstBuffer input, int root, Reduction op = {}) const {
    return start({Kind::reduce, output, input, std::move(op), root});
  }
  void reduce(Buffer data, int root, Reduction op = {}) const { reduce(data, data, root, std::move(op)); }
  Work reduce_async(Buffer data, int root, Reduction op = {}) const {
    return reduce_async(data, data, root, std::move(op));
  }

  void all_reduce(Buffer output, ConstBuffer input, Reduction op = {}) const {
    run({Kind::all_reduce, output, input, std::move(op)});
  }
  Work all_reduce_async(Buffer output, ConstBuffer input, Reduction op = {}) const {
    return start({Kind::all_reduce, output, input, std::move(op)});
  }
  void all_reduce(Buffer data, Reduction op = {}) const { all_reduce(data, data, std::move(op)); }
  Work all_reduce_async(Buffer data, Reduction op = {}) const { return all_reduce_async(data, data, std::move(op)); }

  /// Only the root's `output` is used. In place, its `input` is its own block of `output`.
  void gather(Blocks output, ConstBuffer input, int root) const {
    run({Kind::gather, std::move(output), input, {}, root});
  }
  Work gather_async(Blocks output, ConstBuffer input, int root) const {
    return start({Kind::gather, std::move(output), input, {}, root});
  }

  /// In place, `input` is this rank's block of `output`.
  void all_gather(Blocks output, ConstBuffer input) const { run({Kind::all_gather, std::move(output), input}); }
  Work all_gather_async(Blocks output, ConstBuffer input) const {
    return start({Kind::all_gather, std::move(output), input});
  }

  /// Only the root's `input` is used. In place, its `output` is its own block of `input`.
  void scatter(Buffer output, ConstBlocks input, int root) const {
    run({Kind::scatter, output, std::move(input), {}, root});
  }
  Work scatter_async(Buffer output, ConstBlocks input, int root) const {
    return start({Kind::scatter, output, std::move(input), {}, root});
  }

  /// In place, `output` is this rank's block of `input`.
  void reduce_scatter(Buffer output, ConstBlocks input, Reduction op = {}) const {
    run({Kind::reduce_scatter, output, std::move(input), std::move(op)});
  }
  Work reduce_scatter_async(Buffer output, ConstBlocks input, Reduction op = {}) const {
    return start({Kind::reduce_scatter, output, std::move(input), std::move(op)});
  }

  /// Block r of `input` goes to rank r; block r of `output` comes from it. In place, the two are the same block.
  void all_to_all(Blocks output, ConstBlocks input) const {
    run({Kind::all_to_all, std::move(output), std::move(input)});
  }
  Work all_to_all_async(Blocks output, ConstBlocks input) const {
    return start({Kind::all_to_all, std::move(output), std::move(input)});
  }

  /// Returns once `data` may be reused, which for a long message is after the receiver has asked for it.
  /// Of one sender's messages, a recv gets the earliest that fits its tag.
  void send(const ConstBuffer& data, int destination, const MessageOptions& options = {}) const;
  Work send_async(const ConstBuffer& data, int destination, MessageOptions options = {}) const;

  /// If the message is too long or has another dtype, throws InvalidArgument and leaves it for the next recv.
  Received recv(const Buffer& data, int source = any_source, const MessageOptions& options = {}) const;
  Work recv_async(const Buffer& data, int source = any_source, MessageOptions options = {}) const;

  /// A send and a recv at once, so that ranks can swap or shift data without deadlock. The buffers must not overlap.
  /// A message that does not fit also aborts the group, since the peer may be waiting for the same reason.
  Received sendrecv(ConstBuffer sent, int destination, Buffer received, int source,
                    const MessageOptions& options = {}) const;

  /// Waits for a message that a recv with this source and tag would get, and describes it without receiving it.
  Received probe(int source = any_source, const MessageOptions& options = {}) const;
  /// The same, but returns nothing if there is no such message yet. Polling for a dead rank throws after a second.
  std::optional<Received> try_probe(int source = any_source, const MessageOptions& options = {}) const;

 private:
  std::shared_ptr<void> allocate_elements(std::size_t count, std::size_t element_size) const;

  std::shared_ptr<comm::Communicator> state_;
};

/// Performs the rendezvous with the job's other ranks and returns the group of all ranks. Each call creates an
/// independent group.
COLLIGO_API Group init(const Options& options = {});

}  // namespace colligo
