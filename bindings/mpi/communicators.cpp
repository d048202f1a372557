#include "communicators.hpp"

#include <algorithm>
#include <numeric>

#include "environment.hpp"
#include "groups.hpp"
#include "requests.hpp"

namespace colligo::mpi {
namespace {

/// "MPI_Comm_dup #2 of MPI_COMM_WORLD". A long line of ancestors is cut short.
std::string name_after(const std::string& origin, const Communicator& parent) {
  constexpr std::size_t longest = 100;
  const std::string name = fmt::format("{} of {}", origin, parent.group().name());
  return name.size() <= longest ? name : fmt::format("{} of ...{}", origin, name.substr(name.size() - longest / 2));
}

/// A communicator of the parent's `ranks`, which has no group and no handle yet. Null if this rank is not among them.
std::shared_ptr<Communicator> child_of(const Communicator& parent, const std::vector<int>& ranks) {
  const auto own = std::ranges::find(ranks, parent.rank());
  if (own == ranks.end()) return nullptr;
  auto child = std::make_shared<Communicator>(static_cast<int>(own - ranks.begin()), static_cast<int>(ranks.size()));
  child->errhandler = parent.errhandler.load();
  return child;
}

MPI_Comm add_communicator(const std::shared_ptr<Communicator>& comm) { return comm->handle = communicators.add(comm); }

MPI_Comm connect_child(Communicator& parent, const std::vector<int>& ranks, const std::string& name,
                       std::optional<Topology> topology = {}) {
  const std::shared_ptr<Communicator> child = child_of(parent, ranks);
  if (!child) return MPI_COMM_NULL;
  child->topology = std::move(topology);
  child->connect(parent.group().new_group(ranks, {.name = name}));
  return add_communicator(child);
}

void duplicate_with_info(Function function, Communicator& comm, MPI_Info info, MPI_Comm& result) {
  const Info& hints = hints_of(info);
  synchronize(function, comm);
  const MPI_Comm handle = create_communicator(function, comm, all_ranks_of(comm), comm.topology);
  communicator_of(handle).info = hints;
  communicator_of(handle).attributes = comm.attributes.copy(comm.handle);
  result = handle;
}

void duplicate(Function function, Communicator& comm, MPI_Comm& result) {
  duplicate_with_info(function, comm, MPI_INFO_NULL, result);
}

/// MPI_Comm_idup. A callback creates the group, and holds the call's place among the parent's collectives meanwhile.
class Duplication {
 public:
  Duplication(Function function, Communicator& parent, std::shared_ptr<Communicator> child)
      : function_(function), parent_(parent), child_(std::move(child)) {}

  void start() {
    const GroupOptions options{.name = parent_.name_child(function_)};
    work_ = parent_.group()
                .start(merging_call(function_, {}))
                .then([options, child = child_, parent = parent_.group(), ranks = all_ranks_of(parent_)] {
                  child->connect(parent.new_group(ranks, options));
                });
  }
  const Work* pending() const { return work_.test() ? nullptr : &work_; }
  void finish(MPI_Status&) const { work_.wait(); }

 private:
  Function function_;
  Communicator& parent_;
  std::shared_ptr<Communicator> child_;
  Work work_;
};

void start_duplicate_with_info(Function function, Communicator& comm, MPI_Info info, MPI_Comm& result,
                               MPI_Request& request) {
  const std::shared_ptr<Communicator> child = child_of(comm, all_ranks_of(comm));
  child->info = hints_of(info);
  child->topology = comm.topology;
  child->attributes = comm.attributes.copy(comm.handle);
  result = add_communicator(child);
  request = start_request(make_request<Duplication>(comm, function, comm, child));
}

void start_duplicate(Function function, Communicator& comm, MPI_Comm& result, MPI_Request& request) {
  start_duplicate_with_info(function, comm, MPI_INFO_NULL, result, request);
}

/// The ranks in `comm` of the members of `group`.
std::vector<int> ranks_of_group(const Communicator& comm, MPI_Group group) {
  std::vector<int> ranks = ranks_in(comm.group().members(), members_of(group));
  if (std::ranges::count(ranks, MPI_UNDEFINED) > 0) fail(MPI_ERR_GROUP, "the group is not part of the communicator");
  return ranks;
}

void create_from_parent(Function function, Communicator& comm, MPI_Group group, MPI_Comm& result) {
  const std::vector<int> ranks = ranks_of_group(comm, group);
  synchronize(function, comm);
  result = create_communicator(function, comm, ranks);
}

/// Only the group's members call this and the next.
void create_among_members(Function function, Communicator& comm, MPI_Group group, int tag, MPI_Comm& result) {
  const std::string name = name_after(fmt::format("{} with tag {}", function.name, tag), comm);
  result = connect_child(comm, ranks_of_group(comm, group), name);
}

void create_from_group(Function function, MPI_Group group, const char* tag, MPI_Info info, MPI_Errhandler errhandler,
                       MPI_Comm& result) {
  check_errhandler(errhandler);
  const Info& hints = hints_of(info);
  const std::string name = fmt::format("{} with tag {}", function.name, required(tag, "tag"));
  result = connect_child(communicator_of(MPI_COMM_WORLD), members_of(group), name);
  if (result == MPI_COMM_NULL) return;
  communicator_of(result).errhandler = errhandler;
  communicator_of(result).info = hints;
}

/// A rank without a colour joins no communicator.
MPI_Comm split_by(Function function, Communicator& comm, std::optional<std::uint64_t> colour, int key) {
  struct Choice {
    std::uint64_t colour = 0;
    int key = 0;
    int joins = 0;
  };
  std::vector<Choice> choices(comm.size());
  if (colour) choices[comm.rank()] = {*colour, key, 1};
  comm.group().run(merging_call(function, std::as_writable_bytes(std::span(choices))));
  std::vector<int> ranks = all_ranks_of(comm);
  std::erase_if(ranks, [&](int rank) { return choices[rank].joins == 0 || choices[rank].colour != colour; });
  std::ranges::sort(ranks, {}, [&](int rank) { return std::pair(choices[rank].key, rank); });
  return create_communicator(function, comm, ranks);
}

void split(Function function, Communicator& comm, int colour, int key, MPI_Comm& result) {
  if (colour < 0 && colour != MPI_UNDEFINED) fail(MPI_ERR_ARG, "the colour is {}", colour);
  result = split_by(function, comm, colour >= 0 ? std::optional<std::uint64_t>(colour) : std::nullopt, key);
}

/// The host is the only part of the hardware that this knows. For any other, the standard allows MPI_COMM_NULL.
void split_by_type(Function function, Communicator& comm, int type, int key, MPI_Info info, MPI_Comm& result) {
  const bool guided = type == MPI_COMM_TYPE_HW_GUIDED || type == MPI_COMM_TYPE_RESOURCE_GUIDED;
  if (!guided && type != MPI_COMM_TYPE_SHARED && type != MPI_COMM_TYPE_HW_UNGUIDED && type != MPI_UNDEFINED) {
    fail(MPI_ERR_ARG, "{} is no type of split", type);
  }
  const bool by_host =
      type == MPI_COMM_TYPE_SHARED || (guided && hints_of(info).get("mpi_hw_resource_type") == "mpi_shared_memory");
  const std::uint64_t host = comm.group().on_one_host() ? 0 : std::hash<std::string>()(processor_name());
  result = split_by(function, comm, by_host ? std::optional(host) : std::nullopt, key);
}

void free_communicator(MPI_Comm& handle) {
  Communicator& comm = communicator_of(handle);
  if (handle == MPI_COMM_WORLD || handle == MPI_COMM_SELF) fail(MPI_ERR_COMM, "{} cannot be freed", comm.title());
  comm.attributes.clear(handle);
  comm.send_buffer.detach();
  communicators.remove(comm.handle);
  handle = MPI_COMM_NULL;
}

void compare_communicators(Communicator& one, Communicator& other, int& result) {
  result = compare_members(one.group().members(), other.group().members());
  if (result == MPI_IDENT && &one != &other) result = MPI_CONGRUENT;
}

void get_communicator_name(MPI_Comm handle, char* name, int& length) {
  length =
      copy_text(handle == MPI_COMM_NULL ? "MPI_COMM_NULL" : communicator_of(handle).name, name, MPI_MAX_OBJECT_NAME);
}

void set_communicator_info(Communicator& comm, MPI_Info info) {
  for (const auto& [key, value] : hints_of(info).entries) comm.info.set(key, value);
}

}  // namespace

void Communicator::connect(Group group) {
  if (topology) neighborhood_ = group.new_group(all_ranks_of(*this), {.name = "the neighbours in " + group.name()});
  group_ = std::move(group);
}

std::string Communicator::name_child(Function function) {
  return name_after(fmt::format("{} #{}", function.name, number_child()), *this);
}

void open_communicators(const Group& world) {
  for (const MPI_Comm handle : {MPI_COMM_WORLD, MPI_COMM_SELF}) {
    const Group group = handle == MPI_COMM_WORLD ? world : world.new_group({world.rank()}, {.name = "MPI_COMM_SELF"});
    auto* const comm = new Communicator(group.rank(), group.size());
    comm->handle = handle;
    comm->name = group.name();
    comm->connect(group);
    predefined_communicators[handle & 1] = comm;
  }
}

std::vector<std::shared_ptr<Communicator>> all_communicators() {
  std::vector<std::shared_ptr<Communicator>> all;
  for (Communicator* const comm : predefined_communicators) {
    if (comm != nullptr) all.push_back(comm->share());
  }
  communicators.for_each([&](const std::shared_ptr<Communicator>& comm) { all.push_back(comm); });
  return all;
}

void close_communicators() {
  for (const std::shared_ptr<Communicator>& comm : all_communicators()) {
    if (communicators.find(comm->handle) != nullptr) communicators.remove(comm->handle);
  }
  predefined_communicators = {};
}

Call merging_call(Function function, std::span<std::byte> bytes) {
  const auto merge = [](std::byte one, std::byte other) { return one | other; };
  return {.kind = Kind::all_reduce,
          .output = bytes,
          .input = bytes,
          .reduction = Reduction::custom<std::byte>(merge, function.name),
          .label = {function.name}};
}

void synchronize(Function function, Communicator& comm) { comm.group().run(merging_call(function, {})); }

std::vector<int> all_ranks_of(const Communicator& comm) {
  std::vector<int> ranks(comm.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

MPI_Comm create_communicator(Function function, Communicator& parent, const std::vector<int>& ranks,
                             std::optional<Topology> topology) {
  return connect_child(parent, ranks, parent.name_child(function), std::move(topology));
}

void define_communicators(Functions& functions) {
  functions.add<[](Communicator& comm, int& rank) { rank = comm.rank(); }>("MPI_Comm_rank");
  functions.add<[](Communicator& comm, int& size) { size = comm.size(); }>("MPI_Comm_size");
  functions.add<[](Communicator& comm, MPI_Group& group) { group = add_group(comm.group().members()); }>(
      "MPI_Comm_group");
  functions.add<[](Communicator&, int& is_inter) { is_inter = 0; }>("MPI_Comm_test_inter");
  functions.add<[](MPI_Comm& parent) { parent = MPI_COMM_NULL; }>("MPI_Comm_get_parent");
  functions.add<[](Communicator& comm, const char* name) { comm.name = required(name, "name"); }>("MPI_Comm_set_name");
  functions.add<get_communicator_name>("MPI_Comm_get_name");
  functions.add<[](Communicator& comm, MPI_Info& info) { info = add_info(comm.info); }>("MPI_Comm_get_info");
  functions.add<set_communicator_info>("MPI_Comm_set_info");
  functions.add<compare_communicators>("MPI_Comm_compare");
  functions.add<duplicate>("MPI_Comm_dup");
  functions.add<duplicate_with_info>("MPI_Comm_dup_with_info");
  functions.add<start_duplicate>("MPI_Comm_idup");
  functions.add<start_duplicate_with_info>("MPI_Comm_idup_with_info");
  functions.add<create_from_parent>("MPI_Comm_create");
  functions.add<create_among_members>("MPI_Comm_create_group");
  functions.add<create_from_group>("MPI_Comm_create_from_group");
  functions.add<split>("MPI_Comm_split");
  functions.add<split_by_type>("MPI_Comm_split_type");
  functions.add<free_communicator>("MPI_Comm_free", "MPI_Comm_disconnect");
}

}  // namespace colligo::mpi
