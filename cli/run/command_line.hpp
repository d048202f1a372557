// Splits a launcher's command line into its own options and the program that follows them.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

namespace colligo::cli {

struct CommandLine {
  struct Option {
    std::string name;
    std::vector<std::string> values;

    /// "NAME" or "NAME=VALUE", for an option with at most one value.
    std::string word() const;
  };

  std::vector<Option> options;
  std::vector<std::string> program;  ///< With its arguments.
};

/// Whether the next word is one more value of `option`.
using NeedsValue = std::function<bool(const CommandLine::Option& option)>;

/// The options end at "--", or at the first word that is neither an option nor its value. They may be spelt as for
/// torchrun or mpirun: with underscores, or long with one dash. Their names are returned as `colligo run` spells them.
/// Throws InvalidArgument if a value is missing or empty.
CommandLine split_command_line(std::span<const std::string> words, const NeedsValue& needs_value);

}  // namespace colligo::cli
