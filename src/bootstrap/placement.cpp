#include "bootstrap/placement.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <colligo/error.hpp>

#include "bootstrap/exit_watch.hpp"
#include "bootstrap/hosts.hpp"
#include "bootstrap/launchers.hpp"
#include "bootstrap/mpi.hpp"
#include "bootstrap/program.hpp"
#include "bootstrap/secondary_failure.hpp"
#include "bootstrap/slow_init_warning.hpp"
#include "bootstrap/socket_store.hpp"
#include "util/log.hpp"
#include "util/process.hpp"
#include "util/settings.hpp"

namespace colligo::bootstrap {
namespace {

std::string under(const Launch& launch) { return launch.launcher.empty() ? "" : " under " + launch.launcher; }

Placement identify(const Options& options, const Launch& launch) {
  const auto rank = options.rank ? options.rank : launch.rank;
  const auto size = options.size ? options.size : launch.size;
  if (size && *size < 1) throw InvalidArgument(fmt::format("the job's size must be at least 1, not {}", *size));
  if (rank && !size) {
    throw InvalidArgument(
        fmt::format("this process is rank {}{}, but the job's size is unknown: set WORLD_SIZE, or give init the size",
                    *rank, under(launch)));
  }
  if (!rank && size.value_or(1) > 1) {
    throw InvalidArgument(
        fmt::format("the job has {} ranks{}, but this process's rank is unknown: set RANK, or give init the rank",
                    size.value_or(1), under(launch)));
  }
  Placement placement{rank.value_or(0), size.value_or(1), options.store, settings::read(settings::token).value_or("")};
  if (placement.rank < 0 || placement.rank >= placement.size) {
    throw InvalidArgument(fmt::format("rank {} is out of range for a job of size {}", placement.rank, placement.size));
  }
  return placement;
}

/// Whether the job has ranks on other hosts, if its launcher says.
std::optional<bool> spans_hosts(const Launch& launch) {
  if (launch.hosts) return *launch.hosts > 1;
  if (launch.local_size && launch.size) return *launch.local_size < *launch.size;
  return std::nullopt;
}

/// Candidate names for rank 0's host. Empty if the job is on this host alone, or if no name is known.
std::vector<std::string> first_host(const Launch& launch) {
  const auto spans = spans_hosts(launch);
  if (spans == false) return {};
  std::vector<std::string> names = launch.first_host();
  // Ignores a loopback MASTER_ADDR, which normally means a job on one host. But rank 0's host may be given "localhost"
  // in a job of several, by the user of torchrun or by Kubeflow, whose pod for rank 0 is named JOB-master-0.
  const bool kubeflow = settings::read("KUBERNETES_SERVICE_HOST") && host_name().ends_with("-master-0");
  const auto master = settings::read("MASTER_ADDR");
  if (master && (!names_loopback(*master) || ((spans || kubeflow) && launch.launcher == "torchrun")))
    names.push_back(*master);
  return names;
}

/// Uses MPI to find the job's size or rank 0's address, if the options and the launcher do not give them. Otherwise MPI
/// is not touched, since a process can initialise it only once.
class MpiBootstrap {
 public:
  /// Fills in `launch.size` from MPI, if MPI is needed and usable.
  MpiBootstrap(const Options& options, Launch& launch, Duration timeout) : timeout_(timeout) {
    const bool has_place = options.store || !options.address.empty() || spans_hosts(launch) == false;
    // Skips MPI if the caller overrides the rank or size. That is a different job, which some of MPI's processes may
    // not be joining.
    const bool renumbered =
        (options.rank && options.rank != launch.rank) || (options.size && launch.size && options.size != launch.size);
    if (!launch.serves_mpi || renumbered || launch.size == 1 || (has_place && (launch.size || options.size))) return;
    try {
      const SlowInitWarning warning(launch.job + launch.parent, "MPI to start, which needs every rank to call init");
      const auto world = mpi_world(timeout);
      if (!world) return;
      // Checks MPI against the launcher. An MPI library that does not match it makes each process a job of size 1.
      usable_ = world->rank == launch.rank && world->size == launch.size.value_or(options.size.value_or(world->size)) &&
                world->size >= launch.local_size.value_or(1);
      if (usable_) launch.size = world->size;
      trouble_ = "the MPI library that was found does not suit this launcher";
    } catch (const InvalidArgument& error) {
      trouble_ = error.what();
    }
  }

  bool usable() const { return usable_; }
  const std::string& trouble() const { return trouble_; }

  /// Rank 0 serves the store, on a free port unless `options` gives one, and broadcasts its address through MPI. The
  /// other ranks connect to it.
  std::shared_ptr<Store> open_store(const Placement& placement, const Options& options, const Launch& launch) const {
    const SlowInitWarning warning(launch.job + launch.parent,
                                  "rank 0's address, which MPI passes on once ranks have called init");
    Descriptor listener;
    if (placement.rank == 0) listener = control::Endpoint::anywhere(options.port.value_or(0)).listen();
    if (placement.rank == 0 && !listener) throw_errno("listen for the other ranks");
    const std::string invitation = mpi_broadcast(listener ? invitation_to(listener, random_token()) : "", timeout_);
    const StoreAddress store_address = invited_store_address(invitation, "rank 0's store", placement.token);
    return listener ? serve(store_address, std::move(listener), placement.size)
                    : join(store_address, placement.rank, timeout_, options.interrupted);
  }

 private:
  Duration timeout_;
  bool usable_ = false;
  std::string trouble_ = "no MPI library was found that suits this launcher";
};

/// The address of rank 0's store, from the `address` and `port` given to init. Rank 0 binds exactly a numeric address.
/// For a host name it listens on all interfaces, because the name may resolve to loopback on that host only; if the job
/// is known to be on one host, it listens on loopback.
StoreAddress store_address_at(const std::string& address, int port, const Launch& launch, const Placement& placement) {
  const bool numeric =
      address.find(':') != std::string::npos || address.find_first_not_of("0123456789.") == std::string::npos;
  const bool exact = numeric || names_loopback(address) || spans_hosts(launch) == false;
  StoreAddress store_address =
      exact ? tcp_store_address(address, port, placement.token) : host_store_address({address}, port, placement.token);
  if (!numeric && exact && !names_loopback(address))
    store_address.endpoints = control::Endpoint::resolve(control::loopback, port);
  store_address.name = fmt::format("rank 0's store at {}:{}", address, port);
  return store_address;
}

StoreAddress find_store_address(const Options& options, const Launch& launch, const Placement& placement,
                                const MpiBootstrap& mpi) {
  if (!options.address.empty()) return store_address_at(options.address, options.port.value_or(0), launch, placement);
  const std::vector<std::string> names = first_host(launch);
  const bool spans = spans_hosts(launch) == true;
  if (spans && names.empty()) {
    throw InvalidArgument(fmt::format(
        "rank {} of {}{} does not know rank 0's host{}: set MASTER_ADDR{} on all ranks, or give init an address and a "
        "port",
        placement.rank, placement.size, under(launch), launch.serves_mpi ? fmt::format(" ({})", mpi.trouble()) : "",
        launch.job.empty() && !options.port ? " and MASTER_PORT" : ""));
  }
  if (options.port) {
    return names.empty() ? store_address_at(control::loopback, *options.port, launch, placement)
                         : host_store_address(names, *options.port, placement.token);
  }
  const std::string& job = names.empty() && !launch.parent.empty() ? launch.parent : launch.job;
  if (job.empty()) {
    throw InvalidArgument(
        fmt::format("rank {} of {} does not know where its job meets: start it with a launcher such as `colligo "
                    "run`, set MASTER_PORT, or give init a port or a store",
                    placement.rank, placement.size));
  }
  if (!names.empty()) return job_store_address(names, job, placement.token);
  // A Unix socket admits only one user. A token that was set by hand may join several users' ranks, so use a port.
  if (launch.by_hand && !placement.token.empty()) return job_store_address({control::loopback}, job, placement.token);
  return local_store_address(job, placement.token);
}

/// Serves the store on rank 0, and waits for it on the other ranks.
std::shared_ptr<Store> open_rank_0_store(const StoreAddress& store_address, const Placement& placement,
                                         const Options& options, Duration timeout) {
  std::optional<SlowInitWarning> warning;
  if (placement.rank != 0) {
    warning.emplace(store_address.name, fmt::format("rank 0 to call init: cannot reach {}", store_address.name));
  }
  ExitWatch exit_watch(placement.rank, placement.size);
  return meet(store_address, placement.rank, placement.size, timeout, [&] {
    if (!exit_watch.poll()) return options.interrupted && options.interrupted();
    report_secondary_failure();
    throw exit_watch.error();
  });
}

}  // namespace

Placement locate(const Options& options, Duration timeout) {
  if (options.store && (options.port || !options.address.empty())) {
    throw InvalidArgument("give init a store, or an address and a port, but not both");
  }
  if (!options.address.empty() && !options.port) {
    throw InvalidArgument(fmt::format("init was given the address {:?} but no port", options.address));
  }
  const bool self_sufficient = options.size == 1 || (options.rank && options.size && (options.store || options.port));
  Launch launch = self_sufficient ? Launch() : find_launch();
  const MpiBootstrap mpi(options, launch, timeout);
  Placement placement = identify(options, launch);
  if (settings::read(settings::one_program)) placement.program = program_identity();
  const auto log_store = [&](std::string_view store) {
    log_at(LogLevel::info, placement.rank, "job of {}, launcher {}, rendezvous through {}", placement.size,
           launch.launcher.empty() ? "none" : launch.launcher, store);
  };
  if (placement.store) return log_store("the caller's store"), placement;

  placement.server = StoreServer::rank_0;
  if (placement.size == 1) {
    // A job of one rank uses no port, but rejects a bad port or token as a larger job would.
    if (options.port) tcp_store_address(control::loopback, *options.port, placement.token, true);
    log_store("nothing");
    placement.store = private_store();
  } else if (!launch.store.empty() && !options.port) {
    log_store("the launcher's store");
    placement.server = StoreServer::launcher;
    placement.store = join(launchers_store_address(launch.store, placement.token), -1, timeout, options.interrupted);
  } else if (mpi.usable() && options.address.empty() && spans_hosts(launch) != false) {
    log_store("rank 0's store, whose address MPI passes on");
    placement.store = mpi.open_store(placement, options, launch);
  } else {
    const StoreAddress store_address = find_store_address(options, launch, placement, mpi);
    log_store(store_address.name);
    const bool named_by_parent = !launch.parent.empty() && store_address.hosts.empty();
    if (placement.token.empty() && (options.port || (launch.job_is_port && !named_by_parent)))
      placement.program = program_identity();
    placement.store = open_rank_0_store(store_address, placement, options, timeout);
  }
  return placement;
}

}  // namespace colligo::bootstrap
