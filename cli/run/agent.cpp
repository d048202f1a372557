#include "run/agent.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include <iostream>

#include "bootstrap/backoff.hpp"
#include "bootstrap/socket_store.hpp"
#include "run/launch_methods.hpp"
#include "run/local_ranks.hpp"
#include "run/processes.hpp"
#include "run/protocol.hpp"
#include "util/process.hpp"
#include "util/settings.hpp"

namespace colligo::cli {
namespace {

using rendezvous::Call;
using rendezvous::Endpoint;

/// What an agent knows once it has been to the lobby.
struct Briefing {
  Orders orders;
  Endpoint launcher;
  std::string token;

  Briefing(const std::shared_ptr<Store>& lobby, const std::string& pass)
      : orders(Orders::read(lobby->get(orders_key, settings::default_timeout()))),
        launcher(rendezvous::launchers_venue(lobby->address(), "").endpoints.front()),
        token(orders.token(pass)) {}
};

/// Takes on the launcher's variables, but for those that describe a host or a login.
void adopt(const Environment& environment) {
  constexpr std::array personal{"HOST=",        "HOSTNAME=",    "DISPLAY=",         "XAUTHORITY=",     "KRB5CCNAME=",
                                "SSH_",         "XDG_SESSION_", "XDG_RUNTIME_DIR=", "PBS_NODENUM=",    "PBS_VNODENUM=",
                                "PBS_TASKNUM=", "PBS_MOMPORT=", "SLURM_NODEID=",    "SLURMD_NODENAME="};
  // A scheduler that has set these here has said which of this host's devices are the job's.
  constexpr std::array allotted{"CUDA_VISIBLE_DEVICES=", "ROCR_VISIBLE_DEVICES=", "ZE_AFFINITY_MASK="};
  for (const auto& [name, value] : environment) {
    const auto matches = [entry = name + '='](const char* start) { return entry.starts_with(start); };
    if (std::ranges::any_of(personal, matches)) continue;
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
  Agent(const Job& job, const Briefing& briefing, Via via, int node, int nodes, const Signals& signals)
      : job_(job),
        briefing_(briefing),
        copy_(via == Via::user),
        signals_(signals),
        spawner_(signals),
        relay_(copy_ ? own_screens() : briefing.orders.screens) {
    post_.node = node;
    post_.nodes = nodes;
    post_.token = briefing.token;
    post_.run_id = briefing.orders.run_id;
    if (node == 0) master_port_ = reserve_port(Endpoint::anywhere(0));
    for (int stream = 0; stream <= STDERR_FILENO; ++stream) {
      if (is_carried(stream, node, via)) streams_[stream] = std::move(connect(stream).socket());
    }
    line_ = connect(Greeting::line);
    line_.watch();
  }

  [[noreturn]] void run() {
    while (!status_) {
      attend();
      if (!status_ && line_.loss()) abandon(*line_.loss());
    }
    if (!started_) _exit(copy_ ? status_.value_or(1) : 0);
    if (crew_) crew_->dismiss(0);
    relay_.finish();
    while (!relay_.done() && !hurried_ && (copy_ || !line_.loss())) attend();
    if (copy_) _exit(status_ == 0 && relay_.failed() ? 1 : status_.value_or(1));
    // Stays until the launcher has read all: the kernel gives up on what a process that has ended still had to send.
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) shutdown(stream, SHUT_WR);
    while (!line_.loss() && !hurried_) attend();
    _exit(0);
  }

 private:
  Line connect(int stream) const {
    const Endpoint place = briefing_.launcher.at_port(briefing_.orders.line_port);
    const std::string action = fmt::format("connect from host {} to the launcher at {}", host_name(), place.text());
    const int port = master_port_ ? Endpoint::bound_to(master_port_).port() : 0;
    const Greeting greeting{stream, post_.node, post_.nodes, job_.ranks, port, host_name()};
    const rendezvous::Terms terms = line_terms(post_.token);
    const Deadline deadline(std::chrono::minutes(5));  // The launcher may still be starting other hosts.
    for (const rendezvous::Backoff backoff;; backoff.pause(deadline)) {
      Descriptor socket = place.connect(Deadline(std::chrono::minutes(1)));
      if (!socket) throw_errno(action);
      Call call(socket.get(), terms, greeting.write());
      auto outcome = Call::Outcome::pending;
      while (outcome == Call::Outcome::pending && rendezvous::await(socket, POLLIN, deadline)) outcome = call.advance();
      if (outcome == Call::Outcome::admitted) return Line(std::move(socket));
      if (outcome != Call::Outcome::closed || deadline.passed()) {
        throw Error(fmt::format("cannot {}: {}", action, describe(outcome)));
      }
    }
  }

  void attend() {
    const siginfo_t info = signals_.next(Deadline(Duration::max()));
    if (info.si_signo == SIGIO) {
      while (auto words = line_.receive()) obey(*words);
    } else if (is_stop(info.si_signo)) {
      stop(info.si_signo);
    } else if (crew_ && info.si_signo == SIGCHLD) {
      for (const Ending& ending : crew_->collect(info.si_pid)) {
        line_.send(fmt::format("ended {} {} {} {:d}", ending.rank, ending.pid, ending.status, ending.bystander));
      }
    } else if (crew_) {
      crew_->signal(info.si_signo);
    }
  }

  void obey(std::istream& words) {
    const auto verb = take<std::string>(words);
    if (verb == "go") {
      words >> post_.first_rank >> post_.size >> post_.master_port >> post_.master_address;
      start();
    } else if (verb == "signal" && crew_) {
      crew_->signal(take<int>(words));
    } else if (verb == "replace" && crew_) {
      const auto rank = take<int>(words);
      crew_->replace(rank, take<int>(words));
    } else if (verb == "look" && crew_) {
      line_.send(fmt::format("stalled {:d}", crew_->stalled(take<bool>(words))));
    } else if (verb == "cull" && crew_) {
      crew_->cull(take<bool>(words));
    } else if (verb == "say" && copy_) {
      say(take_rest(words));
    } else if (verb == "end") {
      status_ = take<int>(words);
    }
  }

  void start() {
    // Only now, so that earlier errors go where the launcher shows them.
    for (int stream = 0; stream <= STDERR_FILENO; ++stream) {
      if (!streams_[stream]) continue;
      fcntl(streams_[stream].get(), F_SETFL, 0);
      dup2(std::exchange(streams_[stream], {}).get(), stream);
    }
    try {
      const std::string& folder = briefing_.orders.folder;
      if (!folder.empty()) checked(chdir(folder.c_str()), fmt::format("enter the folder {}", folder));
      const std::string store = briefing_.launcher.at_port(briefing_.orders.store_port).text();
      post_.store = rendezvous::join(rendezvous::launchers_venue(store, post_.token), -1, std::chrono::minutes(1), {});
      crew_.emplace(job_, post_, spawner_, relay_);
    } catch (const std::exception& error) {
      kill_children();
      line_.send(fmt::format("failed {} {}", status_for(error), error.what()));
    }
    relay_.start([] { kill(getpid(), SIGCHLD); });
    started_ = true;
  }

  /// The launcher decides for the whole job, unless it has no job yet or the user insists.
  void stop(int number) {
    if (!started_) _exit(128 + number);
    if (!echoes_end_) {
      echoes_end_.emplace(signal_echo);
      line_.send(fmt::format("stop {}", number));
    } else if (echoes_end_->passed() && crew_) {
      crew_->signal(SIGKILL);
    }
    hurried_ = status_.has_value();
  }

  void abandon(const std::string& why) {
    kill_children();
    if (!copy_) _exit(1);
    say(fmt::format("lost the launcher on {}: {}", briefing_.launcher.host(), why));
    status_ = 1;
  }

  void say(const std::string& text) {
    if (started_) return relay_.say(text);
    std::cerr << fmt::format("colligo: {}\n", text);
  }

  const Job& job_;
  const Briefing& briefing_;
  bool copy_;
  const Signals& signals_;
  Spawner spawner_;
  Relay relay_;
  Post post_;
  Descriptor master_port_;
  std::array<Descriptor, 3> streams_;
  Line line_;
  bool started_ = false;
  std::optional<Crew> crew_;  // Missing if the ranks could not be started.
  std::optional<int> status_;
  std::optional<Deadline> echoes_end_;
  bool hurried_ = false;  // Told to stop when only output was left.
};

std::string receive_pass(Via via, const std::string& invitation) {
  if (via == Via::pbsdsh) return pbs_pass(invitation);
  return via == Via::ssh ? take<std::string>(std::cin) : settings::read(settings::token).value_or("");
}

}  // namespace

int run_agent(Via via, int node, const std::string& invitation) {
  fill_standard_streams();
  const auto venue = rendezvous::invited_venue(invitation, "the launcher", receive_pass(via, invitation));
  const Briefing briefing(rendezvous::join(venue, -1, settings::default_timeout(), {}), venue.token);
  if (via == Via::ssh || via == Via::pbsdsh) adopt(briefing.orders.environment);
  Job job = briefing.orders.job;
  if (via == Via::srun) node = slurm_node(job);
  job.ranks = job.hosts.at(node).ranks;
  const int nodes = static_cast<int>(job.hosts.size());
  return guard([&](const Signals& signals) { Agent(job, briefing, via, node, nodes, signals).run(); });
}

int run_copy(Job job) {
  const Copy copy = job.copy.value_or(Copy());
  auto venue = rendezvous::host_venue({copy.master}, copy.port, settings::read(settings::token).value_or(""));
  venue.name = fmt::format("the launcher with --node-rank 0 on {}", copy.master);
  const Briefing briefing(rendezvous::wait_for(venue, -1, settings::default_timeout(), {}), venue.token);
  job.on_failure = briefing.orders.job.on_failure;
  job.max_restarts = briefing.orders.job.max_restarts;
  return guard([&](const Signals& signals) { Agent(job, briefing, Via::user, copy.node, copy.nodes, signals).run(); });
}

}  // namespace colligo::cli
