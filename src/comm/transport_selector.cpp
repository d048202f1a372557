#include "comm/transport_selector.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>

#include "comm/fabric_probe.hpp"
#include "transport/plugins.hpp"
#include "transport/tcp/striping.hpp"
#include "transport/tcp/tcp.hpp"
#include "util/digest.hpp"
#include "util/log.hpp"
#include "util/shape.hpp"

namespace colligo::comm {
namespace {

struct TransportUnavailable {
  std::string text;
  std::vector<int> ranks;
};

}  // namespace

TransportSelector::TransportSelector(const Runtime& runtime, coll::OpMonitor& op_monitor, coll::Collectives& local,
                                     std::uint64_t key)
    : runtime_(runtime),
      op_monitor_(op_monitor),
      local_(local),
      key_(key),
      tuning_(shm::Tuning::choose(1, {})),
      default_route_(&add_route(Backend::tcp, runtime.tcp().open(key, op_monitor.comm_state().members()))) {
  // Start with a topology in which each rank is its own host, sorted by job rank. Members may still disagree on their
  // ranks in the group, until they have compared their lists.
  const fault::CommState& comm_state = op_monitor.comm_state();
  std::vector<std::vector<int>> singles;
  singles.reserve(comm_state.size());
  for (int rank = 0; rank < comm_state.size(); ++rank) singles.push_back({rank});
  std::ranges::sort(singles, {}, [&](const std::vector<int>& single) { return comm_state.members()[single[0]]; });
  default_route_->hierarchy.emplace(coll::Topology(std::move(singles), comm_state.rank()), default_route_->net, nullptr,
                                    tuning_);
}

TransportSelector::Route& TransportSelector::add_route(Backend transport,
                                                       std::unique_ptr<transport::Transport> instance) {
  coll::NetPrimitives::WaitPolicy wait_policy{[this] { return op_monitor_.comm_state().spin_policy(); },
                                              std::bind_front(&TransportSelector::time_left, this)};
  return routes_.try_emplace(transport, std::move(instance), std::move(wait_policy)).first->second;
}

coll::Hierarchy& TransportSelector::build_hierarchy(Route& route) {
  const fault::CommState& comm_state = op_monitor_.comm_state();
  // For `placement_invariant`, treat each rank as its own host. The tree over hosts is then one fixed tree over ranks.
  std::vector<int> hosts = comm_state.members();
  if (!comm_state.placement_invariant()) {
    for (int& host : hosts) host = runtime_.job()->peer_infos[host].host_number;
  }
  coll::Topology topology = coll::Topology::of(hosts, comm_state.rank());
  coll::Collectives* const local = topology.alone() ? nullptr : &local_;
  return route.hierarchy.emplace(std::move(topology), route.net, local, tuning_);
}

/// Opens UCX or MPI, all-gathers the addresses and connects. If any rank cannot open it, all throw the same
/// `TransportUnavailable`.
std::unique_ptr<transport::Transport> TransportSelector::open_fabric(Backend transport) {
  const fault::CommState& comm_state = op_monitor_.comm_state();
  std::unique_ptr<transport::Transport> instance;
  std::string own;
  try {
    instance = transport::open_transport(transport, {comm_state.timeout(), runtime_.job()->connections->reached_at(),
                                                     runtime_.job()->size(), runtime_.local_size()});
    own = fmt::format("+{}", instance->address());
  } catch (const Error& error) {
    own = fmt::format("-{}", error.what());
  }

  std::vector<std::size_t> lengths(comm_state.size());
  lengths[comm_state.rank()] = own.size();
  default_route().run(
      {.kind = Kind::all_gather, .output = lengths, .input = std::span(lengths).subspan(comm_state.rank(), 1)});
  std::vector<std::string> addresses;
  addresses.reserve(lengths.size());
  for (const std::size_t length : lengths) addresses.emplace_back(length, '\0');
  default_route().run({.kind = Kind::all_gather, .output = addresses, .input = own});

  std::vector<int> lacking;
  for (int rank = 0; rank < comm_state.size(); ++rank) {
    if (addresses[rank].front() == '-') lacking.push_back(rank);
    addresses[rank].erase(0, 1);
  }
  if (!lacking.empty()) {
    throw TransportUnavailable{fmt::format("{}: {}", comm_state.introduce(lacking[0]), addresses[lacking[0]]), lacking};
  }
  instance->connect(addresses, comm_state.rank());
  return instance;
}

/// As `open_fabric`, but also throws unless a message gets from each host to the next. An active RDMA port shows only
/// that a cable is plugged in: the hosts may be on separate fabrics, or RoCE may not be routed.
std::unique_ptr<transport::Transport> TransportSelector::open_tested_fabric(Backend transport) {
  const fault::CommState& comm_state = op_monitor_.comm_state();
  std::vector<int> hosts = comm_state.members();
  for (int& host : hosts) host = runtime_.job()->peer_infos[host].host_number;
  FabricProbe probe(open_fabric(transport), coll::Topology::of(hosts, comm_state.rank()));
  // Half of the time after which a silent host counts as lost, and within the time that the peers wait for this rank.
  const Duration limit = std::min(runtime_.job()->host_timeout, comm_state.timeout()) / 2;
  const std::array<std::uint8_t, 1> own{probe.run(limit, [&] { return comm_state.failed(); })};
  std::vector<std::uint8_t> passed(comm_state.size());
  default_route().run({Kind::all_gather, passed, own});

  std::vector<int> failed;
  for (int rank = 0; rank < comm_state.size(); ++rank) {
    if (passed[rank] == 0) failed.push_back(rank);
  }
  if (failed.empty()) return probe.release();
  const std::string text = fmt::format("{} could not exchange a message with another host within {:g} s",
                                       comm_state.rank_map().introduce(failed), seconds(limit));
  if (comm_state.rank() == 0) {
    log_warning(comm_state.headline(op_monitor_.subject(),
                                    fmt::format("warning: using tcp, because over {} {}", name(transport), text)));
  }
  throw TransportUnavailable{text, failed};
}

void TransportSelector::introduce(ConstBuffer own, Buffer all) { default_route().run({Kind::all_gather, all, own}); }

void TransportSelector::settle(Backend transport, bool required, const shm::Tuning& tuning) {
  tuning_ = tuning;
  build_hierarchy(*default_route_);
  try {
    if (transport != Backend::tcp) {
      default_route_ = &add_route(transport, required ? open_fabric(transport) : open_tested_fabric(transport));
      default_transport_ = transport;
      build_hierarchy(*default_route_);
    }
  } catch (const TransportUnavailable& lacking) {
    if (required)
      throw InvalidArgument(op_monitor_.comm_state().headline(op_monitor_.subject(), lacking.text), lacking.ranks);
    log_at(LogLevel::info, *runtime_.options().rank, "falls back from {} to tcp: {}", name(transport), lacking.text);
  }
}

std::unique_ptr<transport::Transport> TransportSelector::open_for_messages() {
  if (default_transport_ == Backend::tcp) {
    auto instance =
        std::make_unique<transport::TcpTransport>(runtime_.job()->connections, Digest().add(key_).value(),
                                                  *runtime_.options().rank, transport::TcpTransport::Mode::messages);
    instance->connect(op_monitor_.comm_state().members());
    return instance;
  }
  try {
    return open_fabric(default_transport_);
  } catch (const TransportUnavailable& lacking) {
    throw Error(op_monitor_.comm_state().headline(op_monitor_.subject(), lacking.text), lacking.ranks);
  }
}

coll::Hierarchy* TransportSelector::route_for(const Call& call, std::string& refusal) {
  const Backend transport = call.backend.value_or(Backend::automatic);
  const auto known = routes_.find(transport);
  if (!is_transport(transport) || (known != routes_.end() && &known->second == default_route_)) return &default_route();
  // Compare the call on the default route first. Ranks that chose different transports would otherwise wait for each
  // other until the timeout.
  default_route().agree(call, 0);
  try {
    Route& route = known != routes_.end() ? known->second : add_route(transport, open_fabric(transport));
    return route.hierarchy ? &*route.hierarchy : &build_hierarchy(route);
  } catch (const TransportUnavailable& lacking) {
    refusal = lacking.text;
    return nullptr;
  }
}

void TransportSelector::progress() {
  for (auto& entry : routes_) entry.second.net.progress();
}

void TransportSelector::close() {
  for (auto& [transport, route] : routes_) {
    if (!op_monitor_.comm_state().failed()) route.net.linger();
    route.net.close();
  }
}

// Called while `batch` is incomplete: fails the group if a peer is lost or late, and otherwise returns how long to
// wait.
//
// News of a peer's exit travels separately from its last message, and a broken connection may show before the failure
// that caused it. So either sign starts a grace period, `grace_`, in which the rest can arrive.
Duration TransportSelector::time_left(transport::Transport& instance, const coll::NetPrimitives::Batch& batch,
                                      bool moved) {
  fault::CommState& comm_state = op_monitor_.comm_state();
  // Read the failure state before polling the transport: data sent before a failure may still complete this call.
  const coll::OpMonitor::Outlook outlook = op_monitor_.outlook();
  if (outlook.failed) instance.progress();
  std::vector<int> missing;
  std::vector<int> lost;
  std::vector<int> silent;
  const coll::NetPrimitives::Posted* broken = nullptr;
  for (const coll::NetPrimitives::Posted& posted : batch) {
    if (posted.request.state == transport::Request::State::done) continue;
    missing.push_back(posted.peer);
    const bool gone = op_monitor_.gone(posted.peer);
    if (posted.request.state == transport::Request::State::broken) {
      broken = &posted;
      if (gone) lost.push_back(posted.peer);
    } else if (gone && !(posted.receiving && comm_state.may_have_sent(posted.peer) && instance.hears(posted.peer))) {
      silent.push_back(posted.peer);
    }
  }
  if (missing.empty()) return Duration::zero();

  if (moved || (silent.empty() && broken == nullptr)) grace_.reset();
  if (!grace_ && (!silent.empty() || broken != nullptr)) grace_ = Clock::now();
  // Wait ten times as long if a connection broke but no peer is known to have gone. That usually means that a failure
  // report is still in transit, perhaps over many hops.
  if (grace_ && Clock::now() - *grace_ > fault::CommState::gossip_delay * (silent.empty() ? 10 : 1)) {
    lost.insert(lost.end(), silent.begin(), silent.end());
    if (lost.empty() && broken != nullptr)
      comm_state.fail(comm_state.connection_failure(op_monitor_.title(), broken->peer, broken->request.reason));
  }
  if (moved) op_monitor_.note_transfer();
  return op_monitor_.judge(outlook, std::move(lost), missing);
}

}  // namespace colligo::comm
