#include "fuzz.hpp"

#include <colligo/error.hpp>
#include <cstdint>

// NOLINTNEXTLINE(readability-identifier-naming): the name is libFuzzer's.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    colligo::fuzz::check({reinterpret_cast<const char*>(data), size});
  } catch (const colligo::Error&) {
    // Refused.
  }
  return 0;
}
