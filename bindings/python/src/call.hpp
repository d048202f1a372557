// One collective's Python arguments as a `Call`.
#pragma once

#include <colligo/call.hpp>
#include <colligo/group.hpp>
#include <string>
#include <vector>

#include "buffer_views.hpp"

namespace colligo::python {

/// A `colligo.Reduction`: an operation with a factor or a function.
struct PreparedReduction {
  Reduction reduction;
  std::string dtype{};  ///< The name of the type that a custom function expects. Empty for `premul_sum`.

  /// `combine(left, right)` takes and returns bytes.
  static PreparedReduction custom(nb::handle combine, std::size_t element_size, std::string dtype, std::string name);
};

/// A collective's arguments, unconverted. A wrong type thus fails in `make_call` and not in nanobind, and the call can
/// still use up a sequence number.
struct Arguments {
  Kind kind;
  nb::handle output, input, op, root, timeout, output_counts, input_counts;
};

/// Throws InvalidArgument if an argument cannot be used. Ignores arguments that this rank does not need.
Call make_call(const Arguments& arguments, const Group& group, BufferViews& views);

/// The buffers, op and timeout of a scan, as those of an all_reduce.
Call make_scan(nb::handle data, nb::handle op, nb::handle out, nb::handle timeout, BufferViews& views);

/// An all_reduce in place for each of a list of arrays.
std::vector<Call> make_all_reduces(nb::handle arrays, nb::handle op, nb::handle timeout, BufferViews& views);

}  // namespace colligo::python
