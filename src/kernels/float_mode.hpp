#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace colligo::kernels {

/// Scope guard that makes this thread round to nearest even, keep subnormals and mask all floating-point traps. It sets
/// the control register directly, because <cfenv> cannot control flush-to-zero and costs as much as a small collective.
class StandardFloatMode {
 public:
  StandardFloatMode() {
    if (differs()) write((callers_ & ~mode_bits) | standard);
  }
  ~StandardFloatMode() {
    if (differs()) write(callers_);
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  using Register = std::uint32_t;                // MXCSR
  static constexpr Register mode_bits = 0xFFC0;  // Flush to zero, rounding, exception masks, denormals are zero.
  static constexpr Register standard = 0x1F80;
  static Register read() { return _mm_getcsr(); }
  static void write(Register value) { _mm_setcsr(value); }
#elif defined(__aarch64__)
  using Register = std::uint64_t;  // FPCR, which holds modes only.
  static constexpr Register mode_bits = ~Register{0};
  static constexpr Register standard = 0;
  static Register read() {
    Register value = 0;
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
  }
  static void write(Register value) { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }
#else
#error "Colligo runs on x86-64 and aarch64"
#endif

  // Writing the register stalls the pipeline, and nearly every caller is in the standard mode already.
  bool differs() const { return (callers_ & mode_bits) != standard; }

  const Register callers_ = read();
};

}  // namespace colligo::kernels
