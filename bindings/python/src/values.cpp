#include "values.hpp"

#include <chrono>
#include <cstring>

#include "numpy_arrays.hpp"

namespace colligo::python {

bool is_scalar(nb::handle value) {
  if (is_numpy_array(value)) return false;
  if (PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr()) || PyComplex_Check(value.ptr())) return true;
  for (const PyTypeObject* type = Py_TYPE(value.ptr()); type != nullptr; type = type->tp_base) {
    if (std::strcmp(type->tp_name, "numpy.generic") == 0) return true;
  }
  return false;
}

std::int64_t to_integer(nb::handle value, const char* argument, std::int64_t least, std::int64_t most) {
  if (!PyIndex_Check(value.ptr()) || PyBool_Check(value.ptr())) throw WrongType(argument, "an int", value);
  int overflow = 0;
  const std::int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (number == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    throw WrongType(argument, "an int", value);
  }
  if (overflow != 0 || number < least || number > most) {
    throw InvalidArgument(std::string(argument) + " must be from " + std::to_string(least) + " to " +
                          std::to_string(most) + ", not " + nb::str(value).c_str());
  }
  return number;
}

Duration to_duration(nb::handle timeout, const char* argument) {
  const nb::object number =
      nb::hasattr(timeout, "total_seconds") ? timeout.attr("total_seconds")() : nb::borrow(timeout);
  const std::chrono::duration<double> seconds(PyFloat_AsDouble(number.ptr()));
  if (PyErr_Occurred() != nullptr || PyBool_Check(number.ptr())) {
    PyErr_Clear();
    throw WrongType(argument, "a number of seconds or a timedelta", timeout);
  }
  if (!(seconds.count() >= 0)) throw InvalidArgument(std::string(argument) + " cannot be " + nb::repr(timeout).c_str());
  return seconds < Duration::max() / 2 ? std::chrono::ceil<Duration>(seconds) : Duration::max();
}

std::optional<Duration> to_timeout(nb::handle timeout) {
  if (timeout.is_none()) return std::nullopt;
  const Duration duration = to_duration(timeout);
  if (duration == Duration::zero()) throw InvalidArgument("timeout must be more than 0");
  return duration;
}

std::string to_string(nb::handle value, const char* argument) {
  const bool is_text = nb::isinstance<nb::str>(value);
  if (!is_text && !nb::isinstance<nb::bytes>(value) && !nb::isinstance<nb::bytearray>(value)) {
    throw WrongType(argument, "a str or bytes", value);
  }
  const nb::bytes bytes(is_text ? value.attr("encode")("utf-8", "surrogateescape") : nb::borrow(value));
  return {bytes.c_str(), bytes.size()};
}

}  // namespace colligo::python
