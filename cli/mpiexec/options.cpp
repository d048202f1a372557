#include "mpiexec/options.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <set>

#include "bootstrap/entries.hpp"
#include "run/plan.hpp"

namespace colligo::cli {

const char* const mpiexec_help = R"(After the options: PROGRAM [ARGUMENTS...] [: -n N PROGRAM [ARGUMENTS...]]...

It takes the options of `colligo run`, and these, with one dash or two:
  -ppn, -perhost, -N, -npernode N   How many ranks on each host
  -host, -H LIST                    Hosts
  -f, -machinefile FILE             A file of hosts
  -genv NAME VALUE, -x NAME[=VALUE] Set a variable for all ranks
  -env NAME VALUE                   Set a variable for one program's ranks
  -wdir FOLDER                      Run the ranks in this folder
  -bind-to none|core                Whether to bind ranks to cores
  -l, -prepend-rank, -tag-output    Start each line of output with its rank
  -genvall, -envall, -oversubscribe, -allow-run-as-root
                                    Accepted, as this is always so)";

namespace {

using Option = CommandLine::Option;

/// mpiexec's names for the options of `colligo run`.
const std::map<std::string, std::string> run_names{{"--ppn", "--nproc-per-node"},
                                                   {"--perhost", "--nproc-per-node"},
                                                   {"-N", "--nproc-per-node"},
                                                   {"--npernode", "--nproc-per-node"},
                                                   {"--host", "--hosts"},
                                                   {"-H", "--hosts"},
                                                   {"-f", "--hostfile"},
                                                   {"--machinefile", "--hostfile"},
                                                   {"-l", "--tag"},
                                                   {"--prepend-rank", "--tag"},
                                                   {"--tag-output", "--tag"}};

const std::set<std::string> always_so{"--genvall", "--envall", "--oversubscribe", "--allow-run-as-root"};

Option as_for_run(Option option) {
  if (const auto known = run_names.find(option.name); known != run_names.end()) option.name = known->second;
  return option;
}

bool mpiexec_needs_value(const Option& option) {
  if (option.name == "--env" || option.name == "--genv") {  // "NAME VALUE" or "NAME=VALUE".
    return option.values.empty() || (option.values.size() == 1 && option.values[0].find('=') == std::string::npos);
  }
  return option.values.empty() && (option.name == "-x" || option.name == "--wdir" || option.name == "--bind-to");
}

/// Does nothing for "-x NAME", because the ranks get the whole environment anyway.
void set_variable(const Option& option, Environment& environment) {
  const std::string& text = option.values.front();
  const std::size_t equals = text.find('=');
  if (equals == 0) throw InvalidArgument(fmt::format("{} needs a variable's name, not {:?}", option.name, text));
  if (option.values.size() == 2) environment[text] = option.values.back();
  if (equals != std::string::npos) environment[text.substr(0, equals)] = text.substr(equals + 1);
}

int rank_count(const std::string& text) {
  const int count = bootstrap::parse_integer<int>(text).value_or(0);
  if (count >= 1 && count <= max_ranks) return count;
  throw InvalidArgument(fmt::format("-n: {:?} is not a whole number from 1 to {}", text, max_ranks));
}

}  // namespace

MpiexecOptions read_mpiexec_options(std::span<const std::string> words, const NeedsValue& run_needs_value) {
  const auto needs_value = [&](const Option& option) {
    return mpiexec_needs_value(option) || run_needs_value(as_for_run(option));
  };
  const bool several = std::ranges::count(words, ":") > 0;
  MpiexecOptions result;
  Environment for_all;
  int ranks = 0;
  for (auto begin = words.begin();; ++begin) {
    const auto end = std::find(begin, words.end(), ":");
    const CommandLine line = split_command_line({begin, end}, needs_value);
    Program program{line.program, ranks};
    for (const Option& given : line.options) {
      const Option option = as_for_run(given);
      if (option.name == "--ranks" && several) {
        ranks = program.first_rank + rank_count(option.values[0]);
      } else if (option.name == "--env") {
        set_variable(option, program.environment);
      } else if (!result.programs.empty()) {
        throw InvalidArgument(fmt::format("{} applies to the whole job: give it before the first program", given.name));
      } else if (option.name == "--genv" || option.name == "-x") {
        set_variable(option, for_all);
      } else if (option.name == "--wdir") {
        result.folder = option.values[0];
      } else if (option.name == "--bind-to") {
        if (option.values[0] == "none") result.run_options.push_back({"--no-bind", {}});
        if (option.values[0] == "none" || option.values[0] == "core") continue;
        throw InvalidArgument(fmt::format("--bind-to takes none or core, not {:?}; see --cpu-bind", option.values[0]));
      } else if (!always_so.contains(option.name)) {
        result.run_options.push_back(option);
      }
    }
    if (several && ranks == program.first_rank) throw InvalidArgument("with \":\", each program needs its own -n");
    program.environment.insert(for_all.begin(), for_all.end());
    result.programs.push_back(std::move(program));
    if ((begin = end) == words.end()) break;
  }
  if (several) result.run_options.push_back({"--ranks", {std::to_string(ranks)}});
  return result;
}

}  // namespace colligo::cli
