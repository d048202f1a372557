// One collective's Python arguments as a `Call`.
#pragma once

#include <colligo/call.hpp>
#include <colligo/group.hpp>
#include <string>
#include <vector>

#include "buffer_views.hpp"

namespace colligo::python {

/// A reduction that is more than a name.
struct PreparedReduction {
  Reduction reduction;
  std::string dtype{};  ///< What a function takes its operands to be made of.

  /// `combine(left, right)` takes and returns bytes.
  static PreparedReduction custom(nb::handle combine, std::size_t element_size, std::string dtype, std::string name);
};

/// Untyped, so that a wrong one reaches `make_call` and its call still uses up a sequence number.
struct Arguments {
  Kind kind;
  nb::handle output, input, op, root, timeout, output_counts, input_counts;
};

/// Throws InvalidArgument if an argument cannot be used. What this rank has no use for is not looked at.
Call make_call(const Arguments& arguments, const Group& group, BufferViews& views);

/// An all_reduce in place for each of a list of arrays.
std::vector<Call> make_all_reduces(nb::handle arrays, nb::handle op, nb::handle timeout, BufferViews& views);

}  // namespace colligo::python
