#include "mpi/calls.hpp"

#include <array>

#include "mpi/abis.hpp"

namespace colligo::plugin {
namespace {

template <class Abi>
class Calls final : public MpiCalls {
 public:
  Calls(const Library& library, Abi abi) : mpi_(library), abi_(abi) {
    // Open MPI creates a communicator by sending messages on the parent, with the given tag, and a wildcard receive in
    // the program could match them. Wildcards never match negative tags, so use one. MPI_Comm_create_group rejects
    // negative tags, so call the internal function behind it.
    if (void* unchecked = library.find("ompi_comm_create_group")) {
      mpi_.create_group = reinterpret_cast<decltype(mpi_.create_group)>(unchecked);
      tag_sign_ = -1;
    }
  }

  bool initialised() override { return ask<int>(mpi_.initialized) != 0; }
  bool finalised() override { return ask<int>(mpi_.finalized) != 0; }
  int thread_level() override { return ask<int>(mpi_.query_thread); }
  void finalise() override { mpi_.finalize(); }

  void initialise() override {
    ask<int>(mpi_.init_thread, nullptr, nullptr, mpi_thread_multiple);
    for (const Native communicator : {abi_.world, abi_.self})
      check(mpi_.set_errhandler(communicator, abi_.errors_return));
  }

  bootstrap::MpiWorld world() override {
    return {ask<int>(mpi_.comm_rank, abi_.world), ask<int>(mpi_.comm_size, abi_.world)};
  }

  int highest_tag() override {
    constexpr int guaranteed = 32767;
    int* value = nullptr;
    return ask<int>(mpi_.get_attr, abi_.world, Abi::tag_limit_key, &value) != 0 ? *value : guaranteed;
  }

  void before_finalising(std::function<void()> hook) override {
    hook_ = std::move(hook);
    const auto never_copy = [](Native, int, void*, void*, void*, int* copied) { return *copied = 0; };
    const auto on_delete = [](Native, int, void* self, void*) {
      static_cast<Calls*>(self)->hook_();
      return 0;
    };
    int key = 0;
    check(mpi_.create_keyval(never_copy, on_delete, &key, nullptr));
    check(mpi_.set_attr(abi_.self, key, this));
  }

  Handle create_communicator(const std::vector<int>& members, std::uint64_t key) override {
    constexpr int lowest_tag = 1 << 14;  // Far from those that programs and Open MPI's own collectives start with.
    const int tag = tag_sign_ * (lowest_tag + static_cast<int>(key % lowest_tag));
    auto everyone = ask<Native>(mpi_.comm_group, abi_.world);
    auto group = ask<Native>(mpi_.group_incl, everyone, static_cast<int>(members.size()), members.data());
    const auto communicator = ask<Native>(mpi_.create_group, abi_.world, group, tag);
    mpi_.group_free(&group);
    mpi_.group_free(&everyone);
    check(mpi_.set_errhandler(communicator, abi_.errors_return));
    return handle(communicator);
  }

  std::optional<Arrival> next_arrival(Handle communicator) override {
    int found = 0;
    Native message{};
    const auto status =
        ask<Status>(mpi_.improbe, Abi::any_source, Abi::any_tag, native(communicator), &found, &message);
    if (found == 0) return std::nullopt;
    const auto bytes = static_cast<std::size_t>(ask<int>(mpi_.get_count, &status, abi_.byte));
    return Arrival{handle(message), status.source, status.tag, bytes};
  }

  Handle start_send(Handle communicator, int rank, int tag, std::span<const std::byte> bytes) override {
    const int count = static_cast<int>(bytes.size());
    return handle(ask<Native>(mpi_.isend, bytes.data(), count, abi_.byte, rank, tag, native(communicator)));
  }

  Handle start_recv(const Arrival& arrival, std::byte* bytes) override {
    Native message = native(arrival.message);
    return handle(ask<Native>(mpi_.imrecv, bytes, static_cast<int>(arrival.bytes), abi_.byte, &message));
  }

  Handle start_broadcast(Handle communicator, std::span<std::byte> bytes) override {
    const int count = static_cast<int>(bytes.size());
    return handle(ask<Native>(mpi_.ibcast, bytes.data(), count, abi_.byte, 0, native(communicator)));
  }

  Handle start_barrier(Handle communicator) override {
    return handle(ask<Native>(mpi_.ibarrier, native(communicator)));
  }

  bool is_complete(Handle request) override {
    Native own = native(request);
    int complete = 0;
    ask<Status>(mpi_.test, &own, &complete);
    return complete != 0;
  }

 private:
  using Native = typename Abi::Handle;
  using Status = typename Abi::Status;

  // Only a C-style cast works for both MPICH's integer handles and Open MPI's pointers.
  static Handle handle(Native value) { return (Handle)value; }
  static Native native(Handle value) { return (Native)value; }

  /// Calls an MPI function whose last parameter is an output, and returns that output.
  template <class Result, class Function, class... Arguments>
  Result ask(Function* function, Arguments... arguments) {
    Result result{};
    check(function(arguments..., &result));
    return result;
  }

  void check(int code) {
    if (code == 0) return;
    std::array<char, mpi_longest_text> text{};
    int length = 0;
    mpi_.error_string(code, text.data(), &length);
    throw Error(std::string("MPI reports: ") + text.data());
  }

  MpiFunctions<Abi> mpi_;
  Abi abi_;
  int tag_sign_ = 1;
  std::function<void()> hook_;
};

}  // namespace

std::unique_ptr<MpiCalls> bind_calls(const MpiLibrary& library) {
  if (library.family == MpiFamily::mpich) return std::make_unique<Calls<MpichAbi>>(library.code, MpichAbi());
  return std::make_unique<Calls<OpenMpiAbi>>(library.code, OpenMpiAbi(library.code));
}

}  // namespace colligo::plugin
