// Converts Python's ints, timeouts and strings to C++. Each error names the argument.
#pragma once

#include <colligo/common.hpp>
#include <colligo/error.hpp>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "interpreter.hpp"

namespace colligo::python {

/// Reaches Python as an InvalidArgument that is also a TypeError.
class WrongType : public InvalidArgument {
 public:
  WrongType(const std::string& argument, const std::string& expected, nb::handle value)
      : InvalidArgument(argument + " must be " + expected + ", not " + Py_TYPE(value.ptr())->tp_name) {}
};

inline bool is_list(nb::handle value) { return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()); }

/// Whether `value` is a Python number or a NumPy scalar.
bool is_scalar(nb::handle value);

/// Accepts anything with `__index__`, except a bool.
std::int64_t to_integer(nb::handle value, const char* argument, std::int64_t least, std::int64_t most);

inline int to_int(nb::handle value, const char* argument, int least = std::numeric_limits<int>::min()) {
  return static_cast<int>(to_integer(value, argument, least, std::numeric_limits<int>::max()));
}

/// Seconds or a timedelta, zero included.
Duration to_duration(nb::handle timeout, const char* argument = "timeout");

/// As `to_duration`, but rejects zero, and returns nothing for None.
std::optional<Duration> to_timeout(nb::handle timeout);

/// The contents of bytes, or of a str as UTF-8.
std::string to_string(nb::handle value, const char* argument);

}  // namespace colligo::python
