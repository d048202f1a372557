// Exceptions as values.
#pragma once

#include <cxxabi.h>

#include <exception>

namespace colligo {

/// What `body` throws, or null.
template <class Body>
std::exception_ptr capture_exception(Body&& body) {
  try {
    body();
    return nullptr;
  } catch (const abi::__forced_unwind&) {
    throw;  // The thread is being ended, as Python does to those that call it while it exits.
  } catch (...) {
    return std::current_exception();
  }
}

inline void raise_if(const std::exception_ptr& error) {
  if (error) std::rethrow_exception(error);
}

}  // namespace colligo
