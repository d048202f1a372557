// Datatypes: where in memory a program's data lies, and of which basic types it is made.
#pragma once

#include <colligo/call.hpp>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "attributes.hpp"
#include "functions.hpp"
#include "handles.hpp"
#include "signature.hpp"

namespace colligo::mpi {

/// The representation of a basic type, or of each part of a complex one.
enum class Number : std::uint8_t {
  int8,
  int16,
  int32,
  int64,
  int128,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  long_double,
  float128,
};

constexpr bool is_integer(Number number) { return number <= Number::uint64; }
constexpr bool is_unsigned(Number number) { return number >= Number::uint8 && number <= Number::uint64; }
/// The signed integer of the same width as an unsigned one. Any other number stays as it is.
constexpr Number without_unsigned(Number number) {
  return is_unsigned(number) ? Number(static_cast<int>(number) - static_cast<int>(Number::uint8)) : number;
}

#if defined(__x86_64__)
using Float128 = __float128;
#else
using Float128 = long double;
#endif

struct Datatype {
  /// `repeats` runs of `length` elements of `type`, which begin at `displacement` and are `stride` bytes apart.
  struct Block {
    MPI_Aint displacement;
    MPI_Count length;
    const Datatype* type;
    MPI_Count repeats = 1;
    MPI_Aint stride = 0;
  };

  struct Basic {
    Number number;
    bool is_complex;
    int external_size;  ///< In the representation "external32".
  };

  /// The arguments of its constructor, for MPI_Type_get_contents.
  struct Contents {
    int combiner = MPI_COMBINER_NAMED;
    std::vector<int> integers{};
    std::vector<MPI_Aint> addresses{};
    std::vector<MPI_Count> large_counts{};
    std::vector<std::shared_ptr<Datatype>> types{};
  };

  /// The type of `blocks`, whose own types `parts` keeps alive. A struct is `padded` as the compiler would pad it.
  static std::shared_ptr<Datatype> of(std::vector<Block> blocks, std::vector<std::shared_ptr<Datatype>> parts,
                                      bool padded = false);

  /// Whether `count` elements are one run of bytes, which begins at `true_lb`.
  bool is_one_run(MPI_Count count) const { return is_dense && (extent == size || count <= 1); }
  MPI_Aint true_extent() const { return true_ub - true_lb; }
  void commit();

  /// The signature of the first `bytes` of an array of this type. Nothing if they end inside a basic element.
  std::optional<Signature> prefix(MPI_Count bytes) const;

  MPI_Count size = 0;
  MPI_Aint lb = 0;
  MPI_Aint extent = 0;
  MPI_Aint true_lb = 0;
  MPI_Aint true_ub = 0;
  bool is_dense = true;  ///< Whether one element's data is one run of bytes, in order.
  bool is_committed = false;
  bool is_predefined = false;
  /// Whether the program's own operation has been given its handle. Accessed through a relaxed `atomic_ref`.
  mutable bool has_user_operation = false;
  /// Set by `commit`. The code of its signature, and the code that messages carry, which also tells matching basic
  /// types apart, so that the receiver can name the sender's.
  std::uint16_t code = 0;
  std::uint16_t message_code = 0;
  const Label::Type* label = nullptr;
  const Datatype* element = nullptr;  ///< The predefined type that all its data has, if there is one.
  std::optional<Basic> basic;

  MPI_Aint alignment = 1;
  bool has_lb_marker = false;  ///< Whether MPI_LB gives its lower bound.
  bool has_ub_marker = false;
  Signature signature;
  std::vector<Block> blocks;  ///< Only those that have data.
  std::vector<std::shared_ptr<Datatype>> parts;

  MPI_Datatype handle = MPI_DATATYPE_NULL;
  Contents contents;
  std::string name;
  Attributes attributes;
};

/// The predefined types, by `predefined_position`. These pointers own nothing, so copying one takes no atomic
/// instruction.
extern const std::shared_ptr<Datatype>* const predefined_types;
inline HandleTable<std::shared_ptr<Datatype>, MPI_DATATYPE_NULL> derived_types;

/// Below 256, and different for each predefined type.
constexpr std::size_t predefined_position(MPI_Datatype handle) { return (handle & 0x7f) + (handle < 0 ? 0x80 : 0); }

/// Throws unless the handle names a datatype.
inline const std::shared_ptr<Datatype>& datatype_of(MPI_Datatype handle) {
  if (const auto& type = predefined_types[predefined_position(handle)]; type && type->handle == handle) return type;
  const auto* const derived = derived_types.find(handle);
  if (derived == nullptr) fail_for_handle(MPI_ERR_TYPE, "datatype", handle, MPI_DATATYPE_NULL);
  return *derived;
}

template <bool large>
struct Argument<Datatype&, large> {
  using C = MPI_Datatype;
  static Datatype& from(C handle) { return *datatype_of(handle); }
};

/// Gives `type` a handle, and returns that.
MPI_Datatype add_datatype(const std::shared_ptr<Datatype>& type);

/// Throws unless a message of `bytes` with the `Datatype::message_code` `sent` matches the start of an array of `type`.
void check_message_type(std::uint16_t sent, std::size_t bytes, const Datatype& type, int source, std::int64_t tag);

}  // namespace colligo::mpi
