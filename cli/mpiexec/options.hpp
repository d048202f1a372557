// Translates the command line of MPICH's or Open MPI's mpiexec into that of `colligo run`.
#pragma once

#include <optional>

#include "run/command_line.hpp"
#include "run/job.hpp"

namespace colligo::cli {

struct MpiexecOptions {
  std::vector<CommandLine::Option> run_options;
  std::vector<Program> programs;  ///< Each with all the variables that options set for it.
  std::optional<std::string> folder;
};

/// The text of `colligo mpiexec --help`.
extern const char* const mpiexec_help;

/// `run_needs_value` describes the options of `colligo run`, which pass through. Throws InvalidArgument.
MpiexecOptions read_mpiexec_options(std::span<const std::string> words, const NeedsValue& run_needs_value);

}  // namespace colligo::cli
