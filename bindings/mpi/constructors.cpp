// The constructors of derived datatypes, and the functions that give their arguments back.
#include <algorithm>
#include <mutex>

#include "datatypes.hpp"

namespace colligo::mpi {
namespace {

using TypePointer = std::shared_ptr<Datatype>;
using Block = Datatype::Block;

/// Collects a constructor's arguments, in the order in which MPI_Type_get_contents gives them. A large-count
/// constructor has all its counts and displacements in one array.
class Constructor {
 public:
  Constructor(int combiner, bool is_large) : contents_{combiner}, is_large_(is_large) {}

  int integer(int value) { return contents_.integers.emplace_back(value); }

  /// A stride or a displacement in elements.
  MPI_Count number(MPI_Count value) {
    return is_large_ ? contents_.large_counts.emplace_back(value) : integer(static_cast<int>(value));
  }

  MPI_Count count(MPI_Count value) {
    if (value < 0) fail(MPI_ERR_COUNT, "a count or a block's length is {}", value);
    return number(value);
  }

  MPI_Aint address(MPI_Aint value) {
    return (is_large_ ? contents_.large_counts : contents_.addresses).emplace_back(value);
  }

  const Datatype* type(MPI_Datatype handle) { return contents_.types.emplace_back(datatype_of(handle)).get(); }

  /// Records `length` values by one of the methods above, and returns them.
  template <class Record>
  std::vector<MPI_Count> each(Record record, Counts values, MPI_Count length) {
    std::vector<MPI_Count> all(length);
    for (MPI_Count i = 0; i < length; ++i) all[i] = (this->*record)(values[i]);
    return all;
  }

  /// For blocks of the types that have been recorded.
  MPI_Datatype finish(std::vector<Block> blocks) {
    return finish(Datatype::of(std::move(blocks), contents_.types, contents_.combiner == MPI_COMBINER_STRUCT));
  }

  MPI_Datatype finish(const TypePointer& layout) {
    layout->contents = std::move(contents_);
    return add_datatype(layout);
  }

 private:
  Datatype::Contents contents_;
  bool is_large_;
};

/// One element of `type`, with other bounds.
TypePointer resized(const TypePointer& type, MPI_Aint lb, MPI_Aint extent) {
  TypePointer result = Datatype::of({{0, 1, type.get()}}, {type});
  result->lb = lb;
  result->extent = extent;
  result->has_lb_marker = result->has_ub_marker = false;
  return result;
}

void create_contiguous(Count count, MPI_Datatype old, MPI_Datatype& result) {
  Constructor made(MPI_COMBINER_CONTIGUOUS, count.is_large);
  result = made.finish({{0, made.count(count), made.type(old)}});
}

void create_vector(Count count, Count length, Count stride, MPI_Datatype old, MPI_Datatype& result) {
  Constructor made(MPI_COMBINER_VECTOR, count.is_large);
  const MPI_Count repeats = made.count(count);
  result =
      made.finish({{0, made.count(length), made.type(old), repeats, made.number(stride) * datatype_of(old)->extent}});
}

void create_hvector(Count count, Count length, MPI_Aint stride, MPI_Datatype old, MPI_Datatype& result) {
  Constructor made(MPI_COMBINER_HVECTOR, count.is_large);
  const MPI_Count repeats = made.count(count);
  result = made.finish({{0, made.count(length), made.type(old), repeats, made.address(stride)}});
}

/// The four indexed constructors. `Lengths` is one length for all blocks, or one for each. `Displacements` are in
/// elements if they are `Counts`, and otherwise in bytes.
template <int combiner, class Lengths, class Displacements>
void create_indexed(Count count, Lengths lengths, Displacements displacements, MPI_Datatype old, MPI_Datatype& result) {
  Constructor made(combiner, count.is_large);
  const Datatype* const type = made.type(old);
  std::vector<Block> blocks(made.count(count), {0, 0, type});
  if constexpr (std::is_same_v<Lengths, Count>) {
    made.count(lengths);
    for (Block& block : blocks) block.length = lengths;
  } else {
    for (MPI_Count i = 0; i < count; ++i) blocks[i].length = made.count(lengths[i]);
  }
  for (MPI_Count i = 0; i < count; ++i) {
    const MPI_Count at = Counts(displacements)[i];
    blocks[i].displacement = std::is_same_v<Displacements, Counts> ? made.number(at) * type->extent : made.address(at);
  }
  result = made.finish(std::move(blocks));
}

void create_struct(Count count, Counts lengths, const MPI_Aint* displacements, const MPI_Datatype* types,
                   MPI_Datatype& result) {
  Constructor made(MPI_COMBINER_STRUCT, count.is_large);
  std::vector<Block> blocks(made.count(count));
  array_of(types, count, "datatypes");
  for (MPI_Count i = 0; i < count; ++i) blocks[i] = {0, made.count(lengths[i]), made.type(types[i])};
  for (MPI_Count i = 0; i < count; ++i) blocks[i].displacement = made.address(Counts(displacements)[i]);
  result = made.finish(std::move(blocks));
}

template <bool is_large>
void create_resized(MPI_Datatype old, MPI_Aint lb, MPI_Aint extent, MPI_Datatype& result) {
  Constructor made(MPI_COMBINER_RESIZED, is_large);
  made.type(old);
  made.address(lb);
  result = made.finish(resized(datatype_of(old), lb, made.address(extent)));
}

void duplicate_type(MPI_Datatype old, MPI_Datatype& result) {
  Constructor made(MPI_COMBINER_DUP, false);
  const Datatype* const original = made.type(old);
  Attributes attributes = original->attributes.copy(old);
  result = made.finish({{0, 1, original}});
  Datatype& copy = *datatype_of(result);
  copy.attributes = std::move(attributes);
  if (original->is_committed) copy.commit();
}

/// Builds a part of an array, from its fastest dimension to its slowest. `select(dimension, row)` gives the blocks of
/// that dimension, where `row` is the type of one step along it.
template <class Select>
TypePointer part_of_array(const std::vector<MPI_Count>& sizes, int order, TypePointer row, Select select) {
  if (order != MPI_ORDER_C && order != MPI_ORDER_FORTRAN) fail(MPI_ERR_ARG, "{} is no order of dimensions", order);
  if (sizes.empty()) fail(MPI_ERR_DIMS, "the array has no dimensions");
  for (std::size_t step = 0; step < sizes.size(); ++step) {
    const std::size_t dimension = order == MPI_ORDER_FORTRAN ? step : sizes.size() - 1 - step;
    const MPI_Aint extent = sizes[dimension] * row->extent;
    row = Datatype::of(select(dimension, row.get()), {row});
    row->lb = 0;
    row->extent = extent;
  }
  return row;
}

void create_subarray(int dimensions, Counts all_sizes, Counts part_sizes, Counts part_starts, int order,
                     MPI_Datatype old, MPI_Datatype& result) {
  if (dimensions < 0) fail(MPI_ERR_DIMS, "the array has {} dimensions", dimensions);
  Constructor made(MPI_COMBINER_SUBARRAY, all_sizes.is_large());
  made.integer(dimensions);
  const std::vector<MPI_Count> sizes = made.each(&Constructor::count, all_sizes, dimensions);
  const std::vector<MPI_Count> lengths = made.each(&Constructor::count, part_sizes, dimensions);
  const std::vector<MPI_Count> starts = made.each(&Constructor::count, part_starts, dimensions);
  made.type(old);
  const auto select = [&](std::size_t dimension, const Datatype* row) {
    if (starts[dimension] + lengths[dimension] > sizes[dimension]) {
      fail(MPI_ERR_ARG, "in dimension {}, {} elements from {} on do not fit in {}", dimension, lengths[dimension],
           starts[dimension], sizes[dimension]);
    }
    return std::vector<Block>{{starts[dimension] * row->extent, lengths[dimension], row}};
  };
  result = made.finish(part_of_array(sizes, made.integer(order), datatype_of(old), select));
}

/// The length of the blocks that are dealt out in turn, among `ranks`, along a dimension of `size`.
MPI_Count dealt_length(int distribution, MPI_Count argument, MPI_Count size, MPI_Count ranks) {
  if (distribution == MPI_DISTRIBUTE_NONE) return std::max(size, 1L);
  if (distribution != MPI_DISTRIBUTE_BLOCK && distribution != MPI_DISTRIBUTE_CYCLIC) {
    fail(MPI_ERR_ARG, "{} is no distribution", distribution);
  }
  const MPI_Count least = distribution == MPI_DISTRIBUTE_BLOCK ? std::max((size + ranks - 1) / ranks, 1L) : 1;
  if (argument == MPI_DISTRIBUTE_DFLT_DARG) return least;
  if (argument < least) fail(MPI_ERR_ARG, "blocks of {} cannot cover {} elements on {} ranks", argument, size, ranks);
  return argument;
}

void create_darray(int ranks, int rank, int dimensions, Counts all_sizes, const int* distributions_given,
                   const int* arguments_given, const int* grid_given, int order, MPI_Datatype old,
                   MPI_Datatype& result) {
  if (rank < 0 || rank >= ranks) fail(MPI_ERR_RANK, "rank {} is not one of {}", rank, ranks);
  if (dimensions < 0) fail(MPI_ERR_DIMS, "the array has {} dimensions", dimensions);
  Constructor made(MPI_COMBINER_DARRAY, all_sizes.is_large());
  for (const int value : {ranks, rank, dimensions}) made.integer(value);
  const std::vector<MPI_Count> sizes = made.each(&Constructor::count, all_sizes, dimensions);
  const std::vector<MPI_Count> distributions = made.each(&Constructor::integer, distributions_given, dimensions);
  const std::vector<MPI_Count> arguments = made.each(&Constructor::integer, arguments_given, dimensions);
  const std::vector<MPI_Count> grid = made.each(&Constructor::integer, grid_given, dimensions);
  made.type(old);

  std::vector<MPI_Count> coordinates(dimensions);  // The grid is in C's order, whatever the array's.
  MPI_Count covered = 1;
  for (int dimension = dimensions - 1; dimension >= 0 && covered <= ranks; covered *= grid[dimension--]) {
    if (grid[dimension] <= 0) fail(MPI_ERR_ARG, "the grid has {} ranks in dimension {}", grid[dimension], dimension);
    coordinates[dimension] = rank / covered % grid[dimension];
  }
  if (covered != ranks) fail(MPI_ERR_ARG, "the grid does not have {} ranks", ranks);

  const auto select = [&](std::size_t dimension, const Datatype* row) {
    const MPI_Count size = sizes[dimension];
    const int distribution = static_cast<int>(distributions[dimension]);
    const MPI_Count length = dealt_length(distribution, arguments[dimension], size, grid[dimension]);
    const MPI_Count first = distribution == MPI_DISTRIBUTE_NONE ? 0 : coordinates[dimension] * length;
    const MPI_Count period = grid[dimension] * length;
    const MPI_Count whole = first + length <= size ? (size - first - length) / period + 1 : 0;
    const MPI_Count last = first + whole * period;
    return std::vector<Block>{{first * row->extent, length, row, whole, period * row->extent},
                              {last * row->extent, std::max(size - last, 0L), row}};
  };
  result = made.finish(part_of_array(sizes, made.integer(order), datatype_of(old), select));
}

/// One of Fortran's kinds: its decimal precision and exponent range.
struct FortranKind {
  int precision;
  int range;
  MPI_Datatype type;
};

/// Returns the same predefined type whenever the arguments are the same.
MPI_Datatype fortran_type(int combiner, std::vector<int> arguments, std::initializer_list<FortranKind> kinds) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<int, std::vector<int>>, MPI_Datatype>;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find({combiner, arguments}); found != known.end()) return found->second;
  const int precision = arguments.size() == 2 ? arguments.front() : 0;
  const auto suffices = [&](const FortranKind& kind) {
    return kind.precision >= precision && kind.range >= arguments.back();
  };
  const auto* const kind = std::ranges::find_if(kinds, suffices);
  if (kind == kinds.end())
    fail(MPI_ERR_ARG, "no type has a precision of {} and a range of {}", precision, arguments.back());
  const TypePointer type = Datatype::of({{0, 1, datatype_of(kind->type).get()}}, {});
  type->contents = {combiner, arguments};
  type->is_predefined = true;
  type->commit();
  return known[{combiner, std::move(arguments)}] = add_datatype(type);
}

void create_f90_integer(int range, MPI_Datatype& result) {
  result = fortran_type(MPI_COMBINER_F90_INTEGER, {range},
                        {{0, 2, MPI_INTEGER1}, {0, 4, MPI_INTEGER2}, {0, 9, MPI_INTEGER4}, {0, 18, MPI_INTEGER8}});
}

void create_f90_real(int precision, int range, MPI_Datatype& result) {
  result = fortran_type(MPI_COMBINER_F90_REAL, {precision, range}, {{6, 37, MPI_REAL4}, {15, 307, MPI_REAL8}});
}

void create_f90_complex(int precision, int range, MPI_Datatype& result) {
  result =
      fortran_type(MPI_COMBINER_F90_COMPLEX, {precision, range}, {{6, 37, MPI_COMPLEX8}, {15, 307, MPI_COMPLEX16}});
}

void get_large_envelope(Datatype& type, MPI_Count& integers, MPI_Count& addresses, MPI_Count& large_counts,
                        MPI_Count& types, int& combiner) {
  integers = std::ssize(type.contents.integers);
  addresses = std::ssize(type.contents.addresses);
  large_counts = std::ssize(type.contents.large_counts);
  types = std::ssize(type.contents.types);
  combiner = type.contents.combiner;
}

void get_envelope(Datatype& type, int& integers, int& addresses, int& types, int& combiner) {
  if (!type.contents.large_counts.empty())
    fail(MPI_ERR_TYPE, "the datatype has large counts: use MPI_Type_get_envelope_c");
  integers = static_cast<int>(type.contents.integers.size());
  addresses = static_cast<int>(type.contents.addresses.size());
  types = static_cast<int>(type.contents.types.size());
  combiner = type.contents.combiner;
}

/// A handle for the program to free. The program may have freed the original's already.
MPI_Datatype handle_to_copy_of(const TypePointer& type) {
  if (type->is_predefined) return type->handle;
  const auto copy = std::make_shared<Datatype>(*type);
  copy->attributes = {};
  return add_datatype(copy);
}

void get_large_contents(Datatype& type, MPI_Count max_integers, MPI_Count max_addresses, MPI_Count max_large_counts,
                        MPI_Count max_types, int* integers, MPI_Aint* addresses, MPI_Count* large_counts,
                        MPI_Datatype* types) {
  const Datatype::Contents& contents = type.contents;
  if (contents.combiner == MPI_COMBINER_NAMED) fail(MPI_ERR_TYPE, "{} is predefined, and has no contents", type.name);
  const auto room = [](const auto& values, auto* to, MPI_Count capacity, const char* what) {
    if (capacity < std::ssize(values))
      fail(MPI_ERR_ARG, "there is room for {} of the {} {}", capacity, values.size(), what);
    return array_of(to, std::ssize(values), what).begin();
  };
  std::ranges::copy(contents.integers, room(contents.integers, integers, max_integers, "integers"));
  std::ranges::copy(contents.addresses, room(contents.addresses, addresses, max_addresses, "addresses"));
  std::ranges::copy(contents.large_counts, room(contents.large_counts, large_counts, max_large_counts, "large counts"));
  std::ranges::transform(contents.types, room(contents.types, types, max_types, "datatypes"), handle_to_copy_of);
}

void get_contents(Datatype& type, int max_integers, int max_addresses, int max_types, int* integers,
                  MPI_Aint* addresses, MPI_Datatype* types) {
  get_large_contents(type, max_integers, max_addresses, 0, max_types, integers, addresses, nullptr, types);
}

}  // namespace

void define_constructors(Functions& functions) {
  using Bytes = const MPI_Aint*;
  functions.add_both<create_contiguous>("MPI_Type_contiguous");
  functions.add_both<create_vector>("MPI_Type_vector");
  functions.add_both<create_hvector>("MPI_Type_create_hvector", "MPI_Type_hvector");
  functions.add_both<create_indexed<MPI_COMBINER_INDEXED, Counts, Counts>>("MPI_Type_indexed");
  functions.add_both<create_indexed<MPI_COMBINER_HINDEXED, Counts, Bytes>>("MPI_Type_create_hindexed",
                                                                           "MPI_Type_hindexed");
  functions.add_both<create_indexed<MPI_COMBINER_INDEXED_BLOCK, Count, Counts>>("MPI_Type_create_indexed_block");
  functions.add_both<create_indexed<MPI_COMBINER_HINDEXED_BLOCK, Count, Bytes>>("MPI_Type_create_hindexed_block");
  functions.add_both<create_struct>("MPI_Type_create_struct", "MPI_Type_struct");
  functions.add_both<create_subarray>("MPI_Type_create_subarray");
  functions.add_both<create_darray>("MPI_Type_create_darray");
  functions.add<create_resized<false>>("MPI_Type_create_resized");
  functions.add<create_resized<true>>("MPI_Type_create_resized_c");
  functions.add<duplicate_type>("MPI_Type_dup");
  functions.add<create_f90_integer>("MPI_Type_create_f90_integer");
  functions.add<create_f90_real>("MPI_Type_create_f90_real");
  functions.add<create_f90_complex>("MPI_Type_create_f90_complex");
  functions.add<get_envelope>("MPI_Type_get_envelope");
  functions.add<get_large_envelope>("MPI_Type_get_envelope_c");
  functions.add<get_contents>("MPI_Type_get_contents");
  functions.add<get_large_contents>("MPI_Type_get_contents_c");
}

}  // namespace colligo::mpi
