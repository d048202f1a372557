// For bindings to interpreted languages. A C++ program has no need of this.
#pragma once

#include <colligo/common.hpp>
#include <string_view>

namespace colligo {

/// Says which script this process runs, given its name without a folder and its source text. If only a port identifies
/// the job, `init` refuses ranks that run different programs. Without this call it would compare only the interpreters'
/// executables.
COLLIGO_API void set_program(std::string_view name, std::string_view source);

}  // namespace colligo
