#include "run/launch_methods.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <colligo/error.hpp>
#include <filesystem>

#include "bootstrap/scheduler_env.hpp"
#include "control/tls_stream.hpp"
#include "util/settings.hpp"

namespace colligo::cli {
namespace {

using Words = std::vector<std::string>;

constexpr std::array via_names{"fork", "ssh", "pbsdsh", "srun", "user"};

Words operator+(Words left, const Words& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

Words agent_command(Via via, int node, const std::string& invitation) {
  Words command{std::filesystem::read_symlink("/proc/self/exe"), "agent", name(via), std::to_string(node), invitation};
  // Passes LD_LIBRARY_PATH on the command line. The agent gets the environment from the launcher later, but may need
  // this variable to start at all.
  const auto libraries = settings::read("LD_LIBRARY_PATH");
  if (!libraries || (via != Via::ssh && via != Via::pbsdsh)) return command;
  return Words{"/usr/bin/env", "LD_LIBRARY_PATH=" + *libraries} + command;
}

/// One srun step that starts an agent on every host, each with all of the job's resources on its node.
LaunchCommand slurm_launch_command(const Job& job, const std::string& invitation) {
  LaunchCommand launch_command{Via::srun, {}, {}};
  Words names;
  for (const Host& host : job.hosts) {
    launch_command.nodes.push_back(static_cast<int>(names.size()));
    names.push_back(host.name);
  }
  launch_command.command = {"srun",
                            fmt::format("--nodes={}", names.size()),
                            fmt::format("--ntasks={}", names.size()),
                            "--ntasks-per-node=1",
                            "--whole",
                            "--overlap",
                            "--cpu-bind=none",
                            "--mpi=none",
                            "--export=ALL",
                            "--input=none",
                            "--kill-on-bad-exit=1"};
  if (names.size() != bootstrap::slurm_hosts("SLURM_JOB_NODELIST").size()) {
    launch_command.command.push_back(fmt::format("--nodelist={}", fmt::join(names, ",")));
  }
  // Hides the job's per-task variables from srun, and restores them for the agents. With the first three, srun
  // would give each agent only one task's CPUs. The others it refuses together with --ntasks-per-node.
  Words hide;
  Words restore;
  for (const char* variable : {"SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_CPUS_PER_GPU",
                               "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES"}) {
    const auto value = settings::read(variable);
    if (!value) continue;
    hide.insert(hide.end(), {"-u", variable});
    restore.push_back(fmt::format("{}={}", variable, *value));
  }
  if (const Words env{"/usr/bin/env"}; !hide.empty())
    launch_command.command = env + hide + launch_command.command + env + restore;
  launch_command.command = launch_command.command + agent_command(Via::srun, 0, invitation);
  return launch_command;
}

}  // namespace

const char* name(Via via) { return via_names.at(static_cast<std::size_t>(via)); }

Via via_named(const std::string& word) {
  const auto place = std::ranges::find(via_names, word);
  if (place == via_names.end()) throw InvalidArgument(fmt::format("there is no way to start hosts named \"{}\"", word));
  return static_cast<Via>(place - via_names.begin());
}

std::string shell_text(const Words& words) {
  const auto plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("_-+=.,:/@%").find(static_cast<char>(letter)) != std::string::npos;
  };
  Words quoted;
  for (const std::string& word : words) {
    std::string text;
    for (const char letter : word) text += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
    quoted.push_back(!word.empty() && std::ranges::all_of(word, plain) ? word : fmt::format("'{}'", text));
  }
  return fmt::format("{}", fmt::join(quoted, " "));
}

std::vector<LaunchCommand> launch_commands_for(const Job& job, const std::string& invitation) {
  if (!job.hosts.empty() && job.hosts.front().via == Via::srun) return {slurm_launch_command(job, invitation)};
  std::vector<LaunchCommand> launch_commands;
  for (int node = 0; node < std::ssize(job.hosts); ++node) {
    const Host& host = job.hosts[node];
    if (host.via == Via::user) continue;
    Words command = agent_command(host.via, node, invitation);
    if (host.via == Via::ssh) {
      command = {"ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=60", host.name, "exec " + shell_text(command)};
    } else if (host.via == Via::pbsdsh) {
      command = Words{"pbsdsh", "-n", std::to_string(host.pbs_index), "--"} + command;
    }
    launch_commands.push_back({host.via, {node}, std::move(command)});
  }
  return launch_commands;
}

std::string pbs_pass(const std::string& invitation) {
  const auto cookie = settings::read("PBS_JOBCOOKIE");
  if (!cookie) throw InvalidArgument("PBS_JOBCOOKIE is not set, so pbsdsh cannot be used: try --via ssh");
  return control::derive_token(*cookie, "lobby " + invitation);
}

}  // namespace colligo::cli
