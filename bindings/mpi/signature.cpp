#include "signature.hpp"

namespace colligo::mpi {
namespace {

constexpr std::uint64_t prime = (std::uint64_t{1} << 61) - 1;
constexpr std::uint64_t polynomial_x = 0x1e3779b97f4a7c15;

std::uint64_t multiply(std::uint64_t one, std::uint64_t other) {
  const __uint128_t product = __uint128_t{one} * other;
  return (static_cast<std::uint64_t>(product >> 61) + (static_cast<std::uint64_t>(product) & prime)) % prime;
}

/// By Fermat's little theorem.
std::uint64_t invert(std::uint64_t value) {
  std::uint64_t result = 1;
  for (std::uint64_t exponent = prime - 2; exponent > 0; exponent /= 2, value = multiply(value, value)) {
    if (exponent % 2 == 1) result = multiply(result, value);
  }
  return result;
}

}  // namespace

Signature::Signature(std::uint16_t symbol, int length) : elements_(1), symbol_(symbol) {
  for (int i = 0; i < length; ++i) {
    hash_ = (multiply(hash_, polynomial_x) + symbol) % prime;
    power_ = multiply(power_, polynomial_x);
  }
}

Signature& Signature::operator+=(const Signature& next) {
  if (next.elements_ == 0) return *this;
  if (elements_ == 0) return *this = next;
  hash_ = (multiply(hash_, next.power_) + next.hash_) % prime;
  power_ = multiply(power_, next.power_);
  elements_ += next.elements_;
  if (symbol_ != next.symbol_) symbol_ = symbol_ == wildcard || next.symbol_ == wildcard ? wildcard : first_mixed;
  return *this;
}

Signature Signature::repeated(MPI_Count times) const {
  Signature result;
  for (Signature doubled = *this; times > 0; times /= 2) {
    if (times % 2 == 1) result += doubled;
    if (times > 1) doubled += Signature(doubled);
  }
  return result;
}

std::uint16_t Signature::code() const {
  if (symbol_ != first_mixed) return symbol_;
  return static_cast<std::uint16_t>(first_mixed + multiply(hash_, invert(power_ - 1)) % (0x10000 - first_mixed));
}

}  // namespace colligo::mpi
