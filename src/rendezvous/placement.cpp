#include "rendezvous/placement.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <colligo/error.hpp>

#include "base/process.hpp"
#include "base/settings.hpp"
#include "rendezvous/launchers.hpp"
#include "rendezvous/socket_store.hpp"

namespace colligo::rendezvous {
namespace {

Placement identify(const Options& options, const Launch& launch) {
  const auto rank = options.rank ? options.rank : launch.rank;
  const auto size = options.size ? options.size : launch.size;
  if (size && *size < 1) throw InvalidArgument(fmt::format("the job's size must be at least 1, not {}", *size));
  if (rank && !size) {
    throw InvalidArgument(
        fmt::format("this process is rank {}{}, but the job's size is unknown: set WORLD_SIZE, or give init the size",
                    *rank, launch.launcher.empty() ? "" : " under " + launch.launcher));
  }
  if (!rank && size.value_or(1) > 1) {
    throw InvalidArgument(fmt::format(
        "the job has {} ranks, but this process's rank is unknown: set RANK, or give init the rank", size.value_or(1)));
  }
  Placement placement{rank.value_or(0), size.value_or(1), options.store, settings::read(settings::token).value_or("")};
  if (placement.rank < 0 || placement.rank >= placement.size) {
    throw InvalidArgument(fmt::format("rank {} is out of range for a job of size {}", placement.rank, placement.size));
  }
  return placement;
}

/// Whether `host` names another machine. Only an address of this one can be bound.
bool is_remote(const std::string& host) {
  if (host == host_name()) return false;
  try {
    return std::ranges::none_of(Endpoint::resolve(host, 0), [](const Endpoint& at) { return bool(at.bind()); });
  } catch (const InvalidArgument&) {
    return false;  // A name that resolves to nothing is no evidence.
  }
}

/// Why the job must have ranks on other hosts, by the best witness that there is; empty if nothing says so.
std::string evidence_of_other_hosts(const Launch& launch, int size) {
  if (launch.hosts) {
    return *launch.hosts > 1 ? fmt::format("{} started it on {} hosts", launch.launcher, *launch.hosts) : "";
  }
  if (launch.local_size) {
    if (*launch.local_size >= launch.size.value_or(size)) return {};
    return fmt::format("{} started only {} of its ranks here", launch.launcher, *launch.local_size);
  }
  const auto master = settings::read("MASTER_ADDR");
  return master && is_remote(*master) ? fmt::format("MASTER_ADDR={} is another host", *master) : "";
}

void require_one_host(const Launch& launch, int size) {
  if (const std::string evidence = evidence_of_other_hosts(launch, size); !evidence.empty()) {
    throw InvalidArgument(fmt::format("this job spans hosts ({}), and Colligo runs on one host only", evidence));
  }
}

/// Needs no port, which the launcher or torch may hold, and leaves no file.
Venue local_venue(const Launch& launch, const std::string& token) {
  const std::string name = fmt::format("colligo-store-{}-{:016x}", geteuid(), std::hash<std::string>()(launch.job));
  return {{Endpoint::abstract(name)}, fmt::format("rank 0's store for this job ({})", launch.job), token};
}

}  // namespace

Placement locate(const Options& options, Duration timeout) {
  const bool addressed = options.port || !options.address.empty();
  if (options.store && addressed) throw InvalidArgument("give init a store, or an address and a port, but not both");
  if (addressed && !options.port) {
    throw InvalidArgument(fmt::format("init was given the address \"{}\" but no port", options.address));
  }
  const bool self_sufficient = options.size == 1 || (options.rank && options.size && (options.store || addressed));
  const Launch launch = self_sufficient ? Launch() : find_launch();
  Placement placement = identify(options, launch);
  if (placement.store) return placement;

  const auto meet_at = [&](const Venue& venue) {
    return meet(venue, placement.rank, placement.size, timeout, options.interrupted);
  };
  if (options.port) {
    if (!self_sufficient && placement.size > 1) require_one_host(launch, placement.size);
    const std::string address = options.address.empty() ? "127.0.0.1" : options.address;
    Venue venue = tcp_venue(address, *options.port, placement.token, placement.size == 1);
    venue.name = fmt::format("rank 0's store at {}:{}", address, *options.port);
    placement.store = placement.size == 1 ? private_store() : meet_at(venue);
  } else if (placement.size == 1) {
    placement.store = private_store();
  } else if (!launch.store.empty()) {
    placement.store = join(launchers_venue(launch.store, placement.token), timeout, options.interrupted);
  } else {
    require_one_host(launch, placement.size);
    if (launch.job.empty()) {
      throw InvalidArgument(
          fmt::format("rank {} of {} does not know where its job meets: start it with a launcher such as `colligo "
                      "run`, set MASTER_PORT, or give init a port or a store",
                      placement.rank, placement.size));
    }
    placement.store = meet_at(local_venue(launch, placement.token));
  }
  return placement;
}

}  // namespace colligo::rendezvous
