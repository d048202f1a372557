// Copies between a datatype's layout and contiguous bytes, in the native representation or in "external32".
#include "packing.hpp"

#include <algorithm>
#include <cstring>

#include "communicators.hpp"

namespace colligo::mpi {
namespace {

/// Calls `visit(address, bytes, repeats, stride)` for the runs of bytes in `count` elements at `address`, in order.
template <class Visit>
void for_each_run(const Datatype& type, MPI_Aint address, MPI_Count count, Visit& visit) {
  if (type.is_one_run(count)) return visit(address + type.true_lb, type.size * count, 1, 0);
  if (type.is_dense) return visit(address + type.true_lb, type.size, count, type.extent);
  for (; count > 0; --count, address += type.extent) {
    for (const auto& [displacement, length, part, repeats, stride] : type.blocks) {
      if (part->is_one_run(length)) {
        visit(address + displacement + part->true_lb, part->size * length, repeats, stride);
        continue;
      }
      for (MPI_Count run = 0; run < repeats; ++run)
        for_each_run(*part, address + displacement + run * stride, length, visit);
    }
  }
}

/// Copies `repeats` runs of `bytes`. The usual short lengths get loops of their own, which do not call memcpy.
void copy_runs(MPI_Aint to, MPI_Aint to_stride, MPI_Aint from, MPI_Aint from_stride, MPI_Count bytes,
               MPI_Count repeats) {
  const auto copy = [&](auto length) {
    for (; repeats > 0; --repeats, to += to_stride, from += from_stride) {
      std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), length);
    }
  };
  switch (bytes) {
    case 0: return;
    case 4: return copy(std::integral_constant<std::size_t, 4>());
    case 8: return copy(std::integral_constant<std::size_t, 8>());
    case 16: return copy(std::integral_constant<std::size_t, 16>());
    default: return copy(static_cast<std::size_t>(bytes));
  }
}

/// Takes the next `bytes` of a program's buffer for packed data, and moves its `position` past them.
std::byte* advance(const void* buffer, MPI_Count capacity, CountResult position, MPI_Count bytes) {
  const MPI_Count at = position.get();
  if (at < 0 || capacity < 0) fail(MPI_ERR_ARG, "the position is {}, in a buffer of {} bytes", at, capacity);
  if (bytes > capacity - at) {
    fail(MPI_ERR_TRUNCATE, "{} bytes from position {} on do not fit in a buffer of {}", bytes, at, capacity);
  }
  if (bytes > 0) required(buffer, "buffer of packed data");
  position.set(at + bytes);
  return static_cast<std::byte*>(const_cast<void*>(buffer)) + at;
}

void pack_into(const void* buffer, Count count, MPI_Datatype type, void* packed, Count capacity, CountResult position,
               Communicator&) {
  const Data data(buffer, count, type);
  data.pack(advance(packed, capacity, position, static_cast<MPI_Count>(data.bytes())));
}

void unpack_from(const void* packed, Count capacity, CountResult position, void* buffer, Count count, MPI_Datatype type,
                 Communicator&) {
  const Data data(buffer, count, type);
  data.unpack(advance(packed, capacity, position, static_cast<MPI_Count>(data.bytes())), data.bytes());
}

void get_pack_size(Count count, Datatype& type, Communicator&, CountResult size) {
  if (count < 0) fail(MPI_ERR_COUNT, "the count is {}", count.value);
  size.set(count * type.size);
}

// In "external32" numbers are big-endian, a long has 4 bytes, and a long double is an IEEE quadruple.

MPI_Count external_size(const Datatype& type) {
  if (type.basic) return type.basic->external_size;
  MPI_Count size = 0;
  for (const Datatype::Block& block : type.blocks) size += block.repeats * block.length * external_size(*block.type);
  return size;
}

MPI_Count external_size(const char* representation, MPI_Count count, const Datatype& type) {
  if (std::string_view(required(representation, "data representation")) != "external32") {
    fail(MPI_ERR_UNSUPPORTED_DATAREP, "the data representation is {:?}, and not \"external32\"", representation);
  }
  if (count < 0) fail(MPI_ERR_COUNT, "the count is {}", count);
  return count * external_size(type);
}

/// One number in the program's memory, or one part of a complex number.
struct Scalar {
  Number number;
  std::span<std::byte> bytes;
  std::size_t external_size;
};

template <class Visit>
void for_each_scalar(const Datatype& type, MPI_Aint address, MPI_Count count, Visit& visit) {
  for (; count > 0; --count, address += type.extent) {
    const std::size_t parts = !type.basic ? 0 : type.basic->is_complex ? 2 : 1;
    for (std::size_t part = 0; part < parts; ++part) {
      const std::size_t size = type.size / parts;
      visit(Scalar{type.basic->number,
                   {reinterpret_cast<std::byte*>(address) + part * size, size},
                   type.basic->external_size / parts});
    }
    for (const auto& [displacement, length, part, repeats, stride] : type.blocks) {
      for (MPI_Count run = 0; run < repeats; ++run)
        for_each_scalar(*part, address + displacement + run * stride, length, visit);
    }
  }
}

static_assert(std::endian::native == std::endian::little && sizeof(long double) == sizeof(Float128));
using ScalarBytes = std::array<std::byte, sizeof(Float128)>;

template <class To, class From>
void convert(ScalarBytes& bytes) {
  const auto converted = static_cast<To>(std::bit_cast<From>(bytes));
  std::memcpy(bytes.data(), &converted, sizeof converted);
}

void pack_external(const char* representation, const void* buffer, Count count, MPI_Datatype type, void* packed,
                   MPI_Aint capacity, MPI_Aint& position) {
  const Data data(buffer, count, type);
  std::byte* next = advance(packed, capacity, position, external_size(representation, count, data.type()));
  auto write = [&](const Scalar& scalar) {
    ScalarBytes bytes{};
    std::ranges::copy(scalar.bytes, bytes.begin());
    if (scalar.number == Number::long_double) convert<Float128, long double>(bytes);
    next = std::ranges::reverse_copy(std::span(bytes).first(scalar.external_size), next).out;
  };
  for_each_scalar(data.type(), data.address(), count, write);
}

void unpack_external(const char* representation, const void* packed, MPI_Aint capacity, MPI_Aint& position,
                     void* buffer, Count count, MPI_Datatype type) {
  const Data data(buffer, count, type);
  const std::byte* next = advance(packed, capacity, position, external_size(representation, count, data.type()));
  auto read = [&](const Scalar& scalar) {
    ScalarBytes bytes{};
    if (!is_unsigned(scalar.number) && *next >= std::byte{0x80}) bytes.fill(std::byte{0xff});  // Extends the sign.
    std::reverse_copy(next, next + scalar.external_size, bytes.begin());
    next += scalar.external_size;
    if (scalar.number == Number::long_double) convert<long double, Float128>(bytes);
    std::ranges::copy(std::span(bytes).first(scalar.bytes.size()), scalar.bytes.begin());
  };
  for_each_scalar(data.type(), data.address(), count, read);
}

void get_external_size(const char* representation, Count count, Datatype& type, MPI_Aint& size) {
  size = external_size(representation, count, type);
}

}  // namespace

void pack(const Datatype& type, MPI_Aint address, MPI_Count count, std::byte* to) {
  auto visit = [next = reinterpret_cast<MPI_Aint>(to)](MPI_Aint run, MPI_Count bytes, MPI_Count repeats,
                                                       MPI_Aint stride) mutable {
    copy_runs(next, bytes, run, stride, bytes, repeats);
    next += bytes * repeats;
  };
  for_each_run(type, address, count, visit);
}

void unpack(const Datatype& type, MPI_Aint address, const std::byte* from, std::size_t bytes) {
  if (bytes == 0) return;
  auto next = reinterpret_cast<MPI_Aint>(from);
  auto left = static_cast<MPI_Count>(bytes);
  auto visit = [&](MPI_Aint run, MPI_Count length, MPI_Count repeats, MPI_Aint stride) {
    const MPI_Count taken = std::min(left, length * repeats);
    const MPI_Count whole = taken == length * repeats ? repeats : taken / length;
    copy_runs(run, stride, next, length, length, whole);
    if (whole < repeats) copy_runs(run + whole * stride, 0, next + whole * length, 0, taken - whole * length, 1);
    next += taken;
    left -= taken;
  };
  for_each_run(type, address, (left + type.size - 1) / type.size, visit);
}

void Data::pack(std::byte* to) const { mpi::pack(*type_, address_, count_, to); }

void Data::unpack(const std::byte* from, std::size_t bytes) const { mpi::unpack(*type_, address_, from, bytes); }

void define_packing(Functions& functions) {
  functions.add_both<pack_into>("MPI_Pack");
  functions.add_both<unpack_from>("MPI_Unpack");
  functions.add_both<get_pack_size>("MPI_Pack_size");
  functions.add_both<pack_external>("MPI_Pack_external");
  functions.add_both<unpack_external>("MPI_Unpack_external");
  functions.add_both<get_external_size>("MPI_Pack_external_size");
}

}  // namespace colligo::mpi
