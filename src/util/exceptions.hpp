// Exceptions as values.
#pragma once

#include <cxxabi.h>

#include <exception>

namespace colligo {

/// Runs `body`, and returns the exception that it throws, or null.
template <class Body>
std::exception_ptr capture_exception(Body&& body) {
  try {
    body();
    return nullptr;
  } catch (const abi::__forced_unwind&) {
    throw;  // pthread_exit must keep unwinding. Python ends threads that way if they call it during its shutdown.
  } catch (...) {
    return std::current_exception();
  }
}

inline void raise_if(const std::exception_ptr& error) {
  if (error) std::rethrow_exception(error);
}

}  // namespace colligo
