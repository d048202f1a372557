#include "run/plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <filesystem>
#include <numeric>

#include "bootstrap/addresses.hpp"
#include "bootstrap/entries.hpp"
#include "bootstrap/launchers.hpp"
#include "bootstrap/scheduler_env.hpp"
#include "run/launch_methods.hpp"
#include "util/printable.hpp"
#include "util/process.hpp"
#include "util/rank_format.hpp"
#include "util/settings.hpp"

namespace colligo::cli {
namespace {

using bootstrap::ListedHost;
using Listing = std::vector<ListedHost>;

constexpr int default_master_port = 29'600;

std::string first_label(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return name.find_first_not_of("0123456789.") == std::string::npos ? name : name.substr(0, name.find('.'));
}

/// The hosts that a scheduler has given us.
class Allocation {
 public:
  explicit Allocation(std::optional<Via> wanted) {
    if (wanted != Via::pbsdsh) hosts = bootstrap::slurm_hosts("SLURM_JOB_NODELIST");
    if (hosts.empty() && wanted != Via::srun) {
      via = Via::pbsdsh;
      hosts = bootstrap::pbs_hosts();
    }
    for (const ListedHost& host : hosts) by_label_.emplace(first_label(host.name), &host);
  }
  Allocation(const Allocation&) = delete;

  /// The allocation's entry for `host`, which may have been given with or without its domain, or null.
  const ListedHost* find(const ListedHost& host) const {
    std::vector<const ListedHost*> matches;
    for (auto [entry, end] = by_label_.equal_range(first_label(host.name)); entry != end; ++entry) {
      if (!bootstrap::same_host_name(host.name, entry->second->name)) continue;
      if (host.name.size() == entry->second->name.size()) return entry->second;
      matches.push_back(entry->second);
    }
    if (matches.size() <= 1) return matches.empty() ? nullptr : matches.front();
    throw InvalidArgument(fmt::format("{} could be {} or {} of this allocation: give its full name", host.name,
                                      matches[0]->name, matches[1]->name));
  }

  Via via = Via::srun;
  Listing hosts;

 private:
  std::multimap<std::string, const ListedHost*> by_label_;
};

bool is_here(const std::string& name) {
  return bootstrap::names_loopback(name) || bootstrap::resolves_to_this_host(name, false) ||
         bootstrap::is_local_address(name);
}

/// How many ranks each host gets. Hosts at the end of the list may get none.
std::vector<int> ranks_on_each(const Listing& hosts, const PlanOptions& options) {
  std::vector<int> counts;
  for (const ListedHost& host : hosts) counts.push_back(options.ranks_per_host.value_or(host.slots));
  if (!options.ranks) return counts;
  const int size = *options.ranks;
  const int room = std::accumulate(counts.begin(), counts.end(), 0);
  const int count = static_cast<int>(hosts.size());
  if (!options.ranks_per_host && room == count) {  // No slots were given.
    for (int node = 0; node < count; ++node) counts[node] = size / count + (node < size % count ? 1 : 0);
    return counts;
  }
  if (size > room)
    throw InvalidArgument(fmt::format("-n asks for {} ranks, but the hosts have room for {}", size, room));
  for (int left = size; int& ranks : counts) left -= ranks = std::min(ranks, left);
  return counts;
}

/// Throws if another launcher has started several instances of this command, as each would start the whole job.
void require_single_copy() {
  const bootstrap::Launch launch = bootstrap::find_launch();
  if (launch.launcher.empty() || launch.size == 1) return;
  throw InvalidArgument(
      fmt::format("{} has started several of this launcher: start one by itself, or give each --nnodes and --master",
                  launch.launcher));
}

std::vector<Host> choose_hosts(const PlanOptions& options) {
  const auto wanted = options.via ? std::optional(via_named(*options.via)) : std::nullopt;
  const Allocation allocation(wanted);
  Listing listed = allocation.hosts;
  if (options.hosts) {
    listed = bootstrap::parse_hosts(*options.hosts, "--hosts");
  } else if (options.hostfile) {
    listed = bootstrap::read_hosts(*options.hostfile);
  } else if (listed.size() > 1) {
    require_single_copy();
  } else if (listed.empty()) {
    if (wanted)
      throw InvalidArgument(fmt::format("--via {} needs --hosts, --hostfile or an allocation", name(*wanted)));
    listed = {{host_name()}};
  }

  const auto outsider =
      std::ranges::find_if(listed, [&](const auto& host) { return allocation.find(host) == nullptr; });
  const Via via = wanted.value_or(outsider == listed.end() ? allocation.via : Via::ssh);
  if (via != Via::ssh && outsider != listed.end()) {
    throw InvalidArgument(
        fmt::format("{} cannot reach {}, which is not in this allocation", name(via), outsider->name));
  }
  const std::vector<int> counts = ranks_on_each(listed, options);
  std::vector<Host> hosts;
  std::map<const ListedHost*, std::string> listed_as;
  for (std::size_t node = 0; node < listed.size() && counts[node] > 0; ++node) {
    const ListedHost& host = via == Via::ssh ? listed[node] : *allocation.find(listed[node]);
    if (counts[node] > listed[node].max_slots.value_or(counts[node])) {
      throw InvalidArgument(fmt::format("{} would get {} ranks, but has max_slots={}", listed[node].name, counts[node],
                                        listed[node].max_slots.value_or(0)));
    }
    if (const auto [earlier, is_new] = listed_as.emplace(&host, listed[node].name); !is_new) {
      throw InvalidArgument(
          fmt::format("{} and {} are both {} of this allocation", earlier->second, listed[node].name, host.name));
    }
    // Under Slurm even this host is started through srun: only in a step does a process get its share of the node.
    hosts.push_back({host.name, counts[node], via != Via::srun && is_here(host.name) ? Via::fork : via, host.entry});
  }
  return hosts;
}

NodeRank choose_copy(const PlanOptions& options) {
  if (!options.nodes || !options.master) throw InvalidArgument("a copy on each host needs --nnodes and --master");
  if (options.hosts || options.hostfile || options.via) {
    throw InvalidArgument("--nnodes is for a copy on each host, and so excludes --hosts, --hostfile and --via");
  }
  if (!options.ranks_per_host || options.ranks)
    throw InvalidArgument("with --nnodes, give --nproc-per-node instead of -n");
  std::optional<int> node = options.node;
  if (!node) {
    if (const bootstrap::Launch launch = bootstrap::find_launch();
        launch.size.value_or(*options.nodes) == options.nodes)
      node = launch.rank;
  }
  if (!node) throw InvalidArgument("this copy does not know which it is: give it --node-rank");
  if (*node >= *options.nodes) {
    throw InvalidArgument(fmt::format("--node-rank {} is out of range for --nnodes {}", *node, *options.nodes));
  }
  const auto [host, port] = bootstrap::split_port(*options.master);
  const auto number = port ? bootstrap::parse_integer<std::uint16_t>(*port).value_or(0) : default_master_port;
  if (host.empty() || number == 0)
    throw InvalidArgument(fmt::format("--master must be HOST or HOST:PORT, not \"{}\"", *options.master));
  return {*node, *options.nodes, host, number};
}

void place(const PlanOptions& options, Job& job) {
  if (options.nodes == 1 && !options.hosts && !options.hostfile && !options.via && options.node.value_or(0) == 0) {
    job.ranks = options.ranks.value_or(options.ranks_per_host.value_or(1));
    if (job.ranks != options.ranks_per_host.value_or(job.ranks)) {
      throw InvalidArgument(fmt::format("-n {} contradicts --nnodes 1 --nproc-per-node {}", job.ranks,
                                        options.ranks_per_host.value_or(0)));
    }
  } else if (options.nodes || options.node || options.master) {
    const NodeRank& copy = job.copy.emplace(choose_copy(options));
    job.ranks = options.ranks_per_host.value_or(1);
    // Only a port tells this job's launchers from another's, so the ranks must check that they belong together.
    if (!settings::read(settings::token)) job.environment[settings::one_program] = "1";
    if (copy.node > 0) return;
    job.hosts = {{host_name(), job.ranks, Via::fork}};
    for (int node = 1; node < copy.nodes; ++node)
      job.hosts.push_back({fmt::format("node rank {}", node), 0, Via::user});
  } else if (options.hosts || options.hostfile || options.via || options.ranks_per_host || options.use_allocation) {
    job.hosts = choose_hosts(options);
    job.ranks = std::ranges::max(job.hosts, {}, &Host::ranks).ranks;
    if (job.hosts.size() == 1 && job.hosts.front().via == Via::fork) job.hosts.clear();
  } else if (options.ranks) {
    job.ranks = *options.ranks;
  } else {
    throw InvalidArgument("run needs -n (--ranks), --nproc-per-node, --hosts or --hostfile");
  }
}

int total_ranks(const Job& job) {
  const auto add = [](int sum, const Host& host) { return sum + host.ranks; };
  return job.hosts.empty() ? job.ranks : std::accumulate(job.hosts.begin(), job.hosts.end(), 0, add);
}

}  // namespace

void plan(const PlanOptions& options, Job& job) {
  place(options, job);
  if (job.ranks > max_host_ranks) {
    throw InvalidArgument(fmt::format("a host takes at most {} ranks, not {}", max_host_ranks, job.ranks));
  }
  if (total_ranks(job) > max_ranks) {
    throw InvalidArgument(fmt::format("a job takes at most {} ranks, not {}", max_ranks, total_ranks(job)));
  }
  if (options.cpu_bind == "none") {
    job.bind = false;
  } else if (options.cpu_bind) {
    job.cpus = parse_cpu_lists(*options.cpu_bind);
    if (std::ssize(job.cpus) < job.ranks) {
      throw InvalidArgument(
          fmt::format("--cpu-bind has lists for {} ranks, but a host has {}", job.cpus.size(), job.ranks));
    }
    job.cpus.resize(job.ranks);
  }
}

std::string describe(const Job& job) {
  std::string text;
  for (const Program& program : job.programs) {
    const std::string from = job.programs.size() > 1 ? fmt::format(" from rank {}", program.first_rank) : "";
    text += fmt::format("command{}: {}\n", from, shell_text(program.command));
  }
  text += fmt::format("folder: {}\n", std::filesystem::current_path().string());
  if (job.copy) {
    text += fmt::format("{}: node rank {} of {}, with {} ranks; the first is on {}, at port {}\n", host_name(),
                        job.copy->node, job.copy->nodes, job.ranks, job.copy->master, job.copy->port);
  } else {
    int first = 0;
    for (const Host& host : job.hosts.empty() ? std::vector{Host{host_name(), job.ranks}} : job.hosts) {
      std::vector<int> ranks(host.ranks);
      std::iota(ranks.begin(), ranks.end(), std::exchange(first, first + host.ranks));
      text += fmt::format("{}: {}, {}\n", host.name, name_ranks(ranks),
                          host.via == Via::fork ? "here" : fmt::format("through {}", name(host.via)));
    }
  }
  for (std::size_t local = 0; local < job.cpus.size(); ++local) {
    text += fmt::format("local rank {}: CPUs {}\n", local, cpu_text(job.cpus[local]));
  }
  for (const LaunchCommand& launch_command : launch_commands_for(job, "INVITATION")) {
    if (launch_command.via != Via::fork) text += fmt::format("start: {}\n", shell_text(launch_command.command));
  }
  return printable_lines(text);
}

}  // namespace colligo::cli
