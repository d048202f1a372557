#include "comm/runtime.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <map>
#include <numeric>

#include "bootstrap/addresses.hpp"
#include "bootstrap/cards.hpp"
#include "bootstrap/placement.hpp"
#include "bootstrap/slow_init_warning.hpp"
#include "comm/rendezvous.hpp"
#include "comm/warnings.hpp"
#include "control/endpoint.hpp"
#include "fault/finalize_guard.hpp"
#include "fault/heartbeat.hpp"
#include "trace/trace_writer.hpp"
#include "transport/shm/layout.hpp"
#include "transport/tcp/striping.hpp"
#include "util/digest.hpp"
#include "util/log.hpp"
#include "util/process.hpp"
#include "util/settings.hpp"
#include "util/shape.hpp"

namespace colligo::comm {

namespace {

Backend wanted_transport(Backend option) {
  const auto setting = settings::read(settings::transport);
  const Backend wanted = is_transport(option) || !setting ? option : backend_named(*setting);
  if (is_transport(wanted)) return backend_named(name(wanted));  // If it is missing, the error says what to install.
  if (setting && wanted != Backend::automatic) {
    throw InvalidArgument(fmt::format("{} must be auto, tcp, ucx or mpi, not {:?}", settings::transport, *setting));
  }
  return Backend::automatic;
}

/// A rendezvous in which the ranks of each host share one read of the list.
std::vector<PeerRecord> rendezvous_by_host(Store& store, const PeerRecord& mine, RendezvousOptions options) {
  SharedMemoryRelay relay(mine);
  options.relay = &relay;
  return rendezvous(store, mine, options);
}

}  // namespace

Runtime::Runtime(Options options, TestHooks test_hooks, const Runtime* before)
    : options_(std::move(options)), test_hooks_(std::move(test_hooks)), transport_(wanted_transport(options_.backend)) {
  read_log_level();
  if (!options_.timeout) options_.timeout = settings::default_timeout();
  const Duration timeout = *options_.timeout;
  if (timeout <= Duration::zero()) {
    throw InvalidArgument(fmt::format("colligo: init: the timeout must be positive, not {:g} s", seconds(timeout)));
  }
  const bootstrap::Placement place =
      before != nullptr ? bootstrap::Placement{*options_.rank, *options_.size, options_.store, before->token_}
                        : locate_and_warn(options_, timeout);
  if (place.size > shm::max_job_ranks) {
    throw InvalidArgument(
        fmt::format("colligo: init: {} ranks are too many; a job takes {}", place.size, shm::max_job_ranks));
  }
  options_.rank = place.rank;
  options_.size = place.size;
  options_.store = place.store;
  token_ = place.token;
  control_service_.emplace(fd_exchange_->name(), place.rank, place.size);

  const auto job = std::make_shared<fault::PeerTable>();
  job->rank = place.rank;
  job->host_timeout = settings::read_seconds(settings::host_timeout, std::chrono::seconds(10));
  // In a regrow, the survivors and their replacements are all known to be waiting, so a short timeout is enough.
  rendezvous_timeout_ = before != nullptr ? std::min(timeout, job->host_timeout) : timeout;
  PeerRecord own = PeerRecord::of_this_process(place.rank, place.size, fd_exchange_->name());
  own.machine += test_hooks_.machine;
  own.survivor = before != nullptr;
  own.group = options_.name;
  own.program = place.program;
  own.encrypt = settings::read_flag(settings::encrypt, true);
  bootstrap::ExitWatch exit_watch(place.rank, place.size,
                                  place.server == bootstrap::StoreServer::launcher ? place.store : nullptr);
  const std::vector<PeerRecord> records =
      rendezvous_by_host(*place.store, own,
                         {.timeout = rendezvous_timeout_,
                          .interrupted = options_.interrupted,
                          .fresh = own.survivor || place.server == bootstrap::StoreServer::rank_0,
                          .exit_watch = own.survivor ? nullptr : &exit_watch});
  job->fd_exchange = fd_exchange_;
  job->secret = records.front().nonce + token_;
  enrol(*job, records);
  trace_writer_ =
      trace::TraceWriter::open({job->name(), place.rank, place.size, job->peer_infos[place.rank].host_number});
  log_at(LogLevel::info, place.rank, "version {}, host {:?}, pid {}, local rank {} of {}", own.version,
         own.peer_info.host, own.peer_info.pid, local_rank_, local_size_);
  if (local_size_ < place.size) join_hosts(*job, own);

  fault::RankMap everyone{job, {}, 0, std::vector<int>(place.size)};
  std::iota(everyone.members.begin(), everyone.members.end(), 0);
  const auto format = [&](const shm::Segment& segment) { fault::LocalLiveness::format(segment, local_size_); };
  std::optional<bootstrap::SlowInitWarning> warning;
  if (local_rank_ > 0) {
    warning.emplace(job->name(),
                    fmt::format("shared memory from {}; do all ranks have the same {}?",
                                everyone.introduce(job->peer_infos[place.rank].host_number), settings::token));
  }
  const shm::Segment local_ranks = share({everyone, fault::LocalLiveness::bytes_for(local_size_), format});
  warning.reset();
  job->liveness = std::make_shared<const fault::LocalLiveness>(local_ranks, job->peer_infos, place.rank);
  job_ = job;
  control_service_->serve(job_);
  if (job_->heartbeat) job_->heartbeat->await_links(std::min(timeout, job_->host_timeout / 2));
  finalize_guard_ = std::make_shared<const fault::FinalizeGuard>(*job_->liveness, job_->heartbeat.get());
}

void Runtime::enrol(fault::PeerTable& job, const std::vector<PeerRecord>& records) {
  const bool regrowing = std::ranges::any_of(records, &PeerRecord::survivor);
  std::map<std::pair<std::string, std::string>, std::vector<int>> hosts;  // The ranks that can share memory.
  std::set<fault::Id> processes;
  for (const PeerRecord& record : records) {
    std::vector<int>& neighbours = hosts[{record.machine, record.user}];
    if (record.rank == job.rank) local_rank_ = static_cast<int>(neighbours.size());
    neighbours.push_back(record.rank);
    if (neighbours.size() > shm::max_ranks) {
      throw InvalidArgument(fmt::format("colligo: init: host {} has more than {} ranks, which is too many",
                                        record.peer_info.host, shm::max_ranks));
    }
    job.peer_infos.push_back(record.peer_info);
    job.peer_infos.back().host_number = neighbours.front();
    processes.insert(
        job.ids.emplace_back(Digest().add(record.machine).add(record.user).add(record.peer_info.pid).value()));
    if (regrowing && !record.survivor) newcomers_.push_back(record.rank);
  }
  local_size_ = static_cast<int>(hosts[{records[job.rank].machine, records[job.rank].user}].size());

  // A rank's id normally identifies its process, so that jobs in one process can share a status registry. If some ranks
  // share a process (as threads), ids come from the socket names, and each rank gets a private registry.
  const bool distinct = processes.size() == records.size();
  job.registry = distinct ? fault::StatusRegistry::of_this_process() : std::make_shared<fault::StatusRegistry>();
  for (const PeerRecord& record : records) {
    if (!distinct) job.ids[record.rank] = Digest().add(record.peer_info.fd_exchange).value();
    job.ranks[job.ids[record.rank]] = record.rank;
  }
}

/// Opens a TCP port, and runs a second rendezvous to exchange ports and addresses. No port is opened until the first
/// rendezvous has shown that the job spans hosts.
void Runtime::join_hosts(fault::PeerTable& job, PeerRecord record) {
  record.addresses = bootstrap::local_addresses();
  job.connections = std::make_shared<control::ConnectionManager>(
      control::ConnectionManager::Setup{record.rank, job.name(), job.secret, job.host_timeout, record.encrypt});
  control_service_->listen(*job.connections);
  record.port = job.connections->port();
  log_at(LogLevel::info, record.rank, "listens for other hosts on port {} at {}", record.port,
         fmt::join(record.addresses, ", "));

  std::vector<control::PeerAddress> peer_addresses;
  std::vector<int> hosts;
  bootstrap::ExitWatch exit_watch(record.rank, record.size);
  const RendezvousOptions again{rendezvous_timeout_, options_.interrupted, true,
                                record.survivor ? nullptr : &exit_watch};
  for (PeerRecord& other : rendezvous_by_host(*options_.store, record, again)) {
    if (other.peer_info.fd_exchange != job.peer_infos[other.rank].fd_exchange) {
      throw PeerLost(fmt::format("colligo: init: rank {} was restarted during init", other.rank), {other.rank});
    }
    // Another user's rank on this machine counts as on another host. The machine may have no address but loopback.
    if (other.machine == record.machine && other.user != record.user)
      other.addresses.insert(other.addresses.begin(), control::loopback);
    hosts.push_back(job.peer_infos[other.rank].host_number);
    job.addresses.push_back(other.addresses);
    peer_addresses.push_back({hosts.back(), other.port, other.addresses});
  }
  job.connections->set_peer_addresses(std::move(peer_addresses));
  job.rpc_pool = std::make_shared<control::RpcPool>(job.connections);
  tcp_ = std::make_shared<transport::TcpStriping>(job.connections, record.rank, bootstrap::further_paths);
  job.heartbeat = std::make_shared<fault::Heartbeat>(job.connections, record.rank, hosts);
}

}  // namespace colligo::comm
