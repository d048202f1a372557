#include "buffer_views.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <array>
#include <bit>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "values.hpp"

namespace colligo::python {
namespace {

struct Exports : GilOwned {
  explicit Exports(std::forward_list<Export> exports) : list(std::move(exports)) {}
  std::forward_list<Export> list;
};

/// An array, as either protocol describes it.
struct Description {
  void* data = nullptr;
  std::size_t bytes = 0;
  Dtype dtype = Dtype::bytes;
  std::size_t element_size = 1;
  Metadata metadata{};
  Device device{};
  std::optional<Layout> strided{};  ///< Unless it is contiguous in C order.
  bool read_only = false;
};

[[noreturn]] void refuse(const char* argument, const std::string& reason) {
  throw InvalidArgument(std::string(argument) + " " + reason);
}

using Code = nb::dlpack::dtype_code;

/// Maps a DLPack type to a `Dtype`. Types that the library cannot reduce (structs, text, 8-bit floats) become `bytes`.
Dtype find_dtype(Code code, std::size_t size) {
  using enum Dtype;
  const auto of_that_size = [size](std::initializer_list<Dtype> family) {
    for (const Dtype dtype : family) {
      if (size_of(dtype) == size) return dtype;
    }
    return bytes;
  };
  switch (code) {
    case Code::Bool: return of_that_size({boolean});
    case Code::Int: return of_that_size({int8, int16, int32, int64});
    case Code::UInt: return of_that_size({uint8, uint16, uint32, uint64});
    case Code::Float: return of_that_size({float16, float32, float64});
    case Code::Bfloat: return of_that_size({bfloat16});
    case Code::Complex: return of_that_size({complex64, complex128});
    default: return bytes;
  }
}

bool has(std::string_view letters, char letter) { return letters.find(letter) != std::string_view::npos; }

/// `format` is in the syntax of the struct module, as PEP 3118 extends it.
Dtype parse_format(std::string_view format, std::size_t size, const char* argument) {
  static_assert(std::endian::native == std::endian::little);
  const bool swapped = format.starts_with('>') || format.starts_with('!');
  if (!format.empty() && has("@=<>!^", format.front())) format.remove_prefix(1);
  if (swapped && size > 1) refuse(argument, "is not in this machine's byte order");

  if (format == "Zf" || format == "Zd" || format == "F" || format == "D") return find_dtype(Code::Complex, size);
  if (format.size() == 1) {
    if (has("efd", format[0])) return find_dtype(Code::Float, size);
    if (has("bhilqn", format[0])) return find_dtype(Code::Int, size);
    if (has("BHILQNc", format[0])) return find_dtype(Code::UInt, size);
    if (format == "?") return find_dtype(Code::Bool, size);
  }
  bool in_field_name = false;
  for (const char letter : format) {
    if (letter == ':') in_field_name = !in_field_name;
    if (!in_field_name && (has("OP&Xz", letter) || format == "Z")) {
      refuse(argument, "holds objects or pointers, which mean nothing in another process");
    }
  }
  return Dtype::bytes;
}

/// Names the type that `format` describes. The names are kept for ever, because finding one is slow. Needs the GIL.
std::string_view type_name(const std::string& format) {
  static auto& names = *new std::unordered_map<std::string, std::string>;
  if (const auto found = names.find(format); found != names.end()) return found->second;
  auto text = nb::cast<std::string>(nb::module_::import_("colligo._formats").attr("type_name")(format));
  return names.emplace(format, std::move(text)).first->second;
}

/// Computes the size from the shape if there is one, because CuPy gives `len` in elements and not in bytes.
std::size_t bytes_in(const Py_buffer& view) {
  if (view.shape == nullptr) return static_cast<std::size_t>(view.len);
  Py_ssize_t bytes = view.itemsize;
  for (int axis = 0; axis < view.ndim; ++axis) bytes *= view.shape[axis];
  return static_cast<std::size_t>(bytes);
}

Description describe(const Py_buffer& view, const char* argument) {
  static_assert(std::same_as<Py_ssize_t, std::int64_t>);
  const char* const format = view.format != nullptr ? view.format : "B";
  const Dtype dtype = parse_format(format, view.itemsize, argument);
  const std::span<const std::int64_t> shape(view.shape,
                                            view.shape != nullptr ? static_cast<std::size_t>(view.ndim) : 0);
  const bool in_c_order = PyBuffer_IsContiguous(&view, 'C') != 0;
  if (!in_c_order && view.suboffsets != nullptr) refuse(argument, "is an array of pointers to its rows");
  return {.data = view.buf,
          .bytes = bytes_in(view),
          .dtype = dtype,
          .element_size = static_cast<std::size_t>(view.itemsize),
          .metadata = {shape, dtype == Dtype::bytes ? type_name(format) : ""},
          .strided = in_c_order ? std::nullopt : std::optional(Layout(view.buf, view.itemsize, shape, view.strides, 1)),
          .read_only = view.readonly != 0};
}

Device find_device(nb::dlpack::device device, void* stream, const char* argument) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
    case nb::device::rocm_host::value: return {};
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return {DeviceType::cuda, device.device_id, stream};
    case nb::device::rocm::value: return {DeviceType::hip, device.device_id, stream};
    case nb::device::oneapi::value: return {DeviceType::xpu, device.device_id, stream};
    default: refuse(argument, "is on an unsupported kind of device, DLPack's " + std::to_string(device.device_type));
  }
}

/// Names a DLPack type that `Dtype` lacks.
std::string_view type_name(nb::dlpack::dtype type) {
  // In the order of DLDataTypeCode.
  static constexpr std::array names{"int",           "uint",
                                    "float",         "opaque handle",
                                    "bfloat",        "complex",
                                    "bool",          "float8_e3m4",
                                    "float8_e4m3",   "float8_e4m3b11fnuz",
                                    "float8_e4m3fn", "float8_e4m3fnuz",
                                    "float8_e5m2",   "float8_e5m2fnuz",
                                    "float8_e8m0fnu"};
  if (type.code < names.size()) return names.at(type.code);
  static auto& others = *new std::unordered_map<int, std::string>;  // Guarded by the GIL.
  return others.try_emplace(type.code, "DLPack type " + std::to_string(type.code)).first->second;
}

Description describe(const nb::dlpack::dltensor& tensor, void* stream, const char* argument) {
  if (tensor.dtype.bits % 8 != 0) refuse(argument, "has elements that are not whole bytes");
  const std::size_t size = std::size_t{tensor.dtype.bits} / 8 * tensor.dtype.lanes;
  std::int64_t count = 1;
  bool in_c_order = true;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.strides != nullptr && tensor.shape[axis] != 1 && tensor.strides[axis] != count) in_c_order = false;
    count *= tensor.shape[axis];
  }
  const Dtype dtype = find_dtype(Code{tensor.dtype.code}, tensor.dtype.bits / 8);
  void* const data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  const std::span<const std::int64_t> shape(tensor.shape, static_cast<std::size_t>(tensor.ndim));
  return {.data = data,
          .bytes = static_cast<std::size_t>(count) * size,
          .dtype = dtype,
          .element_size = std::size_t{tensor.dtype.bits} / 8,
          // The shape of a tensor of vectors does not count its elements.
          .metadata = {tensor.dtype.lanes == 1 ? shape : shape.first(0),
                       dtype == Dtype::bytes ? type_name(tensor.dtype) : ""},
          .device = find_device(tensor.device, stream, argument),
          .strided =
              in_c_order || count == 0 ? std::nullopt : std::optional(Layout(data, size, shape, tensor.strides, size))};
}

/// DLPack 1's DLManagedTensorVersioned. The older DLManagedTensor simply begins with its tensor.
struct VersionedTensor {
  std::uint32_t major, minor;
  void* context;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  nb::dlpack::dltensor tensor;

  static constexpr std::uint64_t read_only = 1, copied = 2;
};

Description export_dlpack(nb::handle array, Export& into, const char* argument) {
  const nb::object exported = nb::module_::import_("colligo._dlpack").attr("export")(array);
  into.capsule = exported[0];
  into.stream = exported[2];
  void* const stream = reinterpret_cast<void*>(nb::cast<std::uintptr_t>(exported[1]));
  const auto open = [&](const char* name) {
    return PyCapsule_IsValid(into.capsule.ptr(), name) != 0 ? PyCapsule_GetPointer(into.capsule.ptr(), name) : nullptr;
  };
  if (const void* old = open("dltensor")) {
    return describe(*static_cast<const nb::dlpack::dltensor*>(old), stream, argument);
  }
  const auto* versioned = static_cast<const VersionedTensor*>(open("dltensor_versioned"));
  if (versioned == nullptr || versioned->major != 1) refuse(argument, "exports no tensor of DLPack 0 or 1");
  Description description = describe(versioned->tensor, stream, argument);
  // Treat a copy as read-only too, because writing to it would not change the caller's array.
  description.read_only = (versioned->flags & (VersionedTensor::read_only | VersionedTensor::copied)) != 0;
  return description;
}

/// Whether `array` is in device memory. NumPy arrays, the commonest case, skip the call into Python.
bool is_device_array(nb::handle array) {
  if (is_numpy_array(array)) return false;
  return nb::hasattr(array, "__dlpack_device__") &&
         nb::cast<bool>(nb::module_::import_("colligo._dlpack").attr("is_device_array")(array));
}

Description export_array(nb::handle array, Export& into, const char* argument) {
  try {
    // Prefer the buffer protocol, which is faster, unless the array is on a device: it gives no device or stream. If it
    // fails, try DLPack, which has more dtypes.
    if (PyObject_CheckBuffer(array.ptr()) != 0 && !is_device_array(array)) {
      if (PyObject_GetBuffer(array.ptr(), &into.view, PyBUF_RECORDS_RO) == 0) {
        Description description = describe(into.view, argument);
        if (is_numpy_array(array)) NumpyArray::of(array).remember(into.view, description.dtype);
        return description;
      }
      const nb::python_error refusal;
      if (!nb::hasattr(array, "__dlpack__")) throw nb::python_error(refusal);
    }
    if (!nb::hasattr(array, "__dlpack__")) {
      throw WrongType(argument, "an array with the buffer protocol or DLPack", array);
    }
    return export_dlpack(array, into, argument);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    refuse(argument, std::string("does not lend its memory: ") + nb::str(error.value()).c_str());
  }
}

/// Views a NumPy array that has a `plain_dtype`.
Buffer view_plain(nb::handle array, Dtype dtype, Export& held) {
  const NumpyArray& fields = NumpyArray::of(array);
  held.array = nb::borrow(array);
  Buffer buffer(fields.data, 1, dtype);
  for (int axis = 0; axis < fields.dimensions; ++axis) buffer.count *= held.shape[axis] = fields.shape[axis];
  held.use.layout.set_contiguous(buffer.data, buffer.size_bytes());
  if (fields.dimensions > 1 && buffer.count > 0) {
    held.metadata.shape = std::span(held.shape).first(fields.dimensions);
    buffer.metadata = &held.metadata;
  }
  return buffer;
}

std::vector<std::size_t> to_counts(nb::handle counts, std::size_t elements, const char* argument) {
  if (!PySequence_Check(counts.ptr())) throw WrongType("counts", "a sequence of ints", counts);
  std::vector<std::size_t> result;
  for (const nb::handle count : counts) {
    result.push_back(to_integer(count, "each count", 0, static_cast<std::int64_t>(elements)));
  }
  if (result.empty()) refuse(argument, "needs one count for each rank, and has none");
  return result;
}

}  // namespace

BufferViews::~BufferViews() {
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): without the GIL there is no other way to release them
  if (!exports_.empty()) DeleteLater{}(new Exports(std::move(exports_)));
}

Buffer BufferViews::borrow(nb::handle array, Access access, const char* argument) {
  Export& held = exports_.emplace_front();
  held.access = access;
  held.use.writes = access != Access::read;
  held.use.order = order_;
  const std::optional<Dtype> plain = is_numpy_array(array) ? NumpyArray::of(array).plain_dtype() : std::nullopt;
  const Buffer buffer = plain ? view_plain(array, *plain, held) : view_any(array, held, argument);
  if (strided_ || ArrayUse::any_strided()) check_overlap(held.use, argument);
  return buffer;
}

Buffer BufferViews::view_any(nb::handle array, Export& held, const char* argument) {
  Description found = export_array(array, held, argument);
  if (found.read_only && held.use.writes) refuse(argument, "is read-only, and the call writes it");
  if (held.use.writes && !found.metadata.type.empty() && is_numpy_array(array) &&
      nb::cast<bool>(nb::module_::import_("colligo._formats").attr("hides_fields")(array))) {
    refuse(argument,
           "is a view of some of a record's fields, and the call would overwrite the others; pass one field, or all");
  }
  if (found.device.type != DeviceType::cpu) {
    const nb::handle stream = held.stream;
    if (found.strided) refuse(argument, "is on a device and is not contiguous in C order; use a contiguous copy of it");
    on_device_ = true;
    unordered_ = unordered_ || stream.is_none();
    if (!stream_) stream_.emplace(stream);
  } else if (found.strided && found.bytes > 0) {
    strided_ = true;
    held.use.layout = std::move(*found.strided);
    held.copy = std::make_unique_for_overwrite<Export::Block[]>(found.bytes / sizeof(Export::Block) + 1);
    held.copy_bytes = found.bytes;
    found.data = held.copy.get();
  } else {
    held.use.layout.set_contiguous(found.data, found.bytes);
  }
  Buffer buffer(found.data, found.bytes / size_of(found.dtype), found.dtype, found.device);
  if (found.dtype == Dtype::bytes)
    buffer.grain = static_cast<std::uint32_t>(std::max<std::size_t>(found.element_size, 1));
  Metadata& metadata = held.metadata = found.metadata;
  if (metadata.shape.size() < 2 || found.bytes == 0) metadata.shape = {};
  if (!metadata.shape.empty() || !metadata.type.empty()) buffer.metadata = &metadata;
  return buffer;
}

/// The checks that the library cannot make, since it does not see a strided array's own memory. An input may overlap an
/// output if either is strided, because the input is then read in full before the output is written.
void BufferViews::check_overlap(const ArrayUse& use, const char* argument) const {
  if (use.races()) {
    refuse(argument,
           "overlaps an array of another call in flight, and one of the two writes to it; wait for that call first");
  }
  if (!strided_ || !use.writes) return;
  if (use.layout.overlaps_itself()) refuse(argument, "has elements that overlap each other, and the call writes it");
  for (const Export& other : exports_) {
    const bool either_strided = use.layout.strided() || other.use.layout.strided();
    if (&other.use != &use && other.use.writes && either_strided && use.layout.overlaps(other.use.layout)) {
      refuse(argument, "overlaps another array that the call writes");
    }
  }
}

void BufferViews::pack() const {
  for (const Export& held : exports_) {
    if (held.copy && held.access != Access::write) held.use.layout.pack(reinterpret_cast<std::byte*>(held.copy.get()));
  }
}

void BufferViews::unpack(std::size_t bytes) const {
  for (const Export& held : exports_) {
    if (!held.copy || held.access == Access::read) continue;
    held.use.layout.unpack(reinterpret_cast<const std::byte*>(held.copy.get()), std::min(bytes, held.copy_bytes));
  }
}

void BufferViews::begin(const Work& work) {
  if (on_device_) return;
  for (Export& held : exports_) held.use.begin(work);
}

template <class Void>
BasicBlocks<Void> BufferViews::borrow_blocks(nb::handle arrays, nb::handle counts, const char* argument,
                                             Access access) {
  if (!is_list(arrays)) {
    const BasicBuffer<Void> flat = borrow(arrays, access, argument);
    if (counts.is_none()) return flat;
    return {flat, to_counts(counts, flat.count / flat.grain, argument)};
  }
  if (!counts.is_none()) refuse(argument, "is a list, whose arrays give their own counts");
  BasicBlocks<Void> blocks;
  for (const nb::handle array : nb::tuple(arrays)) {
    const std::string element = std::string(argument) + "[" + std::to_string(blocks.list.size()) + "]";
    blocks.list.emplace_back(borrow(array, access, element.c_str()));
  }
  if (blocks.list.empty()) refuse(argument, "needs one array for each rank, and is an empty list");
  return blocks;
}

template Blocks BufferViews::borrow_blocks<void>(nb::handle, nb::handle, const char*, Access);
template ConstBlocks BufferViews::borrow_blocks<const void>(nb::handle, nb::handle, const char*, Access);

}  // namespace colligo::python
