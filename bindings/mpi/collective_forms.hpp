// Gives each collective its blocking, non-blocking and persistent form.
//
// A collective is written once, as a function that *plans* it: it checks the arguments, and tells an operation which
// buffers to use. Besides `start`, `pending` and `finish`, that operation has
// - a constructor from the function and the communicator;
// - `run`, which does the same as `start` and `finish`;
// - `refuse`, which takes the collective's turn for a call whose arguments are wrong;
// - `make_persistent`, after which it may be started in any order relative to other collectives.
#pragma once

#include <cctype>

#include "functions.hpp"
#include "packing.hpp"
#include "requests.hpp"

namespace colligo::mpi {

template <auto plan>
struct CollectiveForms;

template <class Operation, class... Parameters, void (*plan)(Operation&, Parameters...)>
struct CollectiveForms<plan> {
  /// Flattened, so that the compiler drops what this collective does not use. The rare paths are not inlined.
  [[gnu::flatten]] static void blocking(Function function, Parameters... arguments, Communicator& comm) {
    Operation operation(function, comm);
    plan_or_refuse(operation, comm, arguments...);
    operation.run();
  }

  static void nonblocking(Function function, Parameters... arguments, Communicator& comm, MPI_Request& handle) {
    auto request = make_request<Operation>(comm, function, comm);
    plan_or_refuse(request->operation, comm, arguments...);
    handle = start_request(std::move(request));
  }

  static void persistent(Function function, Parameters... arguments, Communicator& comm, MPI_Info,
                         MPI_Request& handle) {
    auto request = make_request<Operation>(comm, function, comm);
    plan_or_refuse(request->operation, comm, arguments...);
    request->operation.make_persistent();
    handle = add_persistent_request(std::move(request));
  }

  /// If the program goes on after an error, its next call must not pair with the one that its peers are making.
  static void plan_or_refuse(Operation& operation, const Communicator& comm, Parameters... arguments) {
    try {
      plan(operation, arguments...);
    } catch (const MpiError& error) {
      if (!is_fatal(comm.errhandler)) operation.refuse(error.what());
      throw;
    }
  }
};

/// For the `name` "Bcast", adds MPI_Bcast, MPI_Ibcast and MPI_Bcast_init, and their large-count forms.
template <auto plan>
void add_collective(Functions& functions, const std::string& name) {
  using Forms = CollectiveForms<plan>;
  functions.add_both<Forms::blocking>("MPI_" + name);
  functions.add_both<Forms::nonblocking>("MPI_I" + std::string(1, static_cast<char>(std::tolower(name[0]))) +
                                         name.substr(1));
  functions.add_both<Forms::persistent>("MPI_" + name + "_init");
}

/// The blocks that a rank sends or receives in a collective, one for each peer.
class BlockList {
 public:
  /// Blocks of `count` elements each, end to end.
  BlockList(const void* buffer, MPI_Count count, MPI_Datatype type) : buffer_(buffer), count_(count), type_(type) {}
  /// For a "v" form, whose displacements are in elements.
  BlockList(const void* buffer, Counts counts, Counts displacements, MPI_Datatype type)
      : buffer_(buffer), counts_(counts), displacements_(displacements), type_(type) {}
  /// For a "w" form, whose displacements are in bytes.
  BlockList(const void* buffer, Counts counts, Counts displacements, const MPI_Datatype* types)
      : buffer_(buffer), counts_(counts), displacements_(displacements), types_(types) {}

  Data operator[](int block) const {
    const MPI_Count count = counts_ ? (*counts_)[block] : count_;
    if (types_ && count == 0) return {buffer_, 0, MPI_BYTE};  // Programs leave such a block's type unset.
    if (types_) return {buffer_, count, required(*types_, "array of datatypes")[block], (*displacements_)[block]};
    return Data::part(buffer_, displacements_ ? (*displacements_)[block] : count * block, count, type_);
  }

 private:
  const void* buffer_;
  MPI_Count count_ = 0;
  std::optional<Counts> counts_;
  std::optional<Counts> displacements_;
  MPI_Datatype type_ = MPI_DATATYPE_NULL;
  std::optional<const MPI_Datatype*> types_;
};

}  // namespace colligo::mpi
