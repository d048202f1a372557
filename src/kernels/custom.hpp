#pragma once

#include "kernels/reduce.hpp"

namespace colligo::kernels {

/// `reduce` with the caller's function, which only ever sees elements that are properly aligned.
void reduce_custom(const Reduction::Function& function, const Operands& operands);

}  // namespace colligo::kernels
