#pragma once

#include <string>

namespace colligo::bootstrap {

/// The name of this process's executable, or of the script given to `set_program`, with a digest of its contents. It
/// is the same for copies of one program, whatever their folders and arguments.
std::string program_identity();

}  // namespace colligo::bootstrap
