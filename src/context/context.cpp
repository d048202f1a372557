#include "context/context.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <colligo/error.hpp>

#include "base/process.hpp"
#include "base/settings.hpp"
#include "context/meeting.hpp"
#include "host/layout.hpp"
#include "rendezvous/placement.hpp"

namespace colligo::context {

Context::Context(Options options, Seams seams) : options_(std::move(options)), seams_(std::move(seams)) {
  if (!options_.timeout) options_.timeout = settings::default_timeout();
  const Duration timeout = *options_.timeout;
  if (timeout <= Duration::zero()) {
    throw InvalidArgument(fmt::format("colligo: init: the timeout must be positive, not {:g} s", seconds(timeout)));
  }
  const rendezvous::Placement place = rendezvous::locate(options_, timeout);
  if (place.size > host::max_ranks) {
    throw InvalidArgument(
        fmt::format("colligo: init: {} ranks are too many; a host takes {}", place.size, host::max_ranks));
  }
  options_.rank = place.rank;
  options_.size = place.size;
  options_.store = place.store;

  const auto cards =
      meet(*place.store, Card::draw(place.rank, place.size, door_.name()), timeout, options_.interrupted);
  secret_ = cards.front().nonce + place.token;
  std::vector<int> everyone;
  for (const Card& card : cards) {
    identities_.push_back(card.identity);
    everyone.push_back(card.rank);
  }
  const auto format = [&](const host::Segment& segment) { host::Roster::format(segment, place.size); };
  const host::Segment seats = share({0, everyone, host::Roster::bytes_for(place.size), "colligo: init", format});
  roster_ = std::make_shared<const host::Roster>(seats, identities_, place.rank);
}

host::Segment Context::share(const Request& request) {
  const int founder = static_cast<int>(std::ranges::min_element(request.members) - request.members.begin());
  if (request.members[founder] != options_.rank) return seams_.map(await(request, founder).memory);

  const host::Parcel parcel{request.key, host::create_memory(request.bytes)};
  host::Segment segment = seams_.map(parcel.memory);
  request.prepare(segment);
  hand_out(request, parcel);
  return segment;
}

void Context::hand_out(const Request& request, const host::Parcel& parcel) {
  const Deadline deadline(*options_.timeout);
  for (int member = 0; member < static_cast<int>(request.members.size()); ++member) {
    if (request.members[member] == options_.rank) continue;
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
      throw PeerLost(fmt::format("{}: {} has died or left", request.title, introduce(request, founder)), {founder});
    }
    keep_waiting(request, deadline, founder);
    gone = roster_ ? roster_->presence(sender) >= host::Presence::left : !host::Door::answers(identities_[sender].door);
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
