#include "run/agent.hpp"

#include <fmt/core.h>

#include <iostream>
#include <mutex>

#include "bootstrap/backoff.hpp"
#include "bootstrap/socket_store.hpp"
#include "control/connector.hpp"
#include "run/input_forwarder.hpp"
#include "run/launch_methods.hpp"
#include "run/local_ranks.hpp"
#include "run/processes.hpp"
#include "run/protocol.hpp"
#include "util/process.hpp"
#include "util/settings.hpp"

namespace colligo::cli {
namespace {

using control::Endpoint;
using Type = ControlMessage::Type;

/// What an agent reads from the bootstrap store, or derives from that.
struct AgentConfig {
  LaunchSpec spec;
  Endpoint launcher;
  std::string token;

  AgentConfig(const std::shared_ptr<Store>& bootstrap_store, const std::string& bootstrap_token)
      : spec(LaunchSpec::read(bootstrap_store->get(launch_spec_key, settings::default_timeout()))),
        launcher(bootstrap::launchers_tcp_address(bootstrap_store->address(), "").endpoints.front()),
        token(spec.token(bootstrap_token)) {}
};

/// Copies the launcher's environment into this process, except for variables that describe a host or a login session.
void adopt(const Environment& environment) {
  constexpr std::array per_peer{"HOST=",        "HOSTNAME=",    "DISPLAY=",         "XAUTHORITY=",     "KRB5CCNAME=",
                                "SSH_",         "XDG_SESSION_", "XDG_RUNTIME_DIR=", "PBS_NODENUM=",    "PBS_VNODENUM=",
                                "PBS_TASKNUM=", "PBS_MOMPORT=", "SLURM_NODEID=",    "SLURMD_NODENAME="};
  // These are not overwritten: if a scheduler has set them here, they say which of this host's devices the job may use.
  constexpr std::array allotted{"CUDA_VISIBLE_DEVICES=", "ROCR_VISIBLE_DEVICES=", "ZE_AFFINITY_MASK="};
  for (const auto& [name, value] : environment) {
    const auto matches = [entry = name + '='](const char* start) { return entry.starts_with(start); };
    if (std::ranges::any_of(per_peer, matches)) continue;
    setenv(name.c_str(), value.c_str(), std::ranges::any_of(allotted, matches) ? 0 : 1);
  }
}

int slurm_node(const Job& job) {
  const std::string name = settings::read("SLURMD_NODENAME").value_or("");
  const auto host = std::ranges::find(job.hosts, name, &Host::name);
  if (host == job.hosts.end()) throw Error(fmt::format("srun chose the node \"{}\", which is not the job's", name));
  return static_cast<int>(host - job.hosts.begin());
}

class Agent {
 public:
  Agent(const Job& job, const AgentConfig& config, Via via, int node, int nodes, const Signals& signals)
      : job_(job),
        config_(config),
        copy_(via == Via::user),
        signals_(signals),
        spawner_(signals),
        forwarder_(copy_ ? own_terminals() : config.spec.terminals) {
    assignment_.node = node;
    assignment_.nodes = nodes;
    assignment_.token = config.token;
    assignment_.run_id = config.spec.run_id;
    if (node == 0) master_port_ = reserve_port(Endpoint::anywhere(0));
    for (int stream = 0; stream <= STDERR_FILENO; ++stream) {
      if (is_carried(stream, node, via)) streams_[stream] = connect(stream);
    }
    control_ = ControlConnection(connect(AgentHello::control));
    control_.watch();
  }

  [[noreturn]] void run() {
    while (!status_) {
      handle_next_signal();
      if (!status_ && control_.loss()) abandon(*control_.loss());
    }
    if (!started_) _exit(copy_ ? status_.value_or(1) : 0);
    if (local_ranks_) local_ranks_->dismiss(0);
    forwarder_.finish();
    while (!forwarder_.done() && !skip_output_ && (copy_ || !control_.loss())) handle_next_signal();
    if (copy_) _exit(status_ == 0 && forwarder_.failed() ? 1 : status_.value_or(1));
    // Stays until the launcher has read the output and disconnects. If this process exited now, the kernel could drop
    // the data that is still unsent.
    while (!control_.loss() && !skip_output_) handle_next_signal();
    _exit(0);
  }

 private:
  control::Socket connect(int stream) const {
    const Endpoint place = config_.launcher.at_port(config_.spec.control_port);
    const int port = master_port_ ? Endpoint::bound_to(master_port_).port() : 0;
    const AgentHello hello{stream, assignment_.node, assignment_.nodes, job_.ranks, port, host_name()};
    const auto retry = [backoff = bootstrap::Backoff()](const control::Connector::Route& route) {
      using Outcome = control::ClientHandshake::Outcome;
      return route.error == Outcome::closed || route.error == Outcome::evicted ? std::optional(backoff.next())
                                                                               : std::nullopt;
    };
    control::Strand strand;
    const std::lock_guard lock(strand);
    control::Connector connector(strand, {.handshake_config = control_handshake(assignment_.token),
                                          .note = hello.write(),
                                          .connect_limit = std::chrono::minutes(1),
                                          .retry = retry});
    connector.add(place);
    strand.wait(Deadline(std::chrono::minutes(5)), [&] { return connector.done(); });
    if (auto* const route = connector.connected()) return std::move(route->socket);
    const std::error_code error = connector.routes().front().error;
    throw Error(fmt::format("cannot connect from host {} to the launcher at {}: {}", host_name(), place.text(),
                            error ? error.message() : "no answer"));
  }

  void handle_next_signal() {
    const siginfo_t info = signals_.next(Deadline(Duration::max()));
    if (info.si_signo == SIGIO) {
      while (const auto message = control_.receive()) handle(*message);
    } else if (is_stop(info.si_signo)) {
      stop(info.si_signo);
    } else if (local_ranks_ && info.si_signo == SIGCHLD) {
      for (const RankExit& rank_exit : local_ranks_->collect(info.si_pid)) {
        control_.send(
            {Type::rank_exit, {rank_exit.rank, rank_exit.pid, rank_exit.status, rank_exit.secondary_failure}});
      }
    } else if (local_ranks_) {
      local_ranks_->signal(info.si_signo);
    }
  }

  void handle(const ControlMessage& message) {
    const auto& [type, numbers, text] = message;
    if (type == Type::start) {
      assignment_.first_rank = numbers[0];
      assignment_.size = numbers[1];
      assignment_.master_port = numbers[2];
      assignment_.master_address = text;
      start();
    } else if (type == Type::signal && local_ranks_) {
      local_ranks_->signal(numbers[0]);
    } else if (type == Type::replace && local_ranks_) {
      local_ranks_->replace(numbers[0], numbers[1]);
    } else if (type == Type::check_stalled && local_ranks_) {
      control_.send({Type::stalled, {local_ranks_->stalled(numbers[0] != 0)}});
    } else if (type == Type::kill_stalled && local_ranks_) {
      local_ranks_->kill_stalled(numbers[0] != 0);
    } else if (type == Type::print && copy_) {
      say(text);
    } else if (type == Type::end) {
      status_ = numbers[0];
    }
  }

  void start() {
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) forwarder_.redirect(stream, std::move(streams_[stream]));
    try {
      if (streams_[STDIN_FILENO]) receive_input(std::move(streams_[STDIN_FILENO]));
      const std::string& folder = config_.spec.folder;
      if (!folder.empty()) checked(chdir(folder.c_str()), fmt::format("enter the folder {}", folder));
      const std::string store = config_.launcher.at_port(config_.spec.store_port).text();
      assignment_.store = bootstrap::join(bootstrap::launchers_store_address(store, assignment_.token), -1,
                                          std::chrono::minutes(1), {});
      local_ranks_.emplace(job_, assignment_, spawner_, forwarder_);
    } catch (const std::exception& error) {
      kill_children();
      control_.send({Type::start_failed, {status_for(error)}, error.what()});
    }
    forwarder_.start([] { kill(getpid(), SIGCHLD); });
    started_ = true;
  }

  /// Handles a stop signal. Before the ranks have started, exits. Otherwise forwards the first signal to the launcher,
  /// which stops the whole job; a later one, after `signal_echo`, kills this host's ranks.
  void stop(int number) {
    if (!started_) _exit(128 + number);
    if (!repeat_deadline_) {
      repeat_deadline_.emplace(signal_echo);
      control_.send({Type::stop, {number}});
    } else if (repeat_deadline_->passed() && local_ranks_) {
      local_ranks_->signal(SIGKILL);
    }
    skip_output_ = status_.has_value();
  }

  void abandon(const std::string& why) {
    kill_children();
    if (!copy_) _exit(1);
    say(fmt::format("lost the launcher on {}: {}", config_.launcher.host(), why));
    status_ = 1;
  }

  void say(const std::string& text) {
    if (started_) return forwarder_.say(text);
    std::cerr << fmt::format("colligo: {}\n", text);
  }

  const Job& job_;
  const AgentConfig& config_;
  bool copy_;
  const Signals& signals_;
  Spawner spawner_;
  IoForwarder forwarder_;
  NodeAssignment assignment_;
  Descriptor master_port_;
  std::array<control::Socket, 3> streams_;
  ControlConnection control_;
  bool started_ = false;
  std::optional<LocalRanks> local_ranks_;  // Missing if the ranks could not be started.
  std::optional<int> status_;
  std::optional<Deadline> repeat_deadline_;
  bool skip_output_ = false;  // A stop signal came after the job ended, so do not wait for the remaining output.
};

std::string receive_bootstrap_token(Via via, const std::string& invitation) {
  if (via == Via::pbsdsh) return pbs_pass(invitation);
  if (via != Via::ssh) return settings::read(settings::token).value_or("");
  std::string token;
  std::cin >> token;
  return token;
}

}  // namespace

int run_agent(Via via, int node, const std::string& invitation) {
  fill_standard_streams();
  const auto store_address =
      bootstrap::invited_store_address(invitation, "the launcher", receive_bootstrap_token(via, invitation));
  const AgentConfig config(bootstrap::join(store_address, -1, settings::default_timeout(), {}), store_address.token);
  if (via == Via::ssh || via == Via::pbsdsh) adopt(config.spec.environment);
  Job job = config.spec.job;
  if (via == Via::srun) node = slurm_node(job);
  job.ranks = job.hosts.at(node).ranks;
  const int nodes = static_cast<int>(job.hosts.size());
  return guard([&](const Signals& signals) { Agent(job, config, via, node, nodes, signals).run(); });
}

int run_copy(Job job) {
  const NodeRank copy = job.copy.value_or(NodeRank());
  auto store_address =
      bootstrap::host_store_address({copy.master}, copy.port, settings::read(settings::token).value_or(""));
  store_address.name = fmt::format("the launcher with --node-rank 0 on {}", copy.master);
  const AgentConfig config(bootstrap::wait_for(store_address, -1, settings::default_timeout(), {}),
                           store_address.token);
  job.on_failure = config.spec.job.on_failure;
  job.max_restarts = config.spec.job.max_restarts;
  return guard([&](const Signals& signals) { Agent(job, config, Via::user, copy.node, copy.nodes, signals).run(); });
}

}  // namespace colligo::cli
