#include "comm/transport_selector.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>

#include "transport/plugins.hpp"
#include "transport/tcp/tcp.hpp"
#include "util/digest.hpp"
#include "util/shape.hpp"

namespace colligo::group {
namespace {

struct Lacking {
  std::string text;
  std::vector<int> ranks;
};

}  // namespace

Network::Network(const context::Context& context, host::Turn& turn, host::Collectives& local, std::uint64_t key)
    : context_(context),
      turn_(turn),
      local_(local),
      key_(key),
      tuning_(host::Tuning::choose(1, {})),
      usual_(&add_way(Backend::tcp, open_tcp(0, true))) {
  // Until the members have compared their lists, only their ranks in the job are common ground.
  const host::Link& link = turn.link();
  std::vector<std::vector<int>> singles;
  singles.reserve(link.size());
  for (int rank = 0; rank < link.size(); ++rank) singles.push_back({rank});
  std::ranges::sort(singles, {}, [&](const std::vector<int>& single) { return link.members()[single[0]]; });
  usual_->hierarchy.emplace(Topology(std::move(singles), link.rank()), usual_->port, nullptr, tuning_);
}

Network::Way& Network::add_way(Backend transport, std::unique_ptr<net::Channel> channel) {
  net::Port::Manners manners{[this] { return turn_.link().pace(); }, std::bind_front(&Network::patience, this)};
  return ways_.try_emplace(transport, std::move(channel), std::move(manners)).first->second;
}

Hierarchy& Network::furnish(Way& way) {
  const host::Link& link = turn_.link();
  // With every rank a host of its own, the tree over hosts is the one tree over all ranks.
  std::vector<int> hosts = link.members();
  if (!context_.options().placement_invariant) {
    for (int& host : hosts) host = context_.job()->identities[host].host_number;
  }
  Topology topology = Topology::of(hosts, link.rank());
  host::Collectives* const local = topology.alone() ? nullptr : &local_;
  return way.hierarchy.emplace(std::move(topology), way.port, local, tuning_);
}

std::unique_ptr<net::Channel> Network::open_tcp(int purpose, bool paired) const {
  using Mode = net::TcpChannel::Mode;
  auto channel = std::make_unique<net::TcpChannel>(context_.job()->switchboard, Digest().add(key_).add(purpose).value(),
                                                   *context_.options().rank, paired ? Mode::paired : Mode::mail);
  channel->connect(turn_.link().members());
  return channel;
}

/// Throws the same `Lacking` on all ranks if any of them lacks the transport.
std::unique_ptr<net::Channel> Network::open_fabric(Backend transport) {
  const host::Link& link = turn_.link();
  std::unique_ptr<net::Channel> channel;
  std::string own;
  try {
    channel = net::open_channel(transport, {*context_.options().timeout, context_.job()->switchboard->reached_at()});
    own = fmt::format("+{}", channel->address());
  } catch (const Error& error) {
    own = fmt::format("-{}", error.what());
  }

  std::vector<std::size_t> lengths(link.size());
  lengths[link.rank()] = own.size();
  usual().run({.kind = Kind::all_gather, .output = lengths, .input = std::span(lengths).subspan(link.rank(), 1)});
  std::vector<std::string> addresses;
  addresses.reserve(lengths.size());
  for (const std::size_t length : lengths) addresses.emplace_back(length, '\0');
  usual().run({.kind = Kind::all_gather, .output = addresses, .input = own});

  std::vector<int> lacking;
  for (int rank = 0; rank < link.size(); ++rank) {
    if (addresses[rank].front() == '-') lacking.push_back(rank);
    addresses[rank].erase(0, 1);
  }
  if (!lacking.empty()) {
    throw Lacking{fmt::format("{}: {}", link.introduce(lacking[0]), addresses[lacking[0]]), lacking};
  }
  channel->connect(addresses, link.rank());
  return channel;
}

void Network::introduce(ConstBuffer own, Buffer all) { usual().run({Kind::all_gather, all, own}); }

std::unique_ptr<net::Channel> Network::settle(Backend transport, bool required, const host::Tuning& tuning) {
  tuning_ = tuning;
  furnish(*usual_);
  try {
    if (transport != Backend::tcp) {
      std::unique_ptr<net::Channel> mail = open_fabric(transport);
      usual_ = &add_way(transport, open_fabric(transport));
      furnish(*usual_);
      return mail;
    }
  } catch (const Lacking& lacking) {
    if (required) throw InvalidArgument(turn_.link().headline(turn_.subject(), lacking.text), lacking.ranks);
  }
  return open_tcp(1, false);
}

Hierarchy* Network::way_for(const Call& call, std::string& refusal) {
  const Backend transport = call.backend.value_or(Backend::automatic);
  const auto known = ways_.find(transport);
  if (!is_transport(transport) || (known != ways_.end() && &known->second == usual_)) return &usual();
  // Ranks that chose different transports would never hear of each other there.
  usual().agree(call, 0);
  try {
    Way& way = known != ways_.end() ? known->second : add_way(transport, open_fabric(transport));
    return way.hierarchy ? &*way.hierarchy : &furnish(way);
  } catch (const Lacking& lacking) {
    refusal = lacking.text;
    return nullptr;
  }
}

void Network::progress() {
  for (auto& entry : ways_) entry.second.port.progress();
}

void Network::close() {
  for (auto& entry : ways_) entry.second.port.close();
}

// News of a rank's end and its last message take different roads, and so do a broken link and the reason for it.
// Either alone gets a moment for the other to come.
Duration Network::patience(net::Channel& channel, const net::Port::Batch& batch, bool moved) {
  host::Link& link = turn_.link();
  // Look for trouble first and at the links second: what was sent before a failure may still complete this call.
  const host::Turn::Outlook outlook = turn_.outlook();
  if (outlook.failed) channel.progress();
  std::vector<int> missing;
  std::vector<int> lost;
  std::vector<int> silent;
  const net::Port::Posted* broken = nullptr;
  for (const net::Port::Posted& posted : batch) {
    if (posted.request.state == net::Request::State::done) continue;
    missing.push_back(posted.peer);
    const bool gone = turn_.gone(posted.peer);
    if (posted.request.state == net::Request::State::broken) {
      broken = &posted;
      if (gone) lost.push_back(posted.peer);
    } else if (gone && !(posted.receiving && channel.hears(posted.peer))) {
      silent.push_back(posted.peer);
    }
  }
  if (missing.empty()) return Duration::zero();

  if (moved || (silent.empty() && broken == nullptr)) grace_.reset();
  if (!grace_ && (!silent.empty() || broken != nullptr)) grace_ = Clock::now();
  // A link that breaks with no death behind it mostly means that a failure is on its way, perhaps over many hops.
  if (grace_ && Clock::now() - *grace_ > host::Link::news_delay * (silent.empty() ? 10 : 1)) {
    lost.insert(lost.end(), silent.begin(), silent.end());
    if (lost.empty() && broken != nullptr) link.fail(link.severed(turn_.title(), broken->peer, broken->request.reason));
  }
  return turn_.judge(outlook, std::move(lost), missing);
}

}  // namespace colligo::group
