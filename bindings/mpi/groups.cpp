#include "groups.hpp"

#include <algorithm>

#include "communicators.hpp"
#include "functions.hpp"

namespace colligo::mpi {
namespace {

HandleTable<std::unique_ptr<Members>, MPI_GROUP_NULL> groups;

int member_at(const Members& group, MPI_Count rank) {
  if (rank < 0 || rank >= std::ssize(group)) fail(MPI_ERR_RANK, "a group of {} has no rank {}", group.size(), rank);
  return group[rank];
}

/// Those of `members` that are in `group`, or those that are not.
Members filter(const Members& members, const Members& group, bool inside) {
  const std::vector<int> ranks = ranks_in(group, members);
  Members result;
  for (std::size_t i = 0; i < members.size(); ++i) {
    if ((ranks[i] != MPI_UNDEFINED) == inside) result.push_back(members[i]);
  }
  return result;
}

/// The group of `ranks`, or of all others.
MPI_Group select_ranks(const Members& group, std::span<const int> ranks, bool include) {
  Members chosen;
  std::vector<bool> seen(group.size());
  for (const int rank : ranks) {
    chosen.push_back(member_at(group, rank));
    if (seen[rank]) fail(MPI_ERR_RANK, "rank {} is listed twice", rank);
    seen[rank] = true;
  }
  return add_group(include ? chosen : filter(group, chosen, false));
}

template <bool include>
void select_listed(MPI_Group group, int count, const int* ranks, MPI_Group& result) {
  result = select_ranks(members_of(group), array_of(ranks, count, "ranks"), include);
}

template <bool include>
void select_ranges(MPI_Group group, int count, const std::array<int, 3>* ranges, MPI_Group& result) {
  const Members& members = members_of(group);
  std::vector<int> ranks;
  for (const auto& [first, last, stride] : array_of(ranges, count, "ranges")) {
    if (stride == 0) fail(MPI_ERR_ARG, "a range has a stride of 0");
    for (MPI_Count rank = first; stride > 0 ? rank <= last : rank >= last; rank += stride) {
      member_at(members, rank);
      ranks.push_back(static_cast<int>(rank));
    }
  }
  result = select_ranks(members, ranks, include);
}

template <bool inside>
void filter_group(MPI_Group one, MPI_Group other, MPI_Group& result) {
  result = add_group(filter(members_of(one), members_of(other), inside));
}

void unite_groups(MPI_Group one, MPI_Group other, MPI_Group& result) {
  Members all = members_of(one);
  std::ranges::copy(filter(members_of(other), all, false), std::back_inserter(all));
  result = add_group(std::move(all));
}

void translate_ranks(MPI_Group from, int count, const int* ranks, MPI_Group to, int* results) {
  Members members;
  for (const int rank : array_of(ranks, count, "ranks")) {
    members.push_back(rank == MPI_PROC_NULL ? rank : member_at(members_of(from), rank));
  }
  std::ranges::copy(ranks_in(members_of(to), members), array_of(results, count, "results").begin());
}

void get_group_rank(MPI_Group group, int& rank) {
  rank = ranks_in(members_of(group), std::array{communicator_of(MPI_COMM_WORLD).rank()}).front();
}

void compare_groups(MPI_Group one, MPI_Group other, int& result) {
  result = compare_members(members_of(one), members_of(other));
}

void free_group(MPI_Group& handle) {
  if (!members_of(handle).empty()) groups.remove(handle);
  handle = MPI_GROUP_NULL;
}

}  // namespace

const Members& members_of(MPI_Group handle) {
  static const Members& nobody = *new Members;
  if (handle == MPI_GROUP_EMPTY) return nobody;
  const auto* const group = groups.find(handle);
  if (group == nullptr) fail_for_handle(MPI_ERR_GROUP, "group", handle, MPI_GROUP_NULL);
  return **group;
}

MPI_Group add_group(Members members) {
  return members.empty() ? MPI_GROUP_EMPTY : groups.add(std::make_unique<Members>(std::move(members)));
}

std::vector<int> ranks_in(const Members& group, std::span<const int> members) {
  std::vector<int> by_member(communicator_of(MPI_COMM_WORLD).size(), MPI_UNDEFINED);
  for (int rank = 0; rank < std::ssize(group); ++rank) by_member[group[rank]] = rank;
  std::vector<int> ranks(members.size());
  std::ranges::transform(members, ranks.begin(), [&](int one) { return one == MPI_PROC_NULL ? one : by_member[one]; });
  return ranks;
}

int compare_members(const Members& one, const Members& other) {
  if (one == other) return MPI_IDENT;
  return one.size() == other.size() && filter(one, other, false).empty() ? MPI_SIMILAR : MPI_UNEQUAL;
}

void define_groups(Functions& functions) {
  functions.add<[](MPI_Group group, int& size) { size = static_cast<int>(members_of(group).size()); }>(
      "MPI_Group_size");
  functions.add<get_group_rank>("MPI_Group_rank");
  functions.add<compare_groups>("MPI_Group_compare");
  functions.add<translate_ranks>("MPI_Group_translate_ranks");
  functions.add<select_listed<true>>("MPI_Group_incl");
  functions.add<select_listed<false>>("MPI_Group_excl");
  functions.add<select_ranges<true>>("MPI_Group_range_incl");
  functions.add<select_ranges<false>>("MPI_Group_range_excl");
  functions.add<unite_groups>("MPI_Group_union");
  functions.add<filter_group<true>>("MPI_Group_intersection");
  functions.add<filter_group<false>>("MPI_Group_difference");
  functions.add<free_group>("MPI_Group_free");
}

}  // namespace colligo::mpi
