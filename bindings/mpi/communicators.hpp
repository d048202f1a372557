// Communicators. Each is one of Colligo's groups, with what MPI attaches to it.
#pragma once

#include <atomic>
#include <colligo/group.hpp>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "attributes.hpp"
#include "environment.hpp"
#include "functions.hpp"
#include "handles.hpp"
#include "info.hpp"
#include "send_buffer.hpp"
#include "topologies.hpp"

namespace colligo::mpi {

/// The program's handle and its requests share it. Its groups shut down when the last of those is gone.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(int rank, int size) : rank_(rank), size_(size) {}

  int rank() const { return rank_; }
  int size() const { return size_; }

  const Group& group() const {
    if (!group_) fail(MPI_ERR_COMM, "the MPI_Comm_idup that makes this communicator is not complete");
    return *group_;
  }
  /// For one with a topology: the group whose messages carry neighbourhood collectives, out of reach of the program's
  /// receives.
  const Group& neighborhood() const { return *neighborhood_; }
  /// Takes its group, and creates a second if it has a topology. All members call this.
  void connect(Group group);
  /// Calls `action` with each of its groups.
  template <class Action>
  void for_each_group(Action action) const {
    if (group_) action(*group_);
    if (neighborhood_) action(*neighborhood_);
  }

  /// For a predefined communicator the result owns nothing, so that copying it takes no atomic instruction.
  std::shared_ptr<Communicator> share() {
    if (handle == MPI_COMM_WORLD || handle == MPI_COMM_SELF) return {std::shared_ptr<void>(), this};
    return shared_from_this();
  }

  /// A name for the group that `function`, a collective on this communicator, creates. It is the same on all ranks.
  std::string name_child(Function function);
  /// A number for a persistent collective on this communicator, from 1 on. It is the same on all ranks.
  std::int64_t number_child() { return ++children_; }

  /// What errors call it.
  std::string title() const { return !name.empty() || !group_ ? name : group_->name(); }
  bool is_renamed() const { return group_ && title() != group_->name(); }

  MPI_Comm handle = MPI_COMM_NULL;
  std::atomic<MPI_Errhandler> errhandler = MPI_ERRORS_ARE_FATAL;  ///< Guards no other data.
  std::string name;
  Info info;
  Attributes attributes;
  std::optional<Topology> topology;
  SendBuffer send_buffer;

 private:
  int rank_;
  int size_;
  std::optional<Group> group_;
  std::optional<Group> neighborhood_;
  std::int64_t children_ = 0;
};

/// MPI_COMM_WORLD and MPI_COMM_SELF, by the last bit of their handles. They are never destroyed.
inline std::array<Communicator*, 2> predefined_communicators;
inline HandleTable<std::shared_ptr<Communicator>, MPI_COMM_NULL> communicators;

/// Null if the handle names no communicator, and while MPI is not running.
inline Communicator* find_communicator(MPI_Comm handle) {
  if ((handle & ~1) == MPI_COMM_WORLD) return predefined_communicators[handle & 1];
  const auto* const comm = communicators.find(handle);
  return comm != nullptr ? comm->get() : nullptr;
}

/// Throws instead of returning null.
inline Communicator& communicator_of(MPI_Comm handle) {
  if (Communicator* const comm = find_communicator(handle)) return *comm;
  check_running();
  fail_for_handle(MPI_ERR_COMM, "communicator", handle, MPI_COMM_NULL);
}

template <bool large>
struct Argument<Communicator&, large> {
  using C = MPI_Comm;

  /// Keeps the communicator alive to the end of the call, if another thread could free it meanwhile.
  struct Held {
    Communicator& comm;
    std::shared_ptr<Communicator> owner;
    operator Communicator&() const { return comm; }
  };

  static Held from(C handle) {
    Communicator& comm = communicator_of(handle);
    return {comm, concurrent_calls ? comm.share() : nullptr};
  }
};

/// Creates MPI_COMM_WORLD and MPI_COMM_SELF.
void open_communicators(const Group& world);
/// The communicators that the program has not freed.
std::vector<std::shared_ptr<Communicator>> all_communicators();
/// Makes all handles invalid.
void close_communicators();

/// A collective that combines the ranks' `bytes` by a bitwise or. It matches only the same `function` on other ranks.
Call merging_call(Function function, std::span<std::byte> bytes);

/// Waits until all ranks of `comm` have called `function`.
void synchronize(Function function, Communicator& comm);

/// Each rank of `comm`, in order.
std::vector<int> all_ranks_of(const Communicator& comm);

/// Completes the collective `function` on `parent`, once its ranks have synchronised: creates the communicator of the
/// parent's `ranks`. Returns MPI_COMM_NULL if this rank is not among them.
MPI_Comm create_communicator(Function function, Communicator& parent, const std::vector<int>& ranks,
                             std::optional<Topology> topology = {});

}  // namespace colligo::mpi
