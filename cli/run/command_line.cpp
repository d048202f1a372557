#include "run/command_line.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <colligo/error.hpp>

namespace colligo::cli {
namespace {

CommandLine::Option read_option(const std::string& word) {
  const std::size_t equals = word.find('=');
  CommandLine::Option option{word.substr(0, equals), {}};
  if (equals != std::string::npos) option.values.push_back(word.substr(equals + 1));
  std::string& name = option.name;
  std::ranges::replace(name, '_', '-');
  if (name.size() > 2 && name.starts_with("-n") && std::isdigit(static_cast<unsigned char>(name[2])) != 0) {
    return {"--ranks", {word.substr(2)}};
  }
  if (name == "-np" || name == "--np" || name == "-n") {
    name = "--ranks";
  } else if (name.size() > 2 && name[1] != '-') {
    name.insert(0, "-");
  }
  return option;
}

}  // namespace

std::string CommandLine::Option::word() const {
  return values.empty() ? name : fmt::format("{}={}", name, values.front());
}

CommandLine split_command_line(std::span<const std::string> words, const NeedsValue& needs_value) {
  CommandLine line;
  auto next = words.begin();
  while (next != words.end() && next->starts_with('-') && *next != "--") {
    CommandLine::Option& option = line.options.emplace_back(read_option(*next++));
    while (needs_value(option) && next != words.end()) option.values.push_back(*next++);
    // An empty value comes from a shell variable that is not set. The parser would take it for no option.
    if (needs_value(option) || (!option.values.empty() && option.values.front().empty())) {
      throw InvalidArgument(fmt::format("{} needs a value", option.name));
    }
  }
  line.program.assign(next + (next != words.end() && *next == "--" ? 1 : 0), words.end());
  return line;
}

}  // namespace colligo::cli
