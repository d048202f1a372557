// For bindings to interpreted languages. A C++ program has no need of this.
#pragma once

#include <colligo/common.hpp>
#include <string_view>

namespace colligo {

/// Says which script this process runs, given its name without a folder and its source text. Where only a port tells
/// jobs apart, `init` refuses ranks that run different programs, and would otherwise compare only the interpreters.
COLLIGO_API void set_program(std::string_view name, std::string_view source);

}  // namespace colligo
