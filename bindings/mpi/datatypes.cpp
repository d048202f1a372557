// The predefined datatypes, the bounds and signatures of derived ones, and the functions that ask about either.
#include "datatypes.hpp"

#include <algorithm>
#include <atomic>

namespace colligo::mpi {
namespace {

struct BasicRow {
  MPI_Datatype handle;
  const char* name;
  Number number;
  bool is_complex = false;
  int external_size = 0;  // If it is not the size in memory.
};

constexpr Number char_number = std::is_signed_v<char> ? Number::int8 : Number::uint8;

#define NAMED(handle) handle, #handle
// Messages carry a type's row number, from 1, so that errors can name the sender's type. Signatures use the number of
// the first row that matches it: MPI_UNSIGNED uses that of MPI_INT.
constexpr BasicRow basic_rows[] = {
    {NAMED(MPI_SHORT), Number::int16},
    {NAMED(MPI_INT), Number::int32},
    {NAMED(MPI_LONG), Number::int64, false, 4},
    {NAMED(MPI_FLOAT), Number::float32},
    {NAMED(MPI_DOUBLE), Number::float64},
    {NAMED(MPI_LONG_DOUBLE), Number::long_double},
    {NAMED(MPI_LONG_LONG_INT), Number::int64},
    {NAMED(MPI_UNSIGNED_SHORT), Number::uint16},
    {NAMED(MPI_UNSIGNED), Number::uint32},
    {NAMED(MPI_UNSIGNED_LONG), Number::uint64, false, 4},
    {NAMED(MPI_UNSIGNED_LONG_LONG), Number::uint64},
    {NAMED(MPI_CHAR), char_number},
    {NAMED(MPI_SIGNED_CHAR), Number::int8},
    {NAMED(MPI_UNSIGNED_CHAR), Number::uint8},
    {NAMED(MPI_BYTE), Number::uint8},
    {NAMED(MPI_PACKED), Number::uint8},
    {NAMED(MPI_WCHAR), Number::uint32, false, 2},
    {NAMED(MPI_INT8_T), Number::int8},
    {NAMED(MPI_INT16_T), Number::int16},
    {NAMED(MPI_INT32_T), Number::int32},
    {NAMED(MPI_INT64_T), Number::int64},
    {NAMED(MPI_UINT8_T), Number::uint8},
    {NAMED(MPI_UINT16_T), Number::uint16},
    {NAMED(MPI_UINT32_T), Number::uint32},
    {NAMED(MPI_UINT64_T), Number::uint64},
    {NAMED(MPI_AINT), Number::int64},
    {NAMED(MPI_OFFSET), Number::int64},
    {NAMED(MPI_COUNT), Number::int64},
    {NAMED(MPI_C_BOOL), Number::uint8},
    {NAMED(MPI_CXX_BOOL), Number::uint8},
    {NAMED(MPIX_C_FLOAT16), Number::float16},
    {NAMED(MPIX_BFLOAT16), Number::bfloat16},
    {NAMED(MPI_C_FLOAT_COMPLEX), Number::float32, true},
    {NAMED(MPI_C_DOUBLE_COMPLEX), Number::float64, true},
    {NAMED(MPI_C_LONG_DOUBLE_COMPLEX), Number::long_double, true},
    {NAMED(MPI_CXX_FLOAT_COMPLEX), Number::float32, true},
    {NAMED(MPI_CXX_DOUBLE_COMPLEX), Number::float64, true},
    {NAMED(MPI_CXX_LONG_DOUBLE_COMPLEX), Number::long_double, true},
    {NAMED(MPI_CHARACTER), char_number},
    {NAMED(MPI_INTEGER), Number::int32},
    {NAMED(MPI_INTEGER1), Number::int8},
    {NAMED(MPI_INTEGER2), Number::int16},
    {NAMED(MPI_INTEGER4), Number::int32},
    {NAMED(MPI_INTEGER8), Number::int64},
    {NAMED(MPI_INTEGER16), Number::int128},
    {NAMED(MPI_LOGICAL), Number::int32},
    {NAMED(MPI_LOGICAL1), Number::int8},
    {NAMED(MPI_LOGICAL2), Number::int16},
    {NAMED(MPI_LOGICAL4), Number::int32},
    {NAMED(MPI_LOGICAL8), Number::int64},
    {NAMED(MPI_LOGICAL16), Number::int128},
    {NAMED(MPI_REAL), Number::float32},
    {NAMED(MPI_DOUBLE_PRECISION), Number::float64},
    {NAMED(MPI_REAL2), Number::float16},
    {NAMED(MPI_REAL4), Number::float32},
    {NAMED(MPI_REAL8), Number::float64},
    {NAMED(MPI_REAL16), Number::float128},
    {NAMED(MPI_COMPLEX), Number::float32, true},
    {NAMED(MPI_DOUBLE_COMPLEX), Number::float64, true},
    {NAMED(MPI_COMPLEX4), Number::float16, true},
    {NAMED(MPI_COMPLEX8), Number::float32, true},
    {NAMED(MPI_COMPLEX16), Number::float64, true},
    {NAMED(MPI_COMPLEX32), Number::float128, true},
};

/// The types of MPI_MINLOC and MPI_MAXLOC.
struct PairRow {
  MPI_Datatype handle;
  const char* name;
  MPI_Datatype value;
  MPI_Datatype index;
};

constexpr PairRow pair_rows[] = {
    {NAMED(MPI_FLOAT_INT), MPI_FLOAT, MPI_INT},
    {NAMED(MPI_DOUBLE_INT), MPI_DOUBLE, MPI_INT},
    {NAMED(MPI_LONG_INT), MPI_LONG, MPI_INT},
    {NAMED(MPI_SHORT_INT), MPI_SHORT, MPI_INT},
    {NAMED(MPI_LONG_DOUBLE_INT), MPI_LONG_DOUBLE, MPI_INT},
    {NAMED(MPI_2INT), MPI_INT, MPI_INT},
    {NAMED(MPI_2INTEGER), MPI_INTEGER, MPI_INTEGER},
    {NAMED(MPI_2REAL), MPI_REAL, MPI_REAL},
    {NAMED(MPI_2DOUBLE_PRECISION), MPI_DOUBLE_PRECISION, MPI_DOUBLE_PRECISION},
};
#undef NAMED

constexpr Label::Type derived_label{"mixed-type bytes", 1};

std::uint16_t symbol_of(Number number) {
  if (without_unsigned(number) == Number::int8) return Signature::wildcard;
  const auto* const first = std::ranges::find(basic_rows, without_unsigned(number), &BasicRow::number);
  return static_cast<std::uint16_t>(first - basic_rows + 1);
}

class PredefinedTypes {
 public:
  PredefinedTypes() {
    for (const BasicRow& row : basic_rows) {
      Datatype type;
      type.size = type.extent = type.true_ub = row.handle >> 8 & 0xff;
      type.alignment = row.is_complex ? type.size / 2 : type.size;
      type.basic = {row.number, row.is_complex,
                    row.external_size != 0 ? row.external_size : static_cast<int>(type.size)};
      type.signature = Signature(symbol_of(row.number), row.is_complex ? 2 : 1);
      if (type.signature.code() != Signature::wildcard) type.message_code = &row - basic_rows + 1;
      add(row.handle, row.name, std::move(type));
    }
    for (const PairRow& row : pair_rows) {
      const Datatype* const value = types_[predefined_position(row.value)].get();
      const Datatype* const index = types_[predefined_position(row.index)].get();
      const MPI_Aint second = std::max(value->size, index->alignment);
      add(row.handle, row.name, *Datatype::of({{0, 1, value}, {second, 1, index}}, {}, true));
    }
    add(MPI_LB, "MPI_LB", {}).has_lb_marker = true;
    add(MPI_UB, "MPI_UB", {}).has_ub_marker = true;
  }

  const std::shared_ptr<Datatype>* table() const { return types_.data(); }

 private:
  Datatype& add(MPI_Datatype handle, const char* name, Datatype layout) {
    auto& type = *new Datatype(std::move(layout));
    type.handle = handle;
    type.name = name;
    type.element = &type;
    type.label = new Label::Type{name, std::max<std::size_t>(type.size, 1)};
    type.is_predefined = type.is_committed = true;
    type.code = type.signature.code();
    if (!type.basic) type.message_code = type.code;
    types_[predefined_position(handle)] = {std::shared_ptr<void>(), &type};
    return type;
  }

  std::array<std::shared_ptr<Datatype>, 0x100> types_;
};

/// The least or the greatest of some bounds. Those that come from MPI_LB or MPI_UB count before all others.
template <class Better>
struct Bound {
  void add(MPI_Aint other, bool from_marker = false) {
    if (!value || from_marker > is_marker || (from_marker == is_marker && Better()(other, *value))) value = other;
    is_marker = is_marker || from_marker;
  }

  std::optional<MPI_Aint> value;
  bool is_marker = false;
};

MPI_Count checked_product(MPI_Count one, MPI_Count other) {
  MPI_Count product = 0;
  if (__builtin_mul_overflow(one, other, &product)) fail(MPI_ERR_COUNT, "the datatype's size does not fit in 64 bits");
  return product;
}

void set_bounds(Datatype& type, const std::vector<Datatype::Block>& blocks, bool padded) {
  Bound<std::less<>> lb;
  Bound<std::less<>> true_lb;
  Bound<std::greater<>> ub;
  Bound<std::greater<>> true_ub;
  for (const auto& [displacement, length, part, repeats, stride] : blocks) {
    if (length == 0 || repeats == 0) continue;
    // Strides and extents may be negative.
    const MPI_Aint along_run = checked_product(length - 1, part->extent);
    const MPI_Aint along_runs = checked_product(repeats - 1, stride);
    const MPI_Aint lowest = displacement + std::min(along_run, 0L) + std::min(along_runs, 0L);
    const MPI_Aint highest = displacement + std::max(along_run, 0L) + std::max(along_runs, 0L);
    lb.add(lowest + part->lb, part->has_lb_marker);
    ub.add(highest + part->lb + part->extent, part->has_ub_marker);
    if (part->size == 0) continue;
    true_lb.add(lowest + part->true_lb);
    true_ub.add(highest + part->true_ub);
    type.alignment = std::max(type.alignment, part->alignment);
  }
  type.lb = lb.value.value_or(0);
  type.extent = ub.value.value_or(0) - type.lb;
  type.true_lb = true_lb.value.value_or(0);
  type.true_ub = true_ub.value.value_or(0);
  type.has_lb_marker = lb.is_marker;
  type.has_ub_marker = ub.is_marker;
  if (const MPI_Aint excess = type.extent % type.alignment; padded && !ub.is_marker && excess > 0) {
    type.extent += type.alignment - excess;
  }
}

/// The name of a type in errors.
std::string title_of(const Datatype& type) {
  if (type.element != nullptr) return type.element->label->name;
  return type.name.empty() ? "a derived datatype" : fmt::format("the datatype {:?}", type.name);
}

/// A pending or persistent reduction still passes its type's handle to the program's operation. So that handle is
/// removed only once nothing but the table holds the type, which each call of this checks.
void remove_when_unused(MPI_Datatype handle) {
  static std::mutex mutex;
  static auto* const freed = new std::vector<MPI_Datatype>;  // Never destroyed, like the table.
  const auto lock = lock_if_concurrent(mutex);
  freed->push_back(handle);
  std::erase_if(*freed,
                [](MPI_Datatype one) { return datatype_of(one).use_count() == 1 && derived_types.remove(one); });
}

void free_type(MPI_Datatype& handle) {
  Datatype& type = *datatype_of(handle);
  if (type.is_predefined) fail(MPI_ERR_TYPE, "{} is predefined, and cannot be freed", title_of(type));
  type.attributes.clear(handle);
  if (std::atomic_ref(type.has_user_operation).load(std::memory_order_relaxed)) {
    remove_when_unused(handle);
  } else {
    derived_types.remove(handle);
  }
  handle = MPI_DATATYPE_NULL;
}

void get_type_name(MPI_Datatype handle, char* name, int& length) {
  length = copy_text(handle == MPI_DATATYPE_NULL ? "MPI_DATATYPE_NULL" : datatype_of(handle)->name, name,
                     MPI_MAX_OBJECT_NAME);
}

void get_extent(Datatype& type, MPI_Aint& lb, MPI_Aint& extent) {
  lb = type.lb;
  extent = type.extent;
}

void get_true_extent(Datatype& type, MPI_Aint& lb, MPI_Aint& extent) {
  lb = type.true_lb;
  extent = type.true_extent();
}

void get_size(Datatype& type, CountResult size) { size.set(type.size); }

void match_size(int type_class, int size, MPI_Datatype& handle) {
  const std::string name = fmt::format("MPI_{}{}",
                                       type_class == MPI_TYPECLASS_REAL      ? "REAL"
                                       : type_class == MPI_TYPECLASS_INTEGER ? "INTEGER"
                                       : type_class == MPI_TYPECLASS_COMPLEX ? "COMPLEX"
                                                                             : "",
                                       size);
  const auto* const row = std::ranges::find(basic_rows, name, &BasicRow::name);
  if (row == std::end(basic_rows)) fail(MPI_ERR_ARG, "no type of class {} has {} bytes", type_class, size);
  handle = row->handle;
}

void get_value_index(Datatype& value, Datatype& index, MPI_Datatype& pair) {
  pair = MPI_DATATYPE_NULL;
  for (const PairRow& row : pair_rows) {
    if (row.value == value.handle && row.index == index.handle) pair = row.handle;
  }
}

}  // namespace

const std::shared_ptr<Datatype>* const predefined_types = (new PredefinedTypes)->table();

MPI_Datatype add_datatype(const std::shared_ptr<Datatype>& type) { return type->handle = derived_types.add(type); }

std::shared_ptr<Datatype> Datatype::of(std::vector<Block> blocks, std::vector<std::shared_ptr<Datatype>> parts,
                                       bool padded) {
  auto type = std::make_shared<Datatype>();
  set_bounds(*type, blocks, padded);
  std::erase_if(blocks,
                [](const Block& block) { return block.length == 0 || block.repeats == 0 || block.type->size == 0; });
  if (!blocks.empty()) type->element = blocks.front().type->element;
  for (const auto& [displacement, length, part, repeats, stride] : blocks) {
    const MPI_Count run = checked_product(length, part->size);
    type->is_dense = type->is_dense && part->is_one_run(length) && (repeats == 1 || stride == run) &&
                     displacement + part->true_lb == type->true_lb + type->size;
    type->size += checked_product(run, repeats);
    type->signature += part->signature.repeated(length * repeats);
    if (part->element != type->element) type->element = nullptr;
  }
  type->label = type->element != nullptr ? type->element->label : &derived_label;
  type->blocks = std::move(blocks);
  type->parts = std::move(parts);
  return type;
}

void Datatype::commit() {
  if (is_committed) return;
  code = signature.code();
  message_code = element != nullptr ? element->message_code : code;
  is_committed = true;
}

std::optional<Signature> Datatype::prefix(MPI_Count bytes) const {
  if (size == 0) return bytes == 0 ? std::optional(Signature()) : std::nullopt;
  Signature result = signature.repeated(bytes / size);
  bytes %= size;
  for (auto block = blocks.begin(); bytes > 0; ++block) {
    if (block == blocks.end()) return std::nullopt;  // This is a basic type.
    const MPI_Count taken = std::min(bytes, block->repeats * block->length * block->type->size);
    const std::optional<Signature> part = block->type->prefix(taken);
    if (!part) return std::nullopt;
    result += *part;
    bytes -= taken;
  }
  return result;
}

void check_message_type(std::uint16_t sent, std::size_t bytes, const Datatype& type, int source, std::int64_t tag) {
  if (codes_match(sent, type.message_code) || bytes == 0) return;
  const BasicRow* const row = sent <= std::size(basic_rows) ? &basic_rows[sent - 1] : nullptr;
  const std::uint16_t code = row != nullptr ? symbol_of(row->number) : sent;
  if (code == type.code) return;
  // A message that fills only part of a struct has the signature of that part.
  const std::optional<Signature> filled = type.prefix(static_cast<MPI_Count>(bytes));
  if (filled && filled->code() == code) return;
  fail(MPI_ERR_TYPE, "the message from rank {} with tag {} holds {}, but is received as {}", source, tag,
       row != nullptr ? row->name : "a derived datatype of several basic types",
       row == nullptr && type.element == nullptr ? "one of other types, or in another order" : title_of(type));
}

void define_datatypes(Functions& functions) {
  functions.add<[](const MPI_Datatype& type) { datatype_of(type)->commit(); }>("MPI_Type_commit");
  functions.add<free_type>("MPI_Type_free");
  functions.add_both<get_size>("MPI_Type_size");
  functions.add<get_size, true>("MPI_Type_size_x");
  functions.add<get_extent>("MPI_Type_get_extent", "MPI_Type_get_extent_c", "MPI_Type_get_extent_x");
  functions.add<get_true_extent>("MPI_Type_get_true_extent", "MPI_Type_get_true_extent_c",
                                 "MPI_Type_get_true_extent_x");
  functions.add<[](Datatype& type, MPI_Aint& extent) { extent = type.extent; }>("MPI_Type_extent");
  functions.add<[](Datatype& type, MPI_Aint& lb) { lb = type.lb; }>("MPI_Type_lb");
  functions.add<[](Datatype& type, MPI_Aint& ub) { ub = type.lb + type.extent; }>("MPI_Type_ub");
  functions.add<[](Datatype& type, const char* name) { type.name = required(name, "name"); }>("MPI_Type_set_name");
  functions.add<get_type_name>("MPI_Type_get_name");
  functions.add<match_size>("MPI_Type_match_size");
  functions.add<get_value_index>("MPI_Type_get_value_index");
  functions.add<[](MPI_Aint location, MPI_Aint& address) { address = location; }>("MPI_Get_address", "MPI_Address");
  functions.add<[](MPI_Aint base, MPI_Aint displacement) { return base + displacement; }>("MPI_Aint_add");
  functions.add<[](MPI_Aint one, MPI_Aint other) { return one - other; }>("MPI_Aint_diff");
}

}  // namespace colligo::mpi
