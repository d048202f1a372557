#include "call.hpp"

#include <nanobind/stl/string_view.h>

#include <cstring>

#include "values.hpp"

namespace colligo::python {
namespace {

Op op_named(std::string_view wanted) {
  using enum Op;
  constexpr Op plain[] = {sum, product, min, max, avg, bit_and, bit_or, bit_xor};
  for (const Op op : plain) {
    if (name(op) == wanted) return op;
  }
  std::string message = "unknown op \"" + std::string(wanted) + "\"; the ops are ";
  for (const Op op : plain) message.append(name(op)).append(", ");
  throw InvalidArgument(message + "or a colligo.Reduction");
}

Reduction to_reduction(nb::handle op, const ConstBlocks& input) {
  if (std::string_view text; nb::try_cast(op, text)) return op_named(text);
  if (!nb::isinstance<PreparedReduction>(op)) throw WrongType("op", "a str or a colligo.Reduction", op);
  const auto& prepared = nb::cast<const PreparedReduction&>(op);
  const ConstBuffer& array = input.list.empty() || input.flat.count > 0 ? input.flat : input.list.front();
  const bool named = array.metadata != nullptr && !array.metadata->type.empty();
  const std::string_view type = named ? array.metadata->type : name(array.dtype);
  // Other types in bytes may be read as any dtype: NumPy has none for 8-bit floats.
  const bool comparable = array.dtype != Dtype::bytes || (type.starts_with('{') && prepared.dtype.starts_with('{'));
  if (!prepared.dtype.empty() && comparable && type != prepared.dtype) {
    throw InvalidArgument("the reduction is for " + prepared.dtype + ", but the array is " + std::string(type));
  }
  return prepared.reduction;
}

}  // namespace

PreparedReduction PreparedReduction::custom(nb::handle combine, std::size_t element_size, std::string dtype,
                                            std::string name) {
  // Pass copies of the operands. The function, or a traceback, could keep a view of shared memory after it is reused.
  auto each = [function = SharedObject(combine), element_size](const void* left, const void* right, void* out,
                                                               std::size_t count) {
    const std::size_t size = count * element_size;
    with_gil([&] {
      const nb::bytes result((*function)(nb::bytes(left, size), nb::bytes(right, size)));
      if (result.size() != size) throw InvalidArgument("the reduction's result is not the size of its operands");
      std::memcpy(out, result.data(), size);
    });
  };
  return {Reduction::custom({std::move(each), element_size, std::move(name)}), std::move(dtype)};
}

Call make_call(const Arguments& arguments, const Group& group, BufferViews& views) {
  const auto& [kind, output, input, op, root, timeout, output_counts, input_counts] = arguments;
  const bool rooted = kind == Kind::broadcast || kind == Kind::reduce || kind == Kind::gather || kind == Kind::scatter;
  Call call{.kind = kind, .root = rooted ? to_int(root, "root") : 0, .timeout = to_timeout(timeout)};
  const bool is_root = rooted && group.rank() == call.root;
  switch (kind) {
    case Kind::barrier: break;
    case Kind::broadcast: call.output = views.borrow(output, is_root ? Access::read : Access::write, "data"); break;
    case Kind::reduce:
    case Kind::all_reduce: {
      const bool writes = is_root || kind == Kind::all_reduce;
      const Buffer data = views.borrow(input, writes && output.is_none() ? Access::update : Access::read, "data");
      call.input = data;
      if (writes) call.output = output.is_none() ? data : views.borrow(output, Access::write, "out");
      call.reduction = to_reduction(op, call.input);
      break;
    }
    case Kind::gather:
    case Kind::all_gather:
      if (is_root || kind == Kind::all_gather) call.output = views.borrow_blocks<void>(output, output_counts, "output");
      call.input = views.borrow(input, Access::read, "input");
      break;
    case Kind::scatter:
    case Kind::reduce_scatter:
      call.output = views.borrow(output, Access::write, "output");
      if (is_root || kind != Kind::scatter) call.input = views.borrow_blocks<const void>(input, input_counts, "input");
      if (kind != Kind::scatter) call.reduction = to_reduction(op, call.input);
      break;
    case Kind::all_to_all:
      call.output = views.borrow_blocks<void>(output, output_counts, "output");
      call.input = views.borrow_blocks<const void>(input, input_counts, "input");
      break;
  }
  return call;
}

Call make_scan(nb::handle data, nb::handle op, nb::handle out, nb::handle timeout, BufferViews& views) {
  const std::optional<Duration> limit = to_timeout(timeout);
  const Buffer input = views.borrow(data, out.is_none() ? Access::update : Access::read, "data");
  // An exclusive scan may leave the output as it is.
  const Buffer output = out.is_none() ? input : views.borrow(out, Access::update, "out");
  return {Kind::all_reduce, output, input, to_reduction(op, input), 0, limit};
}

std::vector<Call> make_all_reduces(nb::handle arrays, nb::handle op, nb::handle timeout, BufferViews& views) {
  if (!is_list(arrays)) throw WrongType("arrays", "a list or a tuple", arrays);
  const std::optional<Duration> limit = to_timeout(timeout);
  std::vector<Call> calls;
  if (nb::len(arrays) == 0) return calls;
  const Blocks blocks = views.borrow_blocks<void>(arrays, nb::none(), "arrays", Access::update);
  for (const Buffer& data : blocks.list) {
    calls.push_back({Kind::all_reduce, data, data, to_reduction(op, data), 0, limit});
  }
  return calls;
}

}  // namespace colligo::python
