#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <colligo/common.hpp>
#include <colligo/error.hpp>
#include <sstream>

#include "bench/bench.hpp"
#include "bootstrap/entries.hpp"
#include "doctor/doctor.hpp"
#include "mpiexec/library.hpp"
#include "mpiexec/options.hpp"
#include "run/agent.hpp"
#include "run/command_line.hpp"
#include "run/guard.hpp"
#include "run/launch_methods.hpp"
#include "run/plan.hpp"
#include "status/status.hpp"
#include "trace/trace.hpp"
#include "util/descriptor.hpp"
#include "util/printable.hpp"
#include "util/settings.hpp"

namespace colligo::cli {
namespace {

constexpr int usage_error = 2;

/// Accepts a decimal number from `least` to `most`. CLI11 by itself reads "010" as octal, and "" as no option.
CLI::Validator decimal(int least, int most) {
  const auto convert = [=](std::string& text) {
    const auto number = bootstrap::parse_integer<int>(CLI::detail::trim_copy(text));
    if (!number || *number < least || *number > most) {
      return fmt::format("{:?} is not a whole number from {} to {}", text, least, most);
    }
    text = std::to_string(*number);
    return std::string();
  };
  return {convert, fmt::format("{} to {}", least, most)};
}

std::string check_backend_name(const std::string& text) {
  const auto plain = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_' || letter == '-'; };
  return !text.empty() && std::ranges::all_of(text, plain) ? "" : fmt::format("{:?} is not a backend's name", text);
}

/// `colligo run`, and `colligo mpiexec`, whose options are translated into its own.
class RunCommand {
 public:
  explicit RunCommand(CLI::App& app)
      : command_(app.add_subcommand("run", "Start a program's ranks, on this host or on several")) {
    command_->footer("After the options: [--] PROGRAM [ARGUMENTS...]");
    app.add_subcommand("mpiexec", "Run a program that was built for MPICH, on Colligo")->footer(mpiexec_help);
    command_->add_option("-n,--ranks", plan_.ranks, "How many ranks in all; by itself, on this host")
        ->transform(decimal(1, max_ranks));
    command_
        ->add_option("--nproc-per-node", plan_.ranks_per_host,
                     "How many ranks on each host; by itself, of the PBS or Slurm allocation")
        ->transform(decimal(1, max_host_ranks));
    CLI::Option* hosts = command_->add_option("--hosts", plan_.hosts, "Hosts, such as a,b or a:4,b:2 or node[01-16]");
    command_->add_option("--hostfile", plan_.hostfile, "A file of hosts, each with an optional slots=N")
        ->excludes(hosts);
    command_->add_option("--via", plan_.via, "How to reach the hosts")->check(CLI::IsMember({"ssh", "pbsdsh", "srun"}));
    command_->add_option("--nnodes", plan_.nodes, "How many copies of this command there are, one on each host")
        ->transform(decimal(1, max_ranks));
    command_->add_option("--node-rank", plan_.node, "Which copy this is")->transform(decimal(0, max_ranks - 1));
    command_->add_option("--master", plan_.master, "HOST[:PORT] of the first copy");
    command_->add_flag("--dry-run", dry_run_, "Print the plan, and start nothing");
    command_->add_flag("--tag", job_.tag, "Start each line of output with its rank");
    CLI::Option* no_bind = command_->add_flag("--no-bind", no_bind_, "Do not bind ranks to cores");
    command_->add_option("--cpu-bind", plan_.cpu_bind, "Each local rank's CPUs, such as list:0-3,8:4-7,9")
        ->excludes(no_bind);
    command_->add_option("--on-failure", on_failure_, "When a rank fails: stop the others, continue, or restart it")
        ->check(CLI::IsMember({"stop", "continue", "restart"}))
        ->capture_default_str();
    command_->add_option("--max-restarts", max_restarts_, "How often each rank may be restarted; 3 unless told")
        ->transform(decimal(0, 10'000));
    command_->add_option("--grace", grace_, "Seconds that the others may run on after a rank fails")
        ->check(CLI::Range(0.0, 1e6))
        ->capture_default_str();
    command_->add_option("--replace", replace_, "Torch backends for Colligo to stand in for, with commas")
        ->delimiter(',')
        ->allow_extra_args(false)
        ->check(check_backend_name);
  }

  /// Moves the program and its arguments to `job_`, so that CLI11 does not parse them as options. Returns the words
  /// that are left for CLI11.
  std::vector<std::string> take_program(const std::vector<std::string>& words) {
    const NeedsValue needs_value = [&](const CommandLine::Option& given) {
      const CLI::Option* option = command_->get_option_no_throw(given.name);
      return given.values.empty() && option != nullptr && option->get_items_expected_min() > 0;
    };
    name_ = words.empty() ? "" : words.front();
    std::vector<CommandLine::Option> options;
    if (name_ == "run") {
      CommandLine line = split_command_line(std::span(words).subspan(1), needs_value);
      job_.programs = {{std::move(line.program)}};
      options = std::move(line.options);
    } else if (name_ == "mpiexec") {
      MpiexecOptions mpiexec = read_mpiexec_options(std::span(words).subspan(1), needs_value);
      job_.programs = std::move(mpiexec.programs);
      options = std::move(mpiexec.run_options);
      folder_ = std::move(mpiexec.folder);
      plan_.use_allocation = true;
    } else {
      return words;
    }
    std::vector<std::string> left{"run"};
    for (const CommandLine::Option& option : options) {
      if (option.name == "-h" || option.name == "--help") return {name_, option.name};
      left.push_back(option.word());
    }
    return left;
  }

  int operator()() {
    for (Program& program : job_.programs) {
      if (program.command.empty()) {
        throw InvalidArgument(fmt::format("{0} needs a program: colligo {0} -n N [--] PROGRAM [ARGUMENTS...]", name_));
      }
      if (name_ == "mpiexec") substitute_mpi_library(program);
    }
    if (!(grace_ >= 0)) throw InvalidArgument("--grace must be a number of seconds");
    if (on_failure_ == "restart") {
      job_.on_failure = OnFailure::restart;
      job_.max_restarts = max_restarts_.value_or(3);
    } else if (max_restarts_) {
      throw InvalidArgument("--max-restarts needs --on-failure restart");
    } else if (on_failure_ == "continue") {
      job_.on_failure = OnFailure::go_on;
    }
    job_.bind = !no_bind_;
    job_.grace = std::chrono::duration_cast<Duration>(std::chrono::duration<double>(grace_));
    if (!replace_.empty()) job_.environment[settings::replace] = fmt::format("{}", fmt::join(replace_, ","));
    plan(plan_, job_);
    if (folder_) checked(chdir(folder_->c_str()), fmt::format("enter the folder {}", *folder_));
    if (!dry_run_) return run_job(job_);
    std::cout << describe(job_);
    return 0;
  }

 private:
  CLI::App* command_;
  std::string name_;
  Job job_;
  std::optional<std::string> folder_;
  PlanOptions plan_;
  bool no_bind_ = false;
  bool dry_run_ = false;
  std::string on_failure_ = "stop";
  std::optional<int> max_restarts_;
  double grace_ = std::chrono::duration<double>(job_.grace).count();
  std::vector<std::string> replace_;
};

void add_bench_command(CLI::App& app, BenchOptions& options) {
  CLI::App* command = app.add_subcommand("bench", "Check and time collectives and messages");
  command->add_option("-n,--ranks", options.ranks, "How many ranks to start; without it, joins the launcher's job")
      ->transform(decimal(1, max_host_ranks));
  const auto add_list = [&](const char* flag, std::vector<std::string>& words, const char* help) {
    command->add_option(flag, words, help)
        ->delimiter(',')
        ->capture_default_str()
        ->transform([](const std::string& word) { return CLI::detail::trim_copy(word); });
  };
  add_list("--op", options.ops,
           "With commas: collectives, all (of those), ping_pong, exchange, stream, halo, all_reduce_async");
  add_list("--sizes", options.sizes, "Bytes of the whole vector or of a message, with commas");
  command->add_option("--dtype", options.dtype, "The elements' type")->capture_default_str();
  command->add_flag("--json", options.json, "Print JSON instead of a table");
  command->add_flag("--shared", options.shared, "Take the buffers from Group::allocate");
  command->add_flag("--placement-invariant", options.placement_invariant, "Reduce along one tree over all ranks");
}

void add_status_command(CLI::App& app, StatusOptions& options) {
  CLI::App* command = app.add_subcommand("status", "List your running jobs, or show where each rank of one is");
  command->add_option("job", options.job, "The start of a job's name, or the pid of one of its ranks");
  command->add_flag("--watch", options.watch, "Show it anew every second");
  command->add_flag("--json", options.json, "Print JSON instead of tables");
}

void add_trace_command(CLI::App& app, TraceOptions& options) {
  CLI::App* command = app.add_subcommand("trace", "Merge a job's timelines, and say which rank made the others wait");
  command->add_option("folder", options.folder, "What COLLIGO_TRACE was set to")->required();
  command->add_option("-o,--output", options.output, "The file for Perfetto; by default trace.json in the folder");
}

void add_doctor_command(CLI::App& app, DoctorOptions& options) {
  CLI::App* command = app.add_subcommand("doctor", "Check this host, or each rank under a launcher");
  command->add_option("--torch", options.torch)->group("");
  command->add_option("--torch-remedy", options.torch_remedy)->group("");
  command->add_flag("--trial", options.trial)->group("");
}

int dispatch(int argc, char** argv) {
  // Not for users: this is what `run` starts on each host.
  if (argc == 5 && argv[1] == std::string_view("agent"))
    return run_agent(via_named(argv[2]), std::stoi(argv[3]), argv[4]);
  CLI::App app("Collective communication for C++, Python and PyTorch", "colligo");
  app.set_version_flag("--version", fmt::format("colligo {}", version()));
  app.require_subcommand(0, 1);
  RunCommand run(app);
  BenchOptions bench_options;
  add_bench_command(app, bench_options);
  StatusOptions status_options;
  add_status_command(app, status_options);
  TraceOptions trace_options;
  add_trace_command(app, trace_options);
  DoctorOptions doctor_options;
  add_doctor_command(app, doctor_options);
  try {
    std::vector<std::string> words = run.take_program({argv + 1, argv + argc});
    std::ranges::reverse(words);  // As CLI11 takes them.
    app.parse(words);
  } catch (const CLI::ParseError& error) {
    std::ostringstream complaint;
    const int status = app.exit(error, std::cout, complaint);
    std::cerr << printable_lines(complaint.str());
    return status == 0 ? 0 : usage_error;
  }
  if (app.got_subcommand("run")) return run();
  if (app.got_subcommand("bench")) return bench(bench_options);
  if (app.got_subcommand("status")) return status(status_options);
  if (app.got_subcommand("trace")) return merge_traces(trace_options);
  if (app.got_subcommand("doctor")) return doctor(doctor_options);
  std::cerr << app.help();
  return usage_error;
}

}  // namespace
}  // namespace colligo::cli

int main(int argc, char** argv) {
  try {
    return colligo::cli::dispatch(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << fmt::format("colligo: {}\n", colligo::printable_lines(error.what()));
    return colligo::cli::status_for(error);
  }
}
