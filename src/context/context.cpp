#include "context/context.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <map>

#include "base/process.hpp"
#include "base/settings.hpp"
#include "base/shape.hpp"
#include "context/departure.hpp"
#include "context/meeting.hpp"
#include "host/layout.hpp"
#include "net/heartbeat.hpp"
#include "rendezvous/addresses.hpp"
#include "rendezvous/bystander.hpp"
#include "rendezvous/placement.hpp"

namespace colligo::context {

namespace {

Backend wanted_transport(Backend option) {
  const auto setting = settings::read(settings::transport);
  const Backend wanted = is_transport(option) || !setting ? option : backend_named(*setting);
  if (is_transport(wanted)) return backend_named(name(wanted));  // Which says what to install.
  if (setting && wanted != Backend::automatic) {
    throw InvalidArgument(fmt::format("{} must be auto, tcp, ucx or mpi, not \"{}\"", settings::transport, *setting));
  }
  return Backend::automatic;
}

}  // namespace

Context::Context(Options options, Seams seams)
    : options_(std::move(options)), seams_(std::move(seams)), transport_(wanted_transport(options_.backend)) {
  if (!options_.timeout) options_.timeout = settings::default_timeout();
  const Duration timeout = *options_.timeout;
  if (timeout <= Duration::zero()) {
    throw InvalidArgument(fmt::format("colligo: init: the timeout must be positive, not {:g} s", seconds(timeout)));
  }
  const rendezvous::Placement place = rendezvous::locate(options_, timeout);
  if (place.size > host::max_job_ranks) {
    throw InvalidArgument(
        fmt::format("colligo: init: {} ranks are too many; a job takes {}", place.size, host::max_job_ranks));
  }
  options_.rank = place.rank;
  options_.size = place.size;
  options_.store = place.store;

  Card own = Card::draw(place.rank, place.size, door_.name());
  own.machine += seams_.machine;
  const std::vector<Card> cards = meet(*place.store, own, timeout, options_.interrupted);
  secret_ = cards.front().nonce + place.token;
  std::map<std::string, std::vector<int>> machines;
  std::vector<int> everyone;
  for (const Card& card : cards) {
    std::vector<int>& neighbours = machines[card.machine];
    if (card.rank == place.rank) local_rank_ = static_cast<int>(neighbours.size());
    neighbours.push_back(card.rank);
    if (neighbours.size() > host::max_ranks) {
      throw InvalidArgument(fmt::format("colligo: init: host {} has more than {} ranks, which is too many",
                                        card.identity.host, host::max_ranks));
    }
    identities_.push_back(card.identity);
    identities_.back().host_number = neighbours.front();
    everyone.push_back(card.rank);
  }
  local_size_ = static_cast<int>(machines[own.machine].size());
  if (machines.size() > 1) join_hosts(own, cards.front().identity.door);

  const auto format = [&](const host::Segment& segment) { host::Roster::format(segment, local_size_); };
  const host::Segment seats = share({0, everyone, host::Roster::bytes_for(local_size_), "colligo: init", format});
  roster_ = std::make_shared<const host::Roster>(seats, identities_, place.rank);
  departure_ = std::make_shared<const Departure>(*roster_, heartbeat_.get());
}

/// Only now that the job is known to span hosts does a port open, so the ranks meet again to learn each other's.
void Context::join_hosts(Card card, const std::string& job) {
  const Duration host_timeout = settings::read_seconds(settings::host_timeout, std::chrono::seconds(10));
  card.addresses = rendezvous::local_addresses();
  switchboard_ = std::make_shared<net::Switchboard>(net::Switchboard::Setup{card.rank, job, secret_, host_timeout});
  card.port = switchboard_->port();

  std::vector<net::Contact> contacts;
  std::vector<int> hosts;
  for (const Card& other : meet(*options_.store, card, *options_.timeout, options_.interrupted)) {
    hosts.push_back(identities_[other.rank].host_number);
    contacts.push_back({hosts.back(), other.port, other.addresses});
  }
  switchboard_->set_contacts(std::move(contacts));
  heartbeat_ = std::make_shared<net::Heartbeat>(switchboard_, card.rank, hosts);
}

host::Segment Context::share(const Request& request) {
  const auto first =
      std::ranges::min_element(request.members, {}, [&](int rank) { return std::pair(!is_local(rank), rank); });
  if (*first != options_.rank)
    return seams_.map(await(request, static_cast<int>(first - request.members.begin())).memory);

  const host::Parcel parcel{request.key, host::create_memory(request.bytes)};
  host::Segment segment = seams_.map(parcel.memory);
  request.prepare(segment);
  hand_out(request, parcel);
  return segment;
}

void Context::hand_out(const Request& request, const host::Parcel& parcel) {
  const Deadline deadline(*options_.timeout);
  for (int member = 0; member < static_cast<int>(request.members.size()); ++member) {
    if (request.members[member] == options_.rank || !is_local(request.members[member])) continue;
    // A member who is gone is passed over: the others find that out together, in the memory that they now share.
    while (host::Door::deliver(identities_[request.members[member]].door, secret_, parcel) ==
           host::Door::Answer::busy) {
      keep_waiting(request, deadline, member);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

host::Parcel Context::await(const Request& request, int founder) {
  const Deadline deadline(*options_.timeout);
  const int sender = request.members[founder];
  for (bool gone = false;;) {
    // Once more after the founder has gone, for what it sent before.
    if (auto parcel = door_.collect(secret_, request.key, gone ? Duration::zero() : tick)) return std::move(*parcel);
    if (gone) {
      rendezvous::declare_bystander();
      throw PeerLost(fmt::format("{}: {} has died or left", request.title, introduce(request, founder)), {founder});
    }
    keep_waiting(request, deadline, founder);
    gone = roster_ ? roster_->presence(sender) >= host::Presence::left : !host::Door::answers(identities_[sender].door);
    gone = gone || (request.deserted && request.deserted(sender));
  }
}

void Context::keep_waiting(const Request& request, const Deadline& deadline, int member) const {
  if (request.watch) request.watch();
  if (options_.interrupted && !on_library_thread() && options_.interrupted())
    throw Aborted(request.title + ": interrupted");
  if (deadline.passed()) {
    throw Timeout(fmt::format("{}: timed out after {:g} s waiting for {}{}", request.title, seconds(*options_.timeout),
                              introduce(request, member),
                              roster_ ? "" : "; do all ranks run as one user, with one COLLIGO_TOKEN?"),
                  {member});
  }
}

std::string Context::introduce(const Request& request, int member) const {
  const int in_job = request.members[member];
  return fmt::format("rank {} {}", member, identities_[in_job].whereabouts(member, in_job));
}

}  // namespace colligo::context
