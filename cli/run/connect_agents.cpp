#include "run/connect_agents.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/wait.h>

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
using rendezvous::Endpoint;
using Porch = rendezvous::Porch<Descriptor>;

class Roll {
 public:
  Roll(const Job& job, const Signals& signals) : job_(job), signals_(signals), spawner_(signals), listener_(listen(0)) {
    for (const Host& host : job.hosts) result_.outposts.push_back({host.name});
  }

  Muster call() {
    const Duration timeout = settings::default_timeout();
    // Copies come by the address that they were given, and so know no name for the job.
    Descriptor door = listen(job_.copy ? job_.copy->port : 0);
    const std::string invitation = rendezvous::invitation_to(door, job_.copy ? "" : random_token());
    const std::string pass = choose_pass(invitation);

    Descriptor store_listener = listen(0);
    const Orders orders = write_orders(store_listener);
    const std::string token = orders.token(pass);
    result_.store = rendezvous::serve({{}, "the job's store", token}, std::move(store_listener), 0);
    Porch porch(listener_.get(), line_terms(token), [this] { return rendezvous::accept_caller(listener_.get()); });
    const auto lobby = rendezvous::serve(rendezvous::invited_venue(invitation, "the lobby", pass), std::move(door), 0);
    lobby->set(orders_key, orders.write(), timeout);
    start_agents(invitation, pass);
    try {
      for (const Deadline deadline(timeout); !absent().empty(); attend(porch)) {
        if (deadline.passed())
          throw Timeout(fmt::format("{} did not come within {:g} s", list(absent()), seconds(timeout)));
      }
    } catch (const std::exception& error) {
      for (Outpost& outpost : result_.outposts) turn_away(outpost.line, error);
      throw;
    }
    // The ranks are to get these.
    for (const int number : postponed_) kill(getpid(), number);
    return std::move(result_);
  }

 private:
  Descriptor listen(int port) const {
    const bool here = std::ranges::all_of(job_.hosts, [](const Host& host) { return host.via == Via::fork; });
    Descriptor socket =
        (here ? Endpoint::resolve(rendezvous::loopback, port).front() : Endpoint::anywhere(port)).listen();
    if (!socket) throw_errno(port == 0 ? "listen for the other hosts" : fmt::format("listen at port {}", port));
    return socket;
  }

  Orders write_orders(const Descriptor& store_listener) const {
    Orders orders{random_token(), Endpoint::bound_to(store_listener).port(), Endpoint::bound_to(listener_).port(),
                  job_};
    orders.screens = own_screens();
    if (job_.copy) return orders;  // Its lobby may have no token, and its only agent inherits all.
    const std::unique_ptr<char, decltype(&free)> folder(get_current_dir_name(), free);
    if (!folder) throw_errno("find the current folder");
    orders.folder = folder.get();
    orders.environment = own_environment();
    orders.environment.erase(settings::token);  // The ranks get another.
    return orders;
  }

  std::string choose_pass(const std::string& invitation) const {
    if (job_.copy) return settings::read(settings::token).value_or("");
    return std::ranges::count(job_.hosts, Via::pbsdsh, &Host::via) > 0 ? pbs_pass(invitation) : random_token();
  }

  void start_agents(const std::string& invitation, const std::string& pass) {
    const std::vector<Starter> starters = starters_for(job_, invitation);
    Descriptor input;
    const auto pids = spawner_.start(static_cast<int>(starters.size()), [&](int index) {
      const Starter& starter = starters[index];
      Spawner::Child child{starter.command, own_environment(), {-1, STDERR_FILENO, STDERR_FILENO}};
      if (starter.via == Via::ssh) {
        input = pipe_holding(pass + '\n');
        child.streams[0] = input.get();
      } else if (starter.via != Via::pbsdsh) {
        child.environment[settings::token] = pass;
      }
      if (starter.via == Via::fork && starter.nodes.front() == 0) child.streams[0] = STDIN_FILENO;
      return child;
    });
    for (std::size_t index = 0; index < pids.size(); ++index) starters_.emplace(pids[index], starters[index]);
  }

  static Descriptor pipe_holding(const std::string& text) {
    std::array<int, 2> ends{};
    checked(pipe2(ends.data(), O_CLOEXEC), "open a pipe");
    Descriptor reader(ends[0]);
    checked(write(Descriptor(ends[1]).get(), text.data(), text.size()), "write to a pipe");
    return reader;
  }

  void attend(Porch& porch) {
    pollfd watched{porch.descriptor(), POLLIN, 0};
    rendezvous::await({&watched, 1}, Deadline(std::min<Duration>(porch.rest(), 20ms)));
    for (auto& [socket, reception, patience] : porch.attend()) {
      if (reception.admit()) admit(Line(std::move(socket)), Greeting::read(reception.note()));
    }
    if (porch.exhausted()) throw Error("cannot accept a host's connection: too many open files; see ulimit -n");
    for (int number = 0; (number = signals_.next(Deadline(0s)).si_signo) != 0;) {
      if (is_stop(number)) throw Refusal(128 + number, fmt::format("stopped while waiting for {}", list(absent())));
      if (number == SIGUSR1 || number == SIGUSR2) postponed_.push_back(number);
    }
    check_starters();
  }

  void admit(Line line, const Greeting& greeting) {
    const auto refuse = [&](const std::string& why) {
      const InvalidArgument error(why);
      turn_away(line, error);
      throw InvalidArgument(error);
    };
    if (greeting.nodes != std::ssize(job_.hosts) || greeting.node < 0 || greeting.node >= greeting.nodes) {
      refuse(fmt::format("host {} was given --nnodes {}, but host {} was given {}", greeting.host, greeting.nodes,
                         host_name(), job_.hosts.size()));
    }
    Outpost& outpost = result_.outposts[greeting.node];
    if (greeting.stream != Greeting::line) {
      outpost.streams.at(greeting.stream) = std::move(line.socket());
      return;
    }
    if (outpost.line.socket()) {
      refuse(fmt::format("hosts {} and {} were both given --node-rank {}", outpost.name, greeting.host, greeting.node));
    }
    if (job_.copy) outpost.name = greeting.host;
    outpost.ranks = greeting.ranks;
    outpost.master_port = greeting.master_port;
    outpost.line = std::move(line);
  }

  static void turn_away(Line& line, const std::exception& error) {
    line.send(fmt::format("say {}", error.what()));
    line.send(fmt::format("end {}", status_for(error)));
  }

  /// An agent outlasts the job, so a starter that ends now has failed, whatever its status.
  void check_starters() {
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto starter = starters_.find(pid);
      if (starter == starters_.end()) continue;
      const auto& [via, nodes, command] = starter->second;
      const std::vector<int> missing = nodes.size() > 1 && !absent().empty() ? absent() : nodes;
      throw Error(fmt::format("cannot start on {}: {} {}", list(missing), via == Via::fork ? "the agent" : name(via),
                              describe_end(status)));
    }
  }

  std::vector<int> absent() {
    std::vector<int> nodes;
    for (int node = 0; node < std::ssize(job_.hosts); ++node) {
      Outpost& outpost = result_.outposts[node];
      const auto lacks = [&](int stream) {
        return is_carried(stream, node, job_.hosts[node].via) && !outpost.streams[stream];
      };
      if (!outpost.line.socket() || lacks(0) || lacks(1) || lacks(2)) nodes.push_back(node);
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
  Descriptor listener_;
  std::map<pid_t, Starter> starters_;
  std::vector<int> postponed_;
  Muster result_;
};

}  // namespace

Muster muster(const Job& job, const Signals& signals) { return Roll(job, signals).call(); }

}  // namespace colligo::cli
