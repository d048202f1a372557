// The contract's arithmetic, one element at a time, sharing no code with the kernels.
#pragma once

#include <colligo/reduction.hpp>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace colligo::kernels::reference {

using Bytes = std::vector<std::byte>;

/// The value of a float16's or a bfloat16's bits.
float widen(Dtype dtype, std::uint16_t bits);

/// The nearest float16 or bfloat16, ties to even.
std::uint16_t narrow(Dtype dtype, float value);

Bytes reduce(Dtype dtype, Op op, const std::vector<Bytes>& sources, const std::vector<double>& factors);

/// The same elements with every NaN replaced by one and the same, since payloads are exempt.
Bytes without_payloads(Dtype dtype, Bytes data);

}  // namespace colligo::kernels::reference
