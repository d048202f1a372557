// Converts tensors to buffers. A tensor is copied only if the library cannot use its memory directly.
#pragma once

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <colligo/buffer.hpp>
#include <forward_list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace colligo::adapter {

using Tensors = std::vector<at::Tensor>;

inline Dtype dtype_of(at::ScalarType type) {
  switch (type) {
    case at::kBool: return Dtype::boolean;
    case at::kChar: return Dtype::int8;
    case at::kShort: return Dtype::int16;
    case at::kInt: return Dtype::int32;
    case at::kLong: return Dtype::int64;
    case at::kByte: return Dtype::uint8;
    case at::kUInt16: return Dtype::uint16;
    case at::kUInt32: return Dtype::uint32;
    case at::kUInt64: return Dtype::uint64;
    case at::kHalf: return Dtype::float16;
    case at::kBFloat16: return Dtype::bfloat16;
    case at::kFloat: return Dtype::float32;
    case at::kDouble: return Dtype::float64;
    case at::kComplexFloat: return Dtype::complex64;
    case at::kComplexDouble: return Dtype::complex128;
    default: return Dtype::bytes;
  }
}

/// Whether ranks should compare the tensor's shape. `torch.distributed` passes a complex tensor as pairs of reals, and
/// a flat one must stay flat.
inline bool has_shape(const at::Tensor& tensor) {
  if (tensor.dim() < 2) return false;
  if (tensor.size(-1) != 2 || tensor.is_complex() || !tensor.is_view() || !tensor._base().is_complex()) return true;
  return std::count_if(tensor.sizes().begin(), tensor.sizes().end(), [](std::int64_t size) { return size > 1; }) > 2;
}

/// Whether the library can use the tensor's own memory.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

/// Copies `source` into `destination`, bypassing autograd. Like torch's own backends, a call may thus write to
/// parameters and inference tensors.
inline const at::Tensor& filled(const at::Tensor& destination, const at::Tensor& source) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  destination.copy_(source);
  return destination;
}

/// Makes the buffers of one call, whose tensors share a dtype and a device. Methods throw if a tensor cannot be used.
class TensorStaging {
 public:
  /// `reducing` says that the call does arithmetic, for which 8-bit floats and complex halves are widened to float32.
  TensorStaging(Device device, bool reducing) : device_(device), reducing_(reducing) {}

  // Buffers point into `descriptions_`, which a move keeps in place and a copy would not.
  TensorStaging(TensorStaging&&) = default;
  TensorStaging& operator=(TensorStaging&&) = default;

  /// Returns a `Call::owner` that keeps alive the storage of every buffer made after this call.
  std::shared_ptr<const void> owner() { return held_storages_ = std::make_shared<std::vector<c10::Storage>>(); }

  ConstBuffer read(const at::Tensor& tensor, bool from_copy = false) { return read_only(tensor, from_copy); }

  /// As `read`, for the root of a broadcast, whose buffer is the call's output.
  Buffer read_only(const at::Tensor& tensor, bool from_copy = false) {
    return view(admit(tensor) && !from_copy ? tensor : filled(stand_in(tensor, false), tensor), tensor);
  }

  Buffer write(const at::Tensor& tensor) { return view(admit(tensor) ? tensor : stand_in(tensor, true), tensor); }

  Buffer update(const at::Tensor& tensor) {
    return view(admit(tensor) ? tensor : filled(stand_in(tensor, true), tensor), tensor);
  }

  ConstBlocks read(std::span<const at::Tensor> tensors, bool from_copy = false) {
    ConstBlocks blocks;
    for (const at::Tensor& tensor : tensors) blocks.list.push_back(read(tensor, from_copy));
    return blocks;
  }

  Blocks write(std::span<const at::Tensor> tensors) {
    Blocks blocks;
    for (const at::Tensor& tensor : tensors) blocks.list.push_back(write(tensor));
    return blocks;
  }

  /// Whether `deliver` has anything to do.
  bool owes_results() const {
    return std::ranges::any_of(copies_, [](const Copy& copy) { return copy.destination.defined(); });
  }

  /// Copies results from temporary tensors into the caller's. Call it after the library's call has completed.
  void deliver() {
    for (const Copy& copy : copies_) {
      if (copy.destination.defined()) filled(copy.destination, copy.contiguous);
    }
    copies_.clear();
  }

 private:
  struct Copy {
    at::Tensor contiguous;
    at::Tensor destination;  ///< Undefined for an input.
  };

  /// A buffer's `Metadata`. It has its own copy of the sizes, because the caller may reshape a tensor in flight.
  struct Description {
    at::DimVector sizes;
    Metadata metadata;
  };

  /// Checks the tensor, and returns whether the library can use its memory without a copy.
  bool admit(const at::Tensor& tensor) {
    TORCH_CHECK(!tensor.is_quantized(), "quantised tensors cannot be sent; send int_repr() and the scale instead");
    TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested(),
                "only dense tensors are supported here; sparse COO tensors work in all_reduce");
    const bool on_host = device_.type == DeviceType::cpu;
    TORCH_CHECK(on_host ? tensor.is_cpu() : !tensor.is_cpu() && tensor.get_device() == device_.index,
                "the tensors must all be on one cpu, cuda or xpu device, but one is on ", tensor.device());
    if (!type_) type_ = tensor.scalar_type();
    TORCH_CHECK(tensor.scalar_type() == *type_, "the tensors differ in dtype: ", *type_, " and ", tensor.scalar_type());
    return is_plain(tensor) && wire_type() == *type_;
  }

  at::ScalarType wire_type() const {
    if (reducing_ && at::isFloat8Type(*type_)) return at::kFloat;
    return reducing_ && *type_ == at::kComplexHalf ? at::kComplexFloat : *type_;
  }

  const at::Tensor& stand_in(const at::Tensor& tensor, bool written) {
    if (written) at::assert_no_internal_overlap(tensor);
    copies_.push_back(
        {at::empty(tensor.sizes(), tensor.options().dtype(wire_type())), written ? tensor : at::Tensor()});
    return copies_.back().contiguous;
  }

  /// The memory of `tensor`, which is `original` or its stand-in, with the type and shape of `original`.
  Buffer view(const at::Tensor& tensor, const at::Tensor& original) {
    const Dtype dtype = dtype_of(tensor.scalar_type());
    // Check the storage's size, because FSDP frees a tensor's storage and keeps its shape.
    const std::size_t end = tensor.storage_offset() * tensor.itemsize() + tensor.nbytes();
    TORCH_CHECK(tensor.numel() == 0 || end <= tensor.storage().nbytes(), "a tensor's storage has been freed");
    if (held_storages_) held_storages_->push_back(tensor.storage());
    Buffer buffer(tensor.data_ptr(), tensor.nbytes() / size_of(dtype), dtype, device_);
    if (dtype == Dtype::bytes) buffer.grain = static_cast<std::uint32_t>(tensor.itemsize());
    const bool shaped = has_shape(original);
    const bool named = dtype_of(original.scalar_type()) == Dtype::bytes;
    if (!shaped && !named) return buffer;
    auto& [sizes, metadata] = descriptions_.emplace_front();
    if (shaped) sizes = original.sizes();
    metadata = {{sizes.data(), sizes.size()}, named ? c10::toString(original.scalar_type()) : ""};
    buffer.metadata = &metadata;
    return buffer;
  }

  Device device_;
  bool reducing_;
  std::optional<at::ScalarType> type_;
  std::vector<Copy> copies_;
  std::forward_list<Description> descriptions_;
  std::shared_ptr<std::vector<c10::Storage>> held_storages_;
};

}  // namespace colligo::adapter
