#include "comm/context.hpp"

#include <fmt/core.h>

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
#include "util/process.hpp"
#include "util/settings.hpp"
#include "util/shape.hpp"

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

Context::Context(Options options, Seams seams, const Context* before)
    : options_(std::move(options)), seams_(std::move(seams)), transport_(wanted_transport(options_.backend)) {
  if (!options_.timeout) options_.timeout = settings::default_timeout();
  const Duration timeout = *options_.timeout;
  if (timeout <= Duration::zero()) {
    throw InvalidArgument(fmt::format("colligo: init: the timeout must be positive, not {:g} s", seconds(timeout)));
  }
  const rendezvous::Placement place =
      before != nullptr ? rendezvous::Placement{*options_.rank, *options_.size, options_.store, before->token_}
                        : locate_and_warn(options_, timeout);
  if (place.size > host::max_job_ranks) {
    throw InvalidArgument(
        fmt::format("colligo: init: {} ranks are too many; a job takes {}", place.size, host::max_job_ranks));
  }
  options_.rank = place.rank;
  options_.size = place.size;
  options_.store = place.store;
  token_ = place.token;
  office_.emplace(door_->name(), place.rank, place.size);

  const auto job = std::make_shared<host::Job>();
  job->rank = place.rank;
  job->host_timeout = settings::read_seconds(settings::host_timeout, std::chrono::seconds(10));
  // In a reunion all are known to be at hand.
  meeting_timeout_ = before != nullptr ? std::min(timeout, job->host_timeout) : timeout;
  Card own = Card::draw(place.rank, place.size, door_->name());
  own.machine += seams_.machine;
  own.veteran = before != nullptr;
  const std::vector<Card> cards = meet(*place.store, own, meeting_timeout_, options_.interrupted);
  job->door = door_;
  job->secret = cards.front().nonce + token_;
  enrol(*job, cards);
  timeline_ = journal::Timeline::open({job->name(), place.rank, place.size, job->identities[place.rank].host_number});
  if (local_size_ < place.size) join_hosts(*job, own);

  host::Party everyone{job, {}, 0, std::vector<int>(place.size)};
  std::iota(everyone.members.begin(), everyone.members.end(), 0);
  const auto format = [&](const host::Segment& segment) { host::Roster::format(segment, local_size_); };
  const host::Segment seats = share({everyone, host::Roster::bytes_for(local_size_), format});
  job->roster = std::make_shared<const host::Roster>(seats, job->identities, place.rank);
  job_ = job;
  office_->serve(job_);
  if (job_->heartbeat) job_->heartbeat->await_links(std::min(timeout, job_->host_timeout / 2));
  departure_ = std::make_shared<const Departure>(*job_->roster, job_->heartbeat.get());
}

void Context::enrol(host::Job& job, const std::vector<Card>& cards) {
  const bool reunion = std::ranges::any_of(cards, &Card::veteran);
  std::map<std::string, std::vector<int>> machines;
  std::set<health::Id> processes;
  for (const Card& card : cards) {
    std::vector<int>& neighbours = machines[card.machine];
    if (card.rank == job.rank) local_rank_ = static_cast<int>(neighbours.size());
    neighbours.push_back(card.rank);
    if (neighbours.size() > host::max_ranks) {
      throw InvalidArgument(fmt::format("colligo: init: host {} has more than {} ranks, which is too many",
                                        card.identity.host, host::max_ranks));
    }
    job.identities.push_back(card.identity);
    job.identities.back().host_number = neighbours.front();
    processes.insert(job.ids.emplace_back(Digest().add(card.machine).add(card.identity.pid).value()));
    if (reunion && !card.veteran) newcomers_.push_back(card.rank);
  }
  local_size_ = static_cast<int>(machines[cards[job.rank].machine].size());

  // Ranks that cannot be told apart by their processes, such as threads, are known only within this job.
  const bool distinct = processes.size() == cards.size();
  job.board = distinct ? host::Board::of_this_process() : std::make_shared<host::Board>();
  for (const Card& card : cards) {
    if (!distinct) job.ids[card.rank] = Digest().add(card.identity.door).value();
    job.ranks[job.ids[card.rank]] = card.rank;
  }
}

/// Only now that the job is known to span hosts does a port open, so the ranks meet again to learn each other's.
void Context::join_hosts(host::Job& job, Card card) {
  card.addresses = rendezvous::local_addresses();
  job.switchboard =
      std::make_shared<net::Switchboard>(net::Switchboard::Setup{card.rank, job.name(), job.secret, job.host_timeout});
  card.port = job.switchboard->port();

  std::vector<net::Contact> contacts;
  std::vector<int> hosts;
  for (const Card& other : meet(*options_.store, card, meeting_timeout_, options_.interrupted)) {
    if (other.identity.door != job.identities[other.rank].door) {
      throw PeerLost(fmt::format("colligo: init: rank {} was replaced while the job met", other.rank), {other.rank});
    }
    hosts.push_back(job.identities[other.rank].host_number);
    contacts.push_back({hosts.back(), other.port, other.addresses});
  }
  job.switchboard->set_contacts(std::move(contacts));
  job.heartbeat = std::make_shared<net::Heartbeat>(job.switchboard, card.rank, hosts);
}

host::Segment Context::share(const Request& request) {
  const host::Party& party = request.party;
  const auto first = std::ranges::min_element(party.members, {},
                                              [&](int rank) { return std::pair(!party.job->is_local(rank), rank); });
  if (*first != options_.rank) return seams_.map(await(request, party.rank_of(*first)).memory);

  const host::Parcel parcel{party.key, host::create_memory(request.bytes)};
  host::Segment segment = seams_.map(parcel.memory);
  request.prepare(segment);
  hand_out(request, parcel);
  return segment;
}

void Context::hand_out(const Request& request, const host::Parcel& parcel) {
  const host::Party& party = request.party;
  Stopwatch stopwatch;
  for (int member = 0; member < party.size(); ++member) {
    const int in_job = party.members[member];
    if (in_job == options_.rank || !party.job->is_local(in_job)) continue;
    // A member who is gone is passed over: the others find that out together, in the memory that they now share.
    while (host::Door::deliver(party.job->identities[in_job].door, party.job->secret, parcel) ==
           host::Door::Answer::busy) {
      keep_waiting(request, stopwatch.read(), member);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

host::Parcel Context::await(const Request& request, int founder) {
  const host::Party& party = request.party;
  const int sender = party.members[founder];
  Stopwatch stopwatch;
  std::optional<host::Inquest> inquest;
  if (job_)
    inquest.emplace(host::Inquest::Case{party, 0, "while forming", *options_.timeout, [](int) { return true; }, false});
  for (bool gone = false;;) {
    // Once more after the founder has gone, for what it sent before.
    const Duration limit = gone || (inquest && inquest->busy()) ? Duration::zero() : tick;
    if (auto parcel = door_->collect(party.job->secret, party.key, limit)) return std::move(*parcel);
    if (gone) {
      rendezvous::declare_bystander();
      throw PeerLost(headline(request, party.introduce(founder) + " has died or left"), {founder});
    }
    keep_waiting(request, inquest ? Duration::zero() : stopwatch.read(), founder);
    if (inquest) {
      const auto failure = inquest->pursue({stopwatch.read(), {founder}, true, std::chrono::milliseconds(1)});
      if (failure) std::rethrow_exception(failure->error());
    }
    gone = job_ ? job_->loss(sender).fate != health::Fate::present
                : !host::Door::answers(party.job->identities[sender].door);
    gone = gone || (request.deserted && request.deserted(sender));
  }
}

void Context::keep_waiting(const Request& request, Duration lasted, int member) const {
  if (request.watch) request.watch();
  if (options_.interrupted && !on_library_thread() && options_.interrupted())
    throw Aborted(headline(request, "interrupted"));
  if (const Duration timeout = job_ ? *options_.timeout : meeting_timeout_; lasted >= timeout) {
    throw Timeout(headline(request, fmt::format("timed out after {:g} s waiting for {}{}", seconds(timeout),
                                                request.party.introduce(member),
                                                job_ ? "" : "; do all ranks run as one user, with one COLLIGO_TOKEN?")),
                  {member});
  }
}

std::string Context::headline(const Request& request, const std::string& text) const {
  return job_ ? request.party.headline("while forming", text) : "colligo: init: " + text;
}

}  // namespace colligo::context
