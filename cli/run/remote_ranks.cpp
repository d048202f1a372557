#include "run/remote_ranks.hpp"

#include <fmt/core.h>
#include <sys/wait.h>

#include "bootstrap/hosts.hpp"
#include "control/endpoint.hpp"
#include "run/input_forwarder.hpp"
#include "run/processes.hpp"
#include "util/event_fd.hpp"
#include "util/process.hpp"
#include "util/rank_format.hpp"

namespace colligo::cli {
namespace {

using bootstrap::names_loopback;
using control::Endpoint;
using Type = ControlMessage::Type;

// How long launch commands get to exit before they are killed. Killing srun would mark its step as cancelled.
constexpr std::chrono::seconds launch_commands_exit(5);

/// Each host's MASTER_ADDR: an address of rank 0's host, taken from control connections and so known to work.
std::vector<std::string> master_addresses(std::vector<AgentConnection>& agents) {
  std::vector addresses(agents.size(), Endpoint::peer_of(agents.front().connection.socket()).host());
  if (!names_loopback(addresses.front())) return addresses;
  // Rank 0 is on this host, so each host gets the address at which its agent reached the launcher.
  std::ranges::transform(agents, addresses.begin(),
                         [](AgentConnection& agent) { return Endpoint::bound_to(agent.connection.socket()).host(); });
  if (const auto outward = std::ranges::find_if_not(addresses, names_loopback); outward != addresses.end()) {
    std::ranges::replace_if(addresses, names_loopback, std::string(*outward));
  }
  return addresses;
}

}  // namespace

RemoteRanks::RemoteRanks(ConnectedAgents connected, IoForwarder& forwarder)
    : store_(std::move(connected.store)), agents_(std::move(connected.agents)) {
  for (const AgentConnection& agent : agents_) first_ranks_.push_back(first_ranks_.back() + agent.ranks);
  for (int rank = 0; rank < first_ranks_.back(); ++rank) running_.insert(running_.end(), rank);
  const std::vector<std::string> masters = master_addresses(agents_);
  for (std::size_t node = 0; node < agents_.size(); ++node) {
    auto& [input, output, errors] = agents_[node].streams;
    if (input) send_input(std::move(input));
    if (output) {
      keep_alive(output);
      keep_alive(errors);
      forwarder.adopt(STDOUT_FILENO, std::move(output));
      forwarder.adopt(STDERR_FILENO, std::move(errors));
    } else {
      copies_.push_back(node);
    }
    ControlConnection& connection = agents_[node].connection;
    connection.watch();
    connection.send(
        {Type::start, {first_ranks_[node], first_ranks_.back(), agents_.front().master_port}, masters[node]});
  }
}

std::vector<RankExit> RemoteRanks::collect(pid_t /*earliest*/) {
  // Reaps launch commands, such as ssh. Their statuses are ignored: the control connections report the same failures.
  while (waitpid(-1, nullptr, WNOHANG) > 0) {
  }
  std::vector<pollfd> watched;
  watched.reserve(agents_.size());
  for (AgentConnection& agent : agents_) watched.push_back({agent.connection.socket().get(), POLLIN, 0});
  sleep_on(watched, Duration::zero());
  std::vector<RankExit> exits;
  for (std::size_t node = 0; node < agents_.size(); ++node) {
    if (watched[node].revents != 0) receive(node, exits);
  }
  return exits;
}

void RemoteRanks::receive(std::size_t node, std::vector<RankExit>& exits) {
  AgentConnection& agent = agents_[node];
  while (const auto message = agent.connection.receive()) {
    const auto& [type, numbers, text] = *message;
    const int number = numbers[0];
    if (type == Type::rank_exit && running_.erase(number) > 0) {
      exits.push_back({number, numbers[1], numbers[2], numbers[3] != 0, agent.name});
    } else if (type == Type::start_failed) {
      remove_host(node);
      exits.push_back({.status = W_EXITCODE(number, 0), .trouble = fmt::format("on host {}: {}", agent.name, text)});
    } else if (type == Type::stalled) {
      number != 0 ? void(stalled_.insert(node)) : void(stalled_.erase(node));
    } else if (type == Type::stop && is_stop(number) && !std::exchange(asked_to_stop_, true)) {
      kill(getpid(), number);  // As if the user had signalled this launcher.
    }
  }
  const auto& loss = agent.connection.loss();
  if (!loss) return;
  if (const std::vector<int> lost = remove_host(node); !lost.empty()) {
    exits.push_back(
        {.status = W_EXITCODE(1, 0),
         .trouble = fmt::format("lost the launcher on host {}, with {}: {}", agent.name, name_ranks(lost), *loss),
         .host_lost = true});
  }
}

std::vector<int> RemoteRanks::remove_host(std::size_t node) {
  const auto first = running_.lower_bound(first_ranks_[node]);
  const auto last = running_.lower_bound(first_ranks_[node + 1]);
  std::vector<int> ranks(first, last);
  running_.erase(first, last);
  return ranks;
}

void RemoteRanks::signal(int number) {
  asked_to_stop_ = asked_to_stop_ || is_stop(number);
  for (std::size_t node = 0; node < agents_.size(); ++node) {
    // Forwards only SIGKILL and stop signals to copies. Whoever sends a copy any other signal sends it to every copy,
    // so forwarding would deliver it to a rank twice.
    const bool signalled_directly = number != SIGKILL && !is_stop(number) && std::ranges::binary_search(copies_, node);
    if (!signalled_directly) agents_[node].connection.send({Type::signal, {number}});
  }
}

std::size_t RemoteRanks::node_of(int rank) const {
  return std::ranges::upper_bound(first_ranks_, rank) - first_ranks_.begin() - 1;
}

bool RemoteRanks::replace(int rank, int count) {
  ControlConnection& connection = agents_[node_of(rank)].connection;
  if (connection.loss()) return false;
  connection.send({Type::replace, {rank, count}});
  running_.insert(rank);
  return true;
}

bool RemoteRanks::stalled(bool broken) {
  bool all = true;
  for (auto rank = running_.begin(); rank != running_.end();) {
    const std::size_t node = node_of(*rank);
    agents_[node].connection.send({Type::check_stalled, {broken}});
    all = all && stalled_.contains(node);
    rank = running_.lower_bound(first_ranks_[node + 1]);
  }
  return all;
}

void RemoteRanks::kill_stalled(bool broken) {
  for (AgentConnection& agent : agents_) agent.connection.send({Type::kill_stalled, {broken}});
}

void RemoteRanks::echo(const std::string& text) {
  for (const std::size_t node : copies_) agents_[node].connection.send({Type::print, {}, text});
}

void RemoteRanks::dismiss(int status) {
  for (AgentConnection& agent : agents_) agent.connection.send({Type::end, {status}});
}

void RemoteRanks::release() {
  agents_.clear();
  end_children(launch_commands_exit);
}

}  // namespace colligo::cli
