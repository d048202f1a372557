// Reads a plain NumPy array from its object. The buffer protocol builds a format string on each call, which costs a
// short call more than its transfer does. Everything here needs the GIL.
#pragma once

#include <array>
#include <colligo/buffer.hpp>
#include <cstring>
#include <optional>

#include "interpreter.hpp"

namespace colligo::python {

/// Whether `value` is a `numpy.ndarray`, and not of a subclass.
inline bool is_numpy_array(nb::handle value) {
  static const PyTypeObject* ndarray = nullptr;  // The type is static, so it is never freed.
  const PyTypeObject* const type = Py_TYPE(value.ptr());
  if (ndarray == nullptr && std::strcmp(type->tp_name, "numpy.ndarray") == 0) ndarray = type;
  return type == ndarray;
}

/// The first fields of a `numpy.ndarray`, which are part of the ABI of NumPy 1 and 2.
struct NumpyArray {
  static constexpr int most_dimensions = 4;

  PyObject head;
  void* data;
  int dimensions;
  const std::int64_t* shape;
  const std::int64_t* strides;
  PyObject* base;
  PyObject* descriptor;
  unsigned flags;

  static const NumpyArray& of(nb::handle array) { return *reinterpret_cast<const NumpyArray*>(array.ptr()); }

  /// Its dtype, if it is writeable, contiguous in C order, and has a descriptor that `remember` has seen.
  std::optional<Dtype> plain_dtype() const {
    constexpr unsigned c_contiguous = 0x1, writeable = 0x400, warns_on_write = 1U << 31;
    if ((flags & (c_contiguous | writeable | warns_on_write)) != (c_contiguous | writeable)) return std::nullopt;
    if (dimensions > most_dimensions) return std::nullopt;
    for (std::size_t dtype = descriptors.size(); dtype-- > 0;) {
      if (descriptors[dtype] == descriptor) return static_cast<Dtype>(dtype);
    }
    return std::nullopt;
  }

  /// Records that its descriptor means `dtype`, as the buffer protocol has said in `view`. Leaves out a record's
  /// descriptor, which can be changed, and any of a NumPy whose fields are not those above.
  void remember(const Py_buffer& view, Dtype dtype) const {
    if (dtype == Dtype::bytes || view.buf != data || view.ndim != dimensions) return;
    Py_INCREF(descriptor);
    Py_XDECREF(std::exchange(descriptors[static_cast<std::size_t>(dtype)], descriptor));
  }

 private:
  static inline std::array<PyObject*, static_cast<std::size_t>(Dtype::complex128) + 1> descriptors{};
};

}  // namespace colligo::python
