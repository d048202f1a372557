// The words that errors, the command line and the bindings use for the public enumerations.
#include <array>
#include <colligo/call.hpp>

namespace colligo {
namespace {

template <class Enum, class... Names>
std::string_view pick(Enum value, Names... names) {
  const std::array<const char*, sizeof...(Names)> table{names...};
  const auto index = static_cast<std::size_t>(value);
  return index < table.size() ? table[index] : "unknown";
}

}  // namespace

std::string_view version() { return COLLIGO_VERSION; }

std::string_view name(Dtype dtype) {
  return pick(dtype, "bytes", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
              "float16", "bfloat16", "float32", "float64", "complex64", "complex128");
}

std::string_view name(Op op) {
  return pick(op, "sum", "product", "min", "max", "avg", "premul_sum", "bit_and", "bit_or", "bit_xor", "custom");
}

std::string_view name(Kind kind) {
  return pick(kind, "barrier", "broadcast", "reduce", "all_reduce", "gather", "all_gather", "scatter", "reduce_scatter",
              "all_to_all");
}

std::string_view name(DeviceType type) { return pick(type, "cpu", "cuda", "hip", "xpu"); }

std::string_view name(Backend backend) {
  return pick(backend, "auto", "shm", "nccl", "rccl", "ccl", "tcp", "ucx", "mpi");
}

}  // namespace colligo
