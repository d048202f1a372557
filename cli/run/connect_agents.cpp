#include "run/connect_agents.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/wait.h>

#include <mutex>

#include "bootstrap/socket_store.hpp"
#include "control/auth_acceptor.hpp"
#include "run/launch_methods.hpp"
#include "run/processes.hpp"
#include "run/spawner.hpp"
#include "util/process.hpp"
#include "util/settings.hpp"

namespace colligo::cli {
namespace {

using namespace std::chrono_literals;
using control::Endpoint;

class PendingAgents {
 public:
  PendingAgents(const Job& job, const Signals& signals) : job_(job), signals_(signals), spawner_(signals) {
    for (const Host& host : job.hosts) result_.agents.push_back({host.name});
  }
  ~PendingAgents() { strand_.stop(); }

  ConnectedAgents connect() {
    const Duration timeout = settings::default_timeout();
    // Copies (see `NodeRank`) connect to the --master address and get no invitation, so their bootstrap store has a
    // fixed port and no job id.
    Descriptor bootstrap_listener = listen(job_.copy ? job_.copy->port : 0);
    const std::string invitation = bootstrap::invitation_to(bootstrap_listener, job_.copy ? "" : random_token());
    const std::string bootstrap_token = choose_bootstrap_token(invitation);

    Descriptor store_listener = listen(0);
    control::Socket listener(listen(0));
    const LaunchSpec spec = make_launch_spec(store_listener, listener);
    const std::string token = spec.token(bootstrap_token);
    result_.store = bootstrap::serve({{}, "the job's store", token}, std::move(store_listener), 0);
    accept_agents(std::move(listener), token);
    const auto bootstrap_store =
        bootstrap::serve(bootstrap::invited_store_address(invitation, "the bootstrap store", bootstrap_token),
                         std::move(bootstrap_listener), 0);
    bootstrap_store->set(launch_spec_key, spec.write(), timeout);
    start_agents(invitation, bootstrap_token);
    try {
      for (const Deadline deadline(timeout); !absent().empty(); poll_once()) {
        if (deadline.passed())
          throw Timeout(fmt::format("{} did not connect within {:g} s", list(absent()), seconds(timeout)));
      }
    } catch (const std::exception& error) {
      for (AgentConnection& agent : result_.agents) reject(agent.connection, error);
      throw;
    }
    // Raises again the SIGUSR1 and SIGUSR2 that came during the wait, so that they are forwarded to the ranks.
    for (const int number : postponed_) kill(getpid(), number);
    return std::move(result_);
  }

 private:
  Descriptor listen(int port) const {
    const bool here = std::ranges::all_of(job_.hosts, [](const Host& host) { return host.via == Via::fork; });
    Descriptor socket = (here ? Endpoint::resolve(control::loopback, port).front() : Endpoint::anywhere(port)).listen();
    if (!socket) throw_errno(port == 0 ? "listen for the other hosts" : fmt::format("listen at port {}", port));
    return socket;
  }

  LaunchSpec make_launch_spec(const Descriptor& store_listener, const Descriptor& listener) const {
    LaunchSpec spec{random_token(), Endpoint::bound_to(store_listener).port(), Endpoint::bound_to(listener).port(),
                    job_};
    spec.terminals = own_terminals();
    // Sends copies no folder or environment: their bootstrap store may have no token, and the only agent started from
    // here inherits both.
    if (job_.copy) return spec;
    const std::unique_ptr<char, decltype(&free)> folder(get_current_dir_name(), free);
    if (!folder) throw_errno("find the current folder");
    spec.folder = folder.get();
    spec.environment = own_environment();
    spec.environment.erase(settings::token);  // The ranks get a derived token instead.
    return spec;
  }

  std::string choose_bootstrap_token(const std::string& invitation) const {
    if (job_.copy) return settings::read(settings::token).value_or("");
    return std::ranges::count(job_.hosts, Via::pbsdsh, &Host::via) > 0 ? pbs_pass(invitation) : random_token();
  }

  void start_agents(const std::string& invitation, const std::string& bootstrap_token) {
    const std::vector<LaunchCommand> launch_commands = launch_commands_for(job_, invitation);
    Descriptor input;
    const auto pids = spawner_.start(static_cast<int>(launch_commands.size()), [&](int index) {
      const LaunchCommand& launch_command = launch_commands[index];
      Spawner::Child child{launch_command.command, own_environment(), {-1, STDERR_FILENO, STDERR_FILENO}};
      if (launch_command.via == Via::ssh) {
        input = pipe_holding(bootstrap_token + '\n');
        child.streams[0] = input.get();
      } else if (launch_command.via != Via::pbsdsh) {
        child.environment[settings::token] = bootstrap_token;
      }
      if (launch_command.via == Via::fork && launch_command.nodes.front() == 0) child.streams[0] = STDIN_FILENO;
      return child;
    });
    for (std::size_t index = 0; index < pids.size(); ++index)
      launch_commands_.emplace(pids[index], launch_commands[index]);
  }

  static Descriptor pipe_holding(const std::string& text) {
    std::array<int, 2> ends{};
    checked(pipe2(ends.data(), O_CLOEXEC), "open a pipe");
    Descriptor reader(ends[0]);
    checked(write(Descriptor(ends[1]).get(), text.data(), text.size()), "write to a pipe");
    return reader;
  }

  void accept_agents(control::Socket listener, const std::string& token) {
    const auto keep = [this](control::Socket socket, const std::string& note) {
      accepted_.emplace_back(std::move(socket), note);
    };
    const std::lock_guard lock(strand_);
    acceptor_.emplace(strand_, std::move(listener), control::AuthAcceptor::Options{control_handshake(token), keep});
  }

  void poll_once() {
    std::unique_lock lock(strand_);
    strand_.wait(Deadline(20ms), [this] { return !accepted_.empty(); });
    auto accepted = std::exchange(accepted_, {});
    const bool exhausted = acceptor_->exhausted();
    lock.unlock();
    for (auto& [socket, note] : accepted) admit(std::move(socket), AgentHello::read(note));
    if (exhausted) throw Error("cannot accept a host's connection: too many open files; see ulimit -n");
    for (int number = 0; (number = signals_.next(Deadline(0s)).si_signo) != 0;) {
      if (is_stop(number)) throw Refusal(128 + number, fmt::format("stopped while waiting for {}", list(absent())));
      if (number == SIGUSR1 || number == SIGUSR2) postponed_.push_back(number);
    }
    check_launch_commands();
  }

  void admit(control::Socket socket, const AgentHello& hello) {
    const auto refuse = [&](const std::string& why) {
      const InvalidArgument error(why);
      ControlConnection connection(std::move(socket));
      reject(connection, error);
      throw InvalidArgument(error);
    };
    if (hello.nodes != std::ssize(job_.hosts) || hello.node < 0 || hello.node >= hello.nodes) {
      refuse(fmt::format("host {} was given --nnodes {}, but host {} was given {}", hello.host, hello.nodes,
                         host_name(), job_.hosts.size()));
    }
    AgentConnection& agent = result_.agents[hello.node];
    if (hello.stream != AgentHello::control) {
      agent.streams.at(hello.stream) = std::move(socket);
      return;
    }
    if (agent.connection.socket()) {
      refuse(fmt::format("hosts {} and {} were both given --node-rank {}", agent.name, hello.host, hello.node));
    }
    if (job_.copy) agent.name = hello.host;
    agent.ranks = hello.ranks;
    agent.master_port = hello.master_port;
    agent.connection = ControlConnection(std::move(socket));
  }

  static void reject(ControlConnection& connection, const std::exception& error) {
    connection.send({ControlMessage::Type::print, {}, error.what()});
    connection.send({ControlMessage::Type::end, {status_for(error)}});
  }

  /// Throws if a launch command, such as ssh, has exited. Each should run until the job ends, so any exit is a failure,
  /// even with status 0.
  void check_launch_commands() {
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto launch_command = launch_commands_.find(pid);
      if (launch_command == launch_commands_.end()) continue;
      const auto& [via, nodes, command] = launch_command->second;
      const std::vector<int> missing = nodes.size() > 1 && !absent().empty() ? absent() : nodes;
      throw Error(fmt::format("cannot start on {}: {} {}", list(missing), via == Via::fork ? "the agent" : name(via),
                              describe_end(status)));
    }
  }

  std::vector<int> absent() {
    std::vector<int> nodes;
    for (int node = 0; node < std::ssize(job_.hosts); ++node) {
      AgentConnection& agent = result_.agents[node];
      const auto lacks = [&](int stream) {
        return is_carried(stream, node, job_.hosts[node].via) && !agent.streams[stream];
      };
      if (!agent.connection.socket() || lacks(0) || lacks(1) || lacks(2)) nodes.push_back(node);
    }
    return nodes;
  }

  std::string list(const std::vector<int>& nodes) const {
    std::vector<std::string> names;
    for (std::size_t i = 0; i < std::min<std::size_t>(nodes.size(), 16); ++i)
      names.push_back(job_.hosts[nodes[i]].name);
    if (names.size() < nodes.size()) names.push_back(fmt::format("and {} more", nodes.size() - names.size()));
    return fmt::format("{}", fmt::join(names, ", "));
  }

  const Job& job_;
  const Signals& signals_;
  Spawner spawner_;
  std::map<pid_t, LaunchCommand> launch_commands_;
  std::vector<int> postponed_;
  ConnectedAgents result_;
  control::Strand strand_;                                         // Guards the two below.
  std::vector<std::pair<control::Socket, std::string>> accepted_;  // Each with its note.
  std::optional<control::AuthAcceptor> acceptor_;
};

}  // namespace

ConnectedAgents connect_agents(const Job& job, const Signals& signals) { return PendingAgents(job, signals).connect(); }

}  // namespace colligo::cli
