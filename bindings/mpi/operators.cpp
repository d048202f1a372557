#include "operators.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>

#include "handles.hpp"
#include "packing.hpp"

namespace colligo::mpi {
namespace {

constexpr const char* op_names[] = {"MPI_MAX",    "MPI_MIN",    "MPI_SUM",     "MPI_PROD", "MPI_LAND",
                                    "MPI_BAND",   "MPI_LOR",    "MPI_BOR",     "MPI_LXOR", "MPI_BXOR",
                                    "MPI_MINLOC", "MPI_MAXLOC", "MPI_REPLACE", "MPI_NO_OP"};

bool is_predefined_op(MPI_Op op) { return op >= MPI_MAX && op <= MPI_NO_OP; }

struct UserOperator {
  Reducer::UserFunction function;
  bool commutes;
};

HandleTable<std::shared_ptr<UserOperator>, MPI_OP_NULL> user_operators;

const std::shared_ptr<UserOperator>& user_operator_of(MPI_Op op) {
  const auto* const found = user_operators.find(op);
  if (found == nullptr) fail_for_handle(MPI_ERR_OP, "operation of the program's", op, MPI_OP_NULL);
  return *found;
}

/// A 16-bit float with so many bits of fraction. Each operation converts it to float and back.
template <int fraction_bits>
class NarrowFloat {
 public:
  NarrowFloat() = default;

  NarrowFloat(float value) {
    const int exponent = std::clamp(std::ilogb(value), 1 - bias, bias + 1);
    const float units = std::nearbyint(std::ldexp(std::fabs(value), fraction_bits - exponent));
    const float magnitude =
        std::min<float>(units + static_cast<float>((exponent + bias - 1) << fraction_bits), infinity);
    bits_ = std::isnan(value) ? 0x7fff : static_cast<std::uint16_t>(magnitude) | (std::signbit(value) ? 0x8000 : 0);
  }

  operator float() const {
    const int magnitude = bits_ & 0x7fff;
    if (magnitude > infinity) return NAN;
    const int field = std::max(magnitude >> fraction_bits, 1);
    const auto units = static_cast<float>(magnitude - ((field - 1) << fraction_bits));
    const float value = magnitude == infinity ? INFINITY : std::ldexp(units, field - bias - fraction_bits);
    return bits_ == magnitude ? value : -value;
  }

 private:
  static constexpr int bias = (1 << (14 - fraction_bits)) - 1;
  static constexpr int infinity = (2 * bias + 1) << fraction_bits;

  std::uint16_t bits_;
};

template <class T>
struct Complex {
  T real;
  T imaginary;
};

template <class Value, class Index>
struct [[gnu::packed]] Located {
  Value value;
  Index index;
};

/// As `Reducer::combine`.
using Kernel = void (*)(const void* left, const void* right, void* out, std::size_t count);

/// Packed elements may be unaligned, so they are copied in and out.
template <class T, class Combine>
Kernel kernel(Combine) {
  return [](const void* left, const void* right, void* out, std::size_t count) {
    for (std::size_t at = 0; at < count * sizeof(T); at += sizeof(T)) {
      T one;
      T other;
      std::memcpy(&one, static_cast<const std::byte*>(left) + at, sizeof(T));
      std::memcpy(&other, static_cast<const std::byte*>(right) + at, sizeof(T));
      const T result = static_cast<T>(Combine()(one, other));
      std::memcpy(static_cast<std::byte*>(out) + at, &result, sizeof(T));
    }
  };
}

/// `Wide` is the type for sums and products. For integers it is unsigned, so that they wrap.
template <class T, class Wide>
Kernel real_kernel(MPI_Op op) {
  switch (op) {
    // NaN propagates, as in Colligo's own kernels.
    case MPI_MAX:
      return kernel<T>([](T a, T b) { return b > a || b != b ? b : a; });  // NOLINT(misc-redundant-expression)
    case MPI_MIN:
      return kernel<T>([](T a, T b) { return b < a || b != b ? b : a; });  // NOLINT(misc-redundant-expression)
    case MPI_SUM: return kernel<T>([](Wide a, Wide b) { return a + b; });
    case MPI_PROD: return kernel<T>([](Wide a, Wide b) { return a * b; });
    case MPI_LAND: return kernel<T>([](Wide a, Wide b) { return a != 0 && b != 0; });
    case MPI_LOR: return kernel<T>([](Wide a, Wide b) { return a != 0 || b != 0; });
    case MPI_LXOR: return kernel<T>([](Wide a, Wide b) { return (a != 0) != (b != 0); });
    default: return nullptr;
  }
}

template <class T, class Wide = std::uint64_t>
Kernel integer_kernel(MPI_Op op) {
  switch (op) {
    case MPI_BAND: return kernel<T>(std::bit_and());
    case MPI_BOR: return kernel<T>(std::bit_or());
    case MPI_BXOR: return kernel<T>(std::bit_xor());
    default: return real_kernel<T, Wide>(op);
  }
}

template <class T, class Wide = T>
Kernel floating_kernel(MPI_Op op, bool is_complex) {
  using C = Complex<T>;
  if (!is_complex) return real_kernel<T, Wide>(op);
  if (op == MPI_SUM) return kernel<C>([](C a, C b) { return C{a.real + b.real, a.imaginary + b.imaginary}; });
  if (op != MPI_PROD) return nullptr;
  return kernel<C>([](C a, C b) {
    return C{a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
  });
}

/// Of equal values, both take the one with the lower index.
template <class Value, class Index = int>
Kernel located_kernel(MPI_Op op) {
  using L = Located<Value, Index>;
  if (op == MPI_MINLOC) {
    return kernel<L>([](L a, L b) { return b.value < a.value || (b.value == a.value && b.index < a.index) ? b : a; });
  }
  if (op != MPI_MAXLOC) return nullptr;
  return kernel<L>([](L a, L b) { return b.value > a.value || (b.value == a.value && b.index < a.index) ? b : a; });
}

/// Null if `op` is not defined for the predefined type `element`.
[[gnu::noinline]] Kernel kernel_for(MPI_Op op, const Datatype& element) {
  switch (element.handle) {
    case MPI_SHORT_INT: return located_kernel<short>(op);
    case MPI_2INT:
    case MPI_2INTEGER: return located_kernel<int>(op);
    case MPI_LONG_INT: return located_kernel<long>(op);
    case MPI_FLOAT_INT: return located_kernel<float>(op);
    case MPI_DOUBLE_INT: return located_kernel<double>(op);
    case MPI_LONG_DOUBLE_INT: return located_kernel<long double>(op);
    case MPI_2REAL: return located_kernel<float, float>(op);
    case MPI_2DOUBLE_PRECISION: return located_kernel<double, double>(op);
    default: break;
  }
  if (!element.basic) return nullptr;
  const bool is_complex = element.basic->is_complex;
  switch (element.basic->number) {
    case Number::int8: return integer_kernel<std::int8_t>(op);
    case Number::int16: return integer_kernel<std::int16_t>(op);
    case Number::int32: return integer_kernel<std::int32_t>(op);
    case Number::int64: return integer_kernel<std::int64_t>(op);
    case Number::int128: return integer_kernel<__int128_t, __uint128_t>(op);
    case Number::uint8: return integer_kernel<std::uint8_t>(op);
    case Number::uint16: return integer_kernel<std::uint16_t>(op);
    case Number::uint32: return integer_kernel<std::uint32_t>(op);
    case Number::uint64: return integer_kernel<std::uint64_t>(op);
    case Number::float16: return floating_kernel<NarrowFloat<10>, float>(op, is_complex);
    case Number::bfloat16: return floating_kernel<NarrowFloat<7>, float>(op, is_complex);
    case Number::float32: return floating_kernel<float>(op, is_complex);
    case Number::float64: return floating_kernel<double>(op, is_complex);
    case Number::long_double: return floating_kernel<long double>(op, is_complex);
    case Number::float128: return floating_kernel<Float128>(op, is_complex);
  }
  return nullptr;
}

/// `bytes` for a number that Colligo lacks.
Dtype dtype_for(Number number, bool is_complex) {
  using enum Dtype;
  constexpr std::array dtypes{int8,   int16,   int32,    int64,   bytes,   uint8, uint16, uint32,
                              uint64, float16, bfloat16, float32, float64, bytes, bytes};
  const Dtype real = dtypes[static_cast<std::size_t>(number)];
  return !is_complex ? real : real == float32 ? complex64 : real == float64 ? complex128 : bytes;
}

std::optional<Reducer::Native> native_form(MPI_Op op, const Datatype::Basic& basic) {
  const auto arithmetic = [&](Number number, Op own) {
    const Dtype dtype = dtype_for(number, basic.is_complex);
    return dtype != Dtype::bytes ? std::optional(Reducer::Native{dtype, own, false}) : std::nullopt;
  };
  const auto bitwise = [&](Op own) {
    return is_integer(basic.number) ? std::optional(Reducer::Native{Dtype::uint8, own, true}) : std::nullopt;
  };
  switch (op) {
    // The sign changes no bit of a sum or a product, so ranks may differ in it.
    case MPI_SUM: return arithmetic(without_unsigned(basic.number), Op::sum);
    case MPI_PROD: return arithmetic(without_unsigned(basic.number), Op::product);
    case MPI_MAX: return basic.is_complex ? std::nullopt : arithmetic(basic.number, Op::max);
    case MPI_MIN: return basic.is_complex ? std::nullopt : arithmetic(basic.number, Op::min);
    case MPI_BAND: return bitwise(Op::bit_and);
    case MPI_BOR: return bitwise(Op::bit_or);
    case MPI_BXOR: return bitwise(Op::bit_xor);
    default: return std::nullopt;
  }
}

/// Memory for `count` elements of a datatype, laid out as the program's operation expects them.
class Elements {
 public:
  Elements(const Datatype& type, MPI_Count count, const void* packed) {
    // An operation may assign whole structs, so there is room for their padding too.
    const MPI_Aint to_last = (count - 1) * type.extent;
    const MPI_Aint lowest = (std::min({type.true_lb, type.lb}) + std::min(to_last, 0L)) & -alignment;
    const MPI_Aint end = std::max(type.true_ub, type.lb + type.extent) + std::max(to_last, 0L);
    if (end - lowest > std::ssize(small_)) large_ = std::make_unique_for_overwrite<std::byte[]>(end - lowest);
    address_ = reinterpret_cast<MPI_Aint>(large_ ? large_.get() : small_.data()) - lowest;
    unpack(type, address_, static_cast<const std::byte*>(packed), count * type.size);
  }

  MPI_Aint address() const { return address_; }
  void* pointer() const { return reinterpret_cast<void*>(address_); }

 private:
  static constexpr MPI_Aint alignment = alignof(std::max_align_t);

  alignas(alignment) std::array<std::byte, 4096> small_;
  std::unique_ptr<std::byte[]> large_;
  MPI_Aint address_;
};

void add_user_operator(Reducer::UserFunction function, int commutes, MPI_Op& op) {
  op = user_operators.add(std::make_shared<UserOperator>(UserOperator{std::move(function), commutes != 0}));
}

template <class Length>
void create_operator(void (*function)(void*, void*, Length*, MPI_Datatype*), int commutes, MPI_Op& op) {
  const auto call = [function = required(function, "function")](void* in, void* in_out, MPI_Count count,
                                                                MPI_Datatype type) {
    auto length = static_cast<Length>(count);
    function(in, in_out, &length, &type);
  };
  add_user_operator(call, commutes, op);
}

/// For the Fortran library of MPICH 5.
void create_operator_with_state(void (*function)(void*, void*, MPI_Count, MPI_Datatype, void*), void (*destroy)(void*),
                                int commutes, void* state, MPI_Op& op) {
  const std::shared_ptr<void> owned(state, [destroy](void* last) { destroy != nullptr ? destroy(last) : void(); });
  const auto call = [function, owned](void* in, void* in_out, MPI_Count count, MPI_Datatype type) {
    function(in, in_out, count, type, owned.get());
  };
  add_user_operator(call, commutes, op);
}

void free_operator(MPI_Op& op) {
  user_operator_of(op);
  user_operators.remove(std::exchange(op, MPI_OP_NULL));
}

void get_commutativity(MPI_Op op, int& commutes) {
  commutes = (is_predefined_op(op) ? op < MPI_REPLACE : user_operator_of(op)->commutes) ? 1 : 0;
}

void reduce_local(const void* in, void* in_out, Count count, MPI_Datatype type, MPI_Op op) {
  const Staging left({in, count, type});
  const Staging right({in_out, count, type});
  const Reducer reducer(op, type);
  left.load();
  right.load();
  const Buffer result = right.buffer();
  reducer.combine(left.buffer().data, result.data, result.data, result.count / reducer.element_size());
  right.store(result.count);
}

}  // namespace

Reducer::Reducer(MPI_Op op, MPI_Datatype type) : op_(op), type_(datatype_of(type)) {
  if (!is_predefined_op(op)) {
    const std::shared_ptr<UserOperator>& user = user_operator_of(op);
    user_function_ = {user, &user->function};
    std::atomic_ref(type_->has_user_operation).store(true, std::memory_order_relaxed);
    element_size_ = std::max(type_->size, 1L);
    return;
  }
  // A derived type may take a predefined operation too, if all its data is of one type.
  name_ = op_names[op - MPI_MAX];
  const Datatype* const element = type_->element;
  if (element != nullptr && element->basic) native_ = native_form(op, *element->basic);
  if (!native_ && (element == nullptr || kernel_for(op, *element) == nullptr)) {
    fail(MPI_ERR_OP, "{} is not defined for {}", name_, element != nullptr ? element->name : "this derived datatype");
  }
  element_size_ = element->size;
}

void Reducer::combine(const void* left, const void* right, void* out, std::size_t count) const {
  if (!user_function_) return kernel_for(op_, *type_->element)(left, right, out, count);
  // The program's function overwrites its second argument, and may expect aligned elements with gaps. So it gets
  // copies, a few thousand bytes at a time.
  const std::size_t batch = std::max<std::size_t>(4096 / std::max<MPI_Aint>({type_->size, type_->extent, 1}), 1);
  for (std::size_t first = 0; first < count; first += batch) {
    const auto length = static_cast<MPI_Count>(std::min(batch, count - first));
    const std::size_t at = first * element_size_;
    const Elements in(*type_, length, static_cast<const std::byte*>(left) + at);
    const Elements in_out(*type_, length, static_cast<const std::byte*>(right) + at);
    (*user_function_)(in.pointer(), in_out.pointer(), length, type_->handle);
    pack(*type_, in_out.address(), length, static_cast<std::byte*>(out) + at);
  }
}

void define_operators(Functions& functions) {
  functions.add<create_operator<int>>("MPI_Op_create");
  functions.add<create_operator<MPI_Count>>("MPI_Op_create_c");
  functions.add<create_operator_with_state>("MPIX_Op_create_x");
  functions.add<free_operator>("MPI_Op_free");
  functions.add<get_commutativity>("MPI_Op_commutative");
  functions.add_both<reduce_local>("MPI_Reduce_local");
}

}  // namespace colligo::mpi
