#include "comm/context.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <map>
#include <numeric>

#include "bootstrap/addresses.hpp"
#include "bootstrap/placement.hpp"
#include "bootstrap/secondary_failure.hpp"
#include "comm/rendezvous.hpp"
#include "comm/warnings.hpp"
#include "fault/finalize_guard.hpp"
#include "fault/hang_detector.hpp"
#include "fault/heartbeat.hpp"
#include "trace/trace_writer.hpp"
#include "transport/shm/layout.hpp"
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
    throw InvalidArgument(fmt::format("{} must be auto, tcp, ucx or mpi, not \"{}\"", settings::transport, *setting));
  }
  return Backend::automatic;
}

}  // namespace

Context::Context(Options options, TestHooks test_hooks, const Context* before)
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
  PeerRecord own = PeerRecord::draw(place.rank, place.size, fd_exchange_->name());
  own.machine += test_hooks_.machine;
  own.survivor = before != nullptr;
  const std::vector<PeerRecord> records = meet(*place.store, own, rendezvous_timeout_, options_.interrupted);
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
  const shm::Segment local_ranks = share({everyone, fault::LocalLiveness::bytes_for(local_size_), format});
  job->liveness = std::make_shared<const fault::LocalLiveness>(local_ranks, job->peer_infos, place.rank);
  job_ = job;
  control_service_->serve(job_);
  if (job_->heartbeat) job_->heartbeat->await_links(std::min(timeout, job_->host_timeout / 2));
  finalize_guard_ = std::make_shared<const fault::FinalizeGuard>(*job_->liveness, job_->heartbeat.get());
}

void Context::enrol(fault::PeerTable& job, const std::vector<PeerRecord>& records) {
  const bool reunion = std::ranges::any_of(records, &PeerRecord::survivor);
  std::map<std::string, std::vector<int>> machines;
  std::set<fault::Id> processes;
  for (const PeerRecord& record : records) {
    std::vector<int>& neighbours = machines[record.machine];
    if (record.rank == job.rank) local_rank_ = static_cast<int>(neighbours.size());
    neighbours.push_back(record.rank);
    if (neighbours.size() > shm::max_ranks) {
      throw InvalidArgument(fmt::format("colligo: init: host {} has more than {} ranks, which is too many",
                                        record.peer_info.host, shm::max_ranks));
    }
    job.peer_infos.push_back(record.peer_info);
    job.peer_infos.back().host_number = neighbours.front();
    processes.insert(job.ids.emplace_back(Digest().add(record.machine).add(record.peer_info.pid).value()));
    if (reunion && !record.survivor) newcomers_.push_back(record.rank);
  }
  local_size_ = static_cast<int>(machines[records[job.rank].machine].size());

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
void Context::join_hosts(fault::PeerTable& job, PeerRecord record) {
  record.addresses = bootstrap::local_addresses();
  job.connections = std::make_shared<control::ConnectionManager>(
      control::ConnectionManager::Setup{record.rank, job.name(), job.secret, job.host_timeout});
  control_service_->listen(*job.connections);
  record.port = job.connections->port();
  log_at(LogLevel::info, record.rank, "listens for other hosts on port {} at {}", record.port,
         fmt::join(record.addresses, ", "));

  std::vector<control::PeerAddress> peer_addresses;
  std::vector<int> hosts;
  for (const PeerRecord& other : meet(*options_.store, record, rendezvous_timeout_, options_.interrupted)) {
    if (other.peer_info.fd_exchange != job.peer_infos[other.rank].fd_exchange) {
      throw PeerLost(fmt::format("colligo: init: rank {} was restarted during init", other.rank), {other.rank});
    }
    hosts.push_back(job.peer_infos[other.rank].host_number);
    peer_addresses.push_back({hosts.back(), other.port, other.addresses});
  }
  job.connections->set_peer_addresses(std::move(peer_addresses));
  job.heartbeat = std::make_shared<fault::Heartbeat>(job.connections, record.rank, hosts);
}

shm::Segment Context::share(const Request& request) {
  const fault::RankMap& rank_map = request.rank_map;
  const auto first = std::ranges::min_element(rank_map.members, {},
                                              [&](int rank) { return std::pair(!rank_map.job->is_local(rank), rank); });
  if (*first != options_.rank) return test_hooks_.map(await(request, rank_map.rank_of(*first)).memory);

  const shm::FdMessage fd_message{rank_map.context_id, shm::create_memory(request.bytes)};
  shm::Segment segment = test_hooks_.map(fd_message.memory);
  request.prepare(segment);
  distribute(request, fd_message);
  return segment;
}

void Context::distribute(const Request& request, const shm::FdMessage& fd_message) {
  const fault::RankMap& rank_map = request.rank_map;
  Stopwatch stopwatch;
  for (int member = 0; member < rank_map.size(); ++member) {
    const int in_job = rank_map.members[member];
    if (in_job == options_.rank || !rank_map.job->is_local(in_job)) continue;
    // Retry only while the member is busy, and skip one that has exited. The other members detect that loss together,
    // through the segment that they now share.
    while (shm::FdExchange::deliver(rank_map.job->peer_infos[in_job].fd_exchange, rank_map.job->secret, fd_message) ==
           shm::FdExchange::Answer::busy) {
      keep_waiting(request, stopwatch.read(), member);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

/// Waits for the segment from `founder`, the group rank of the member that creates it.
shm::FdMessage Context::await(const Request& request, int founder) {
  const fault::RankMap& rank_map = request.rank_map;
  const int sender = rank_map.members[founder];
  Stopwatch stopwatch;
  std::optional<fault::HangDetector> hang_detector;
  if (job_)
    hang_detector.emplace(
        fault::HangDetector::Config{rank_map, 0, "while forming", *options_.timeout, [](int) { return true; }, false});
  for (bool gone = false;;) {
    // After the founder has gone, poll once more without waiting: it may have sent the segment before it left.
    const Duration limit = gone || (hang_detector && hang_detector->busy()) ? Duration::zero() : tick;
    if (auto fd_message = fd_exchange_->collect(rank_map.job->secret, rank_map.context_id, limit))
      return std::move(*fd_message);
    if (gone) {
      bootstrap::report_secondary_failure();
      throw PeerLost(headline(request, rank_map.introduce(founder) + " has died or left"), {founder});
    }
    keep_waiting(request, hang_detector ? Duration::zero() : stopwatch.read(), founder);
    if (hang_detector) {
      const auto failure = hang_detector->poll_once({stopwatch.read(), {founder}, true, std::chrono::milliseconds(1)});
      if (failure) std::rethrow_exception(failure->error());
    }
    gone = job_ ? job_->loss(sender).peer_state != transport::PeerState::present
                : !shm::FdExchange::answers(rank_map.job->peer_infos[sender].fd_exchange);
    gone = gone || (request.deserted && request.deserted(sender));
  }
}

void Context::keep_waiting(const Request& request, Duration lasted, int member) const {
  if (request.watch) request.watch();
  if (options_.interrupted && !on_library_thread() && options_.interrupted())
    throw Aborted(headline(request, "interrupted"));
  if (const Duration timeout = job_ ? *options_.timeout : rendezvous_timeout_; lasted >= timeout) {
    throw Timeout(headline(request, fmt::format("timed out after {:g} s waiting for {}{}", seconds(timeout),
                                                request.rank_map.introduce(member),
                                                job_ ? "" : "; do all ranks run as one user, with one COLLIGO_TOKEN?")),
                  {member});
  }
}

std::string Context::headline(const Request& request, const std::string& text) const {
  return job_ ? request.rank_map.headline("while forming", text) : "colligo: init: " + text;
}

}  // namespace colligo::comm
