#include "doctor/doctor.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <colligo/colligo.hpp>
#include <csignal>
#include <filesystem>

#include "bootstrap/launchers.hpp"
#include "run/processes.hpp"
#include "util/descriptor.hpp"
#include "util/printable.hpp"
#include "util/settings.hpp"
#include "util/spelling.hpp"

namespace colligo::cli {
namespace {

constexpr std::chrono::seconds patience(60);  // The trial's timeout, in place of the usual half hour.
constexpr const char* topic = "collective";

/// Runs the trial: an all_reduce of a short and a long vector, which use different algorithms. Returns a summary, or
/// throws.
std::string make_trial() {
  const Group world = init({.timeout = settings::read_seconds(settings::timeout, patience)});
  const std::int64_t ranks = world.size();
  for (const std::int64_t count : {4, 1 << 17}) {
    std::vector<std::int64_t> values(count);
    for (std::int64_t i = 0; i < count; ++i) values[i] = i + world.rank() * (i + 1);
    world.all_reduce(values);
    for (std::int64_t i = 0; i < count; ++i) {
      if (values[i] == ranks * i + ranks * (ranks - 1) / 2 * (i + 1)) continue;
      world.abort(fmt::format("element {} of {} has the wrong sum", i, count));
      break;
    }
  }
  world.barrier();
  return fmt::format("all_reduce of 32 B and 1 MiB is right on {} ranks {}", ranks,
                     world.on_one_host() ? "of this host" : "of several hosts");
}

/// Runs `command`, and returns its status from waitpid and all that it wrote.
std::pair<int, std::string> capture(std::vector<std::string> command) {
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "make a pipe");
  const Descriptor reading(ends[0]);
  Descriptor writing(ends[1]);
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t streams;
  posix_spawn_file_actions_init(&streams);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO})
    posix_spawn_file_actions_adddup2(&streams, writing.get(), stream);
  posix_spawn_file_actions_addopen(&streams, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  std::signal(SIGCHLD, SIG_DFL);  // If SIGCHLD were ignored, waitpid could not get the child's status.
  pid_t child = 0;
  errno = posix_spawn(&child, arguments[0], &streams, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&streams);
  if (errno != 0) throw_errno("start the ranks");
  writing = Descriptor();

  std::string output;
  std::array<char, 4096> piece{};
  for (ssize_t got = 0; (got = read(reading.get(), piece.data(), piece.size())) > 0;) output.append(piece.data(), got);
  while (output.ends_with('\n')) output.pop_back();
  int status = 0;
  checked(waitpid(child, &status, 0), "wait for the ranks");
  return {status, output};
}

Finding trial_on_new_ranks() {
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  const auto [status, output] = capture({self, "run", "-n", "2", self, "doctor", "--trial"});
  if (status == 0) return {topic, output};
  return {topic, fmt::format("`colligo run -n 2` {}:\n{}", describe_end(status), output),
          "mend what is wrong above; a sandbox must allow loopback, Unix sockets, threads and memfd_create"};
}

Finding trial_in_job() {
  try {
    return {topic, make_trial()};
  } catch (const Error& error) {
    return {topic, error.what(),
            "start the doctor on every rank; between hosts, open the firewall or set COLLIGO_INTERFACE; "
            "outside a job, unset the launcher's variables"};
  }
}

std::string describe(const bootstrap::Launch& launch) {
  const auto known = [](std::optional<int> number) { return number ? std::to_string(*number) : "unknown"; };
  if (!launch.rank && !launch.size) return "none, so init gives rank 0 of 1; `colligo run -n N` starts more";
  return fmt::format("{}: rank {}, size {}", launch.launcher.empty() ? "variables set by hand" : launch.launcher,
                     known(launch.rank), known(launch.size));
}

void print(const Finding& finding, const std::string& prefix) {
  constexpr int margin = 18;
  std::string text;
  for (const char letter : finding.remedy.empty() ? finding.text : finding.text + "\nto mend it: " + finding.remedy) {
    text += letter == '\n' ? fmt::format("\n{}{:{}}", prefix, "", margin) : std::string(1, letter);
  }
  fmt::print("{}{:<6}{:<12}{}\n", prefix, finding.remedy.empty() ? "" : "WRONG", finding.topic, printable_lines(text));
  std::fflush(stdout);
}

}  // namespace

int doctor(const DoctorOptions& options) {
  if (options.trial) {
    const std::string result = make_trial();
    if (settings::read("RANK") == "0") fmt::print("{}\n", result);
    return 0;
  }

  std::vector<Finding> findings{{"version", std::string(version())}};
  bootstrap::Launch launch;
  try {
    launch = bootstrap::find_launch();
    findings.push_back({"launcher", describe(launch)});
  } catch (const Error& error) {
    findings.push_back({"launcher", error.what(), "correct that variable, or unset it"});
  }
  std::ranges::move(examine_host(), std::back_inserter(findings));
  findings.push_back({"torch", options.torch, options.torch_remedy});

  // In a job, rank 0 prints the whole report, and the other ranks print only their problems.
  const bool prints_all = launch.rank.value_or(0) == 0;
  int wrong = 0;
  const auto report = [&](const Finding& finding) {
    wrong += finding.remedy.empty() ? 0 : 1;
    if (prints_all || !finding.remedy.empty())
      print(finding, prints_all ? "" : fmt::format("[{}] ", launch.rank.value_or(0)));
  };
  std::ranges::for_each(findings, report);

  // Unsets variables that would make the trial write a trace, or warn again about a misspelling.
  unsetenv(settings::trace);
  for (const settings::Misspelling& misspelling : settings::misspellings()) unsetenv(misspelling.name.c_str());
  report((launch.rank || launch.size) && launch.size != 1 ? trial_in_job() : trial_on_new_ranks());

  if (prints_all)
    fmt::print("{}\n", wrong == 0   ? "Nothing is wrong."
                       : wrong == 1 ? "1 thing is wrong."
                                    : fmt::format("{} things are wrong.", wrong));
  return wrong == 0 ? 0 : 1;
}

}  // namespace colligo::cli
