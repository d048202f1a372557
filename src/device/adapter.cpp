#include "device/adapter.hpp"

#include <array>
#include <colligo/error.hpp>
#include <limits>
#include <optional>

#include "kernels/reduce.hpp"
#include "util/shape.hpp"

namespace colligo::device {
namespace {

constexpr VendorType raw = VendorType::uint8;

/// The vendor's type for reducing a dtype.
struct Element {
  VendorType type;
  Dtype part;  // The dtype of one vendor element. A complex number is reduced as two floats.
};

std::optional<Element> element_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::boolean:
    case Dtype::uint8: return Element{VendorType::uint8, dtype};
    case Dtype::int8: return Element{VendorType::int8, dtype};
    case Dtype::int32: return Element{VendorType::int32, dtype};
    case Dtype::uint32: return Element{VendorType::uint32, dtype};
    case Dtype::int64: return Element{VendorType::int64, dtype};
    case Dtype::uint64: return Element{VendorType::uint64, dtype};
    case Dtype::float16: return Element{VendorType::float16, dtype};
    case Dtype::bfloat16: return Element{VendorType::bfloat16, dtype};
    case Dtype::float32:
    case Dtype::complex64: return Element{VendorType::float32, Dtype::float32};
    case Dtype::float64:
    case Dtype::complex128: return Element{VendorType::float64, Dtype::float64};
    default: return std::nullopt;
  }
}

/// The vendor's operation for `op`, if it has one. `premul_sum` maps to sum; `Launch::reduce` adds the factor.
std::optional<VendorOp> op_of(Dtype dtype, Op op) {
  if (dtype == Dtype::boolean) {
    if (op == Op::sum || op == Op::max || op == Op::bit_or) return VendorOp::max;
    if (op == Op::product || op == Op::min || op == Op::bit_and) return VendorOp::min;
    return std::nullopt;
  }
  if (op == Op::sum || op == Op::premul_sum) return VendorOp::sum;
  if (op == Op::avg) return VendorOp::avg;
  if (op == Op::product && dtype < Dtype::complex64) return VendorOp::product;
  if (op == Op::min) return VendorOp::min;
  if (op == Op::max) return VendorOp::max;
  return std::nullopt;
}

/// Whether the call reduces integer keys (see `KeyConversion`), because the vendors' min and max of floats drop a NaN.
bool reduces_keys(Dtype dtype, Op op) { return (op == Op::min || op == Op::max) && dtype >= Dtype::float16; }

/// The bit pattern of infinity in `dtype`, left-aligned in 64 bits.
std::int64_t infinity_of(Dtype dtype) {
  const int exponent_bits = dtype == Dtype::float16 ? 5 : dtype == Dtype::float64 ? 11 : 8;
  return ((std::int64_t{1} << exponent_bits) - 1) << (63 - exponent_bits);
}

/// Converts `factor` to one element of the floating-point `dtype`, by having the host's kernel multiply 1 by it.
std::array<std::byte, 8> scalar_of(double factor, Dtype dtype) {
  static constexpr Float16 half_one{0x3c00};
  static constexpr BFloat16 brain_one{0x3f80};
  static constexpr float single_one = 1;
  static constexpr double double_one = 1;
  const void* one = &double_one;
  if (dtype == Dtype::float16) one = &half_one;
  if (dtype == Dtype::bfloat16) one = &brain_one;
  if (dtype == Dtype::float32) one = &single_one;

  std::array<std::byte, 8> scalar{};
  const std::array sources{static_cast<const std::byte*>(one)};
  kernels::reduce(dtype, Op::premul_sum, {sources, &factor, scalar.data(), nullptr, size_of(dtype)});
  return scalar;
}

template <class Void>
bool is_flat(const BasicBlocks<Void>& blocks) {
  for (std::size_t rank = 0; rank < blocks.list.size(); ++rank) {
    const auto expected = blocks.list.front().slice(rank * blocks.list.front().count, blocks.list.front().count);
    if (blocks.list[rank].data != expected.data || blocks.list[rank].count != expected.count) return false;
  }
  return true;
}

/// Translates one `Call` into calls of the vendor's library.
class Launch {
 public:
  Launch(Adapter& adapter, const Call& call, const Device& stream)
      : adapter_(adapter), vendor_(*adapter.vendor), call_(call), stream_(stream) {}

  void broadcast() const { broadcast(call_.output.flat, call_.output.flat, call_.root); }

  void all_gather(bool irregular) const {
    const ConstBuffer& own = call_.input.flat;
    if (!irregular) return check(vendor_.all_gather(own.data, output(0).data, own.size_bytes(), raw, comm(), stream()));
    for_each_rank(vendor_.fuses_collectives,
                  [&](int rank) { broadcast(output(rank), rank == adapter_.rank ? own : output(rank), rank); });
  }

  void reduce(bool irregular) const {
    const Dtype dtype = sample_of(call_).dtype;
    const Element element = element_of(dtype).value();
    VendorOp op = op_of(dtype, call_.reduction.op).value();
    if (reduces_keys(dtype, call_.reduction.op)) return reduce_keys(op);
    const bool scaled = call_.reduction.op == Op::premul_sum;
    if (scaled) {
      alignas(double) auto factor = scalar_of(call_.reduction.factor, element.part);
      check(vendor_.create_premul_sum(&op, factor.data(), element.type, vendor_host_scalar, comm()));
    }

    void* out = call_.output.flat.data;
    const auto count = [&](const ConstBuffer& block) { return block.size_bytes() / size_of(element.part); };
    const auto reduce_to = [&](int root, const ConstBuffer& in) {
      if (in.count == 0) return;
      check(vendor_.reduce(in.data, root == adapter_.rank ? out : nullptr, count(in), element.type, op, root, comm(),
                           stream()));
    };
    if (call_.kind == Kind::all_reduce) {
      check(
          vendor_.all_reduce(call_.input.flat.data, out, count(call_.input.flat), element.type, op, comm(), stream()));
    } else if (call_.kind == Kind::reduce) {
      reduce_to(call_.root, call_.input.flat);
    } else if (!irregular) {
      check(vendor_.reduce_scatter(input(0).data, out, count(input(0)), element.type, op, comm(), stream()));
    } else {
      for_each_rank(vendor_.fuses_collectives, [&](int rank) { reduce_to(rank, input(rank)); });
    }
    if (scaled) check(vendor_.destroy_op(op, comm()));
  }

  /// Implements gather, scatter and all_to_all with grouped sends and receives.
  void exchange() const {
    const Shape shape = shape_of(call_, adapter_.rank);
    const auto block = [&](const auto& blocks, Side side, int peer) {
      return block_for(blocks, side, call_.root, peer, adapter_.size);
    };
    const ConstBuffer kept = block(call_.input, shape.input, adapter_.rank);
    void* home = block(call_.output, shape.output, adapter_.rank).data;
    if (kept.count > 0 && kept.data != home) adapter_.driver->copy(stream_, home, kept.data, kept.size_bytes());

    for_each_rank(true, [&](int peer) {
      if (peer == adapter_.rank) return;
      const ConstBuffer sent = block(call_.input, shape.input, peer);
      const Buffer received = block(call_.output, shape.output, peer);
      if (sent.count > 0) check(vendor_.send(sent.data, sent.size_bytes(), raw, peer, comm(), stream()));
      if (received.count > 0) check(vendor_.recv(received.data, received.size_bytes(), raw, peer, comm(), stream()));
    });
  }

 private:
  Vendor::Comm comm() const { return adapter_.comm; }
  Vendor::Stream stream() const { return stream_.stream; }
  void check(int status) const { adapter_.check(status); }
  ConstBuffer input(int rank) const { return call_.input.block(rank, adapter_.size); }
  Buffer output(int rank) const { return call_.output.block(rank, adapter_.size); }

  void broadcast(const Buffer& to, const ConstBuffer& from, int root) const {
    if (to.count > 0) check(vendor_.broadcast(from.data, to.data, to.size_bytes(), raw, root, comm(), stream()));
  }

  void reduce_keys(VendorOp op) const {
    if (call_.kind == Kind::all_reduce) return reduce_keys(op, call_.input.flat, std::nullopt);
    if (call_.kind == Kind::reduce) return reduce_keys(op, call_.input.flat, call_.root);
    for (int rank = 0; rank < adapter_.size; ++rank) reduce_keys(op, input(rank), rank);
  }

  /// Reduces `in` as integer keys, one chunk at a time, into the output of `root`, or of all ranks if there is no root.
  /// A NaN becomes the extreme key for `op`, so that it propagates.
  void reduce_keys(VendorOp op, const ConstBuffer& in, std::optional<int> root) const {
    using Limits = std::numeric_limits<std::int64_t>;
    constexpr std::size_t chunk_bytes = 8 << 20;
    Driver& driver = *adapter_.driver;
    if (in.count == 0) return;
    const auto size = static_cast<std::uint32_t>(size_of(in.dtype));
    const std::uint32_t key_size = std::max(size, 4U);  // The vendors have no 16-bit integers.
    const bool captured = driver.capturing(stream_);
    std::shared_ptr<void>& memory = captured ? adapter_.captured_keys.emplace_back() : adapter_.keys;
    if (!memory)
      memory = driver.allocate(stream_.index, captured ? std::min(chunk_bytes, in.count * key_size) : chunk_bytes);
    void* const keys = memory.get();
    const VendorType key_type = key_size == 8 ? VendorType::int64 : VendorType::int32;
    const std::int64_t nan_key = op == VendorOp::max ? Limits::max() : Limits::min();

    for (std::size_t first = 0; first < in.count; first += chunk_bytes / key_size) {
      const auto count = static_cast<std::uint32_t>(std::min(in.count - first, chunk_bytes / key_size));
      driver.convert_keys(stream_,
                          {keys, in.slice(first, count).data, infinity_of(in.dtype), nan_key, count, key_size, size});
      check(root ? vendor_.reduce(keys, keys, count, key_type, op, *root, comm(), stream())
                 : vendor_.all_reduce(keys, keys, count, key_type, op, comm(), stream()));
      if (root.value_or(adapter_.rank) != adapter_.rank) continue;
      void* const out = call_.output.flat.slice(first, count).data;
      driver.convert_keys(stream_, {out, keys, Limits::max(), 0, count, size, key_size});
    }
  }

  /// Calls `body(rank)` for each rank. If `fused`, brackets the calls with `group_start` and `group_end`.
  template <class Body>
  void for_each_rank(bool fused, Body body) const {
    if (fused) check(vendor_.group_start());
    try {
      for (int rank = 0; rank < adapter_.size; ++rank) body(rank);
    } catch (...) {
      if (fused) vendor_.group_end();  // A group left open would defer this thread's later calls for ever.
      throw;
    }
    if (fused) check(vendor_.group_end());
  }

  Adapter& adapter_;
  Vendor& vendor_;
  const Call& call_;
  const Device& stream_;
};

}  // namespace

bool is_irregular(const Call& call, int rank, int ranks) {
  if (call.kind == Kind::all_gather) return !is_flat(call.output);
  if (call.kind == Kind::reduce_scatter) return !is_flat(call.input);
  for (int peer = 0; call.kind == Kind::all_to_all && peer < ranks; ++peer) {
    const Buffer received = call.output.block(peer, ranks);
    if (peer != rank && received.count > 0 && received.data == call.input.block(peer, ranks).data) return true;
  }
  return false;
}

bool vendor_serves(const Call& call, bool irregular) {
  const ConstBuffer sample = sample_of(call);
  const Op op = call.reduction.op;
  // On host memory oneCCL cannot group sends, and supports 16-bit floats only on some processors.
  const bool on_host = sample.device.type == DeviceType::cpu;
  if (is_reduction(call.kind)) {
    const bool half = sample.dtype == Dtype::float16 || sample.dtype == Dtype::bfloat16;
    if (on_host && half) return false;
    // oneCCL supports avg and premul_sum only between GPUs of one host that Xe Link joins, and throws elsewhere.
    if ((on_host || sample.device.type == DeviceType::xpu) && (op == Op::avg || op == Op::premul_sum)) return false;
    if (reduces_keys(sample.dtype, op) && sample.device.type != DeviceType::cuda) return false;
    return element_of(sample.dtype) && op_of(sample.dtype, op);
  }
  if (call.kind == Kind::broadcast || call.kind == Kind::all_gather) return true;
  return !on_host && !irregular;  // In place, a receive could overwrite a block before it has been sent.
}

void Adapter::launch(const Call& call, bool irregular, const Device& stream) {
  const Launch launch(*this, call, stream);
  if (is_reduction(call.kind)) return launch.reduce(irregular);
  if (call.kind == Kind::broadcast) return launch.broadcast();
  if (call.kind == Kind::all_gather) return launch.all_gather(irregular);
  launch.exchange();
}

void Adapter::launch_message(bool sending, void* data, std::size_t bytes, int peer, const Device& stream) const {
  check(sending ? vendor->send(data, bytes, raw, peer, comm, stream.stream)
                : vendor->recv(data, bytes, raw, peer, comm, stream.stream));
}

}  // namespace colligo::device
