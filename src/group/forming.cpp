// How a group comes to be.
#include <fmt/core.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <numeric>

#include "base/blame.hpp"
#include "base/digest.hpp"
#include "group/arguments.hpp"
#include "group/state.hpp"
#include "net/heartbeat.hpp"
#include "net/transports.hpp"

namespace colligo::group {
namespace {

/// What a member tells the others when they first meet.
struct Introduction {
  std::uint64_t order;
  Backend transport;
  bool invariant;
  bool rdma;
};

template <class View>
void require_unanimous(host::Turn& turn, const std::vector<Introduction>& all, std::string_view trouble, View view) {
  std::vector<Camp> camps;
  for (int rank = 0; rank < std::ssize(all); ++rank) enlist(camps, view(all[rank]), rank);
  if (camps.size() <= 1) return;
  std::string text(trouble);
  for (const Camp& camp : camps) text += fmt::format("\n  {}: {}", name_ranks(camp.ranks), camp.view);
  turn.link().fail({host::Fault::mismatch, minority(camps), turn.link().headline(turn.subject(), text)});
}

/// The job's ranks of a group's members on this host, as the one who made their memory lists them.
std::span<std::uint16_t> listed_in(const host::Segment& memory, std::size_t count) {
  return std::span(host::Layout(memory.get(), static_cast<int>(count)).commons().members).first(count);
}

}  // namespace

Group init(const Options& options, context::Seams seams) {
  const auto context = std::make_shared<context::Context>(options, std::move(seams));
  std::vector<int> everyone(*context->options().size);
  std::iota(everyone.begin(), everyone.end(), 0);
  const State::Charter charter{context, options.name, 1, everyone};
  return State::form(charter, charter.share_memory());
}

bool State::Charter::deserted(int in_job) const {
  if (parent == nullptr) return false;
  return parent->gone(static_cast<int>(std::ranges::find(parent->members(), in_job) - parent->members().begin()));
}

host::Segment State::Charter::share_memory() const {
  std::vector<int> locals = members;
  std::erase_if(locals, [&](int member) { return !context->roster()->is_local(member); });
  // While it waits for the memory, this rank has no link yet to answer a roll call with. But it is not late.
  const auto heartbeat = locals.size() < members.size() ? context->heartbeat() : nullptr;
  if (heartbeat) {
    heartbeat->with([&](health::Monitor& monitor) { monitor.join(key, {[] { return 0; }, [](const auto&) {}}); });
  }
  return context->share({
      .key = key,
      .members = members,
      .bytes = host::Layout(nullptr, static_cast<int>(locals.size())).bytes(),
      .title = fmt::format("colligo: group \"{}\", while forming", name),
      .prepare =
          [&](const host::Segment& memory) { std::ranges::copy(locals, listed_in(memory, locals.size()).begin()); },
      .watch = [&] { raise_if(parent_error()); },
      .deserted = [&](int member) { return deserted(member); },
  });
}

Group State::form(const Charter& charter, const host::Segment& segment) {
  const context::Context& context = *charter.context;
  const auto is_local = [&](int member) { return context.roster()->is_local(member); };
  // This host's members go by the order in the memory, so that no two take one seat even if they disagree.
  std::vector<int> members = charter.members;
  const auto locals = listed_in(segment, std::ranges::count_if(members, is_local));
  for (std::size_t rank = 0, seat = 0; rank < members.size(); ++rank) {
    if (is_local(members[rank])) members[rank] = locals[seat++];
  }
  const int rank = static_cast<int>(std::ranges::find(members, *context.options().rank) - members.begin());
  const auto heartbeat = locals.size() < members.size() ? context.heartbeat() : nullptr;

  const std::shared_ptr<State> state(new State(charter, {charter.name, charter.key, members, rank, segment,
                                                         context.roster(), heartbeat, context.options().interrupted}),
                                     release);
  if (const auto error = outcome_of([&] { state->meet(charter); })) {
    state->give_up(error);
    raise_if(charter.parent_error());
    raise_if(error);
  }
  return Group(state);
}

void State::meet(const Charter& charter) {
  const bool spans_hosts = std::ssize(link_->locals()) < link_->size();
  turn_.begin(Kind::barrier, *context_->options().timeout);
  turn_.watch = [&] { raise_if(charter.parent_error()); };
  turn_.deserted = [&](int rank) { return charter.deserted(link_->members()[rank]); };

  Digest order;
  for (const int member : charter.members) order.add(member);
  const Backend wanted = context_->transport();
  const std::array own{Introduction{order.value(), wanted, context_->options().placement_invariant,
                                    spans_hosts && wanted == Backend::automatic && net::has_rdma()}};
  std::vector<Introduction> all(link_->size());
  if (spans_hosts) {
    network_.emplace(*context_, turn_, collectives_, key_).introduce(own, all);
  } else {
    collectives_.run({Kind::all_gather, all, own});
  }
  turn_.deserted = nullptr;
  require_unanimous(turn_, all, "the members are listed in different orders",
                    [](const auto& other) { return fmt::format("order {:016x}", other.order); });
  require_unanimous(turn_, all, "ranks ask for different routes", [](const auto& other) {
    return fmt::format("transport {}{}", name(other.transport), other.invariant ? ", placement invariant" : "");
  });

  // Once all have come, all of this host have taken their seats in the roster.
  const bool crowded = context_->roster()->crowded();
  const auto tuning = context_->seams().tuning.value_or(host::Tuning::choose(collectives_.steps().size(), crowded));
  link_->set_crowded(crowded);
  collectives_.tune(tuning);
  if (network_) {
    const Backend best = std::ranges::all_of(all, &Introduction::rdma) ? Backend::ucx : Backend::tcp;
    const bool chosen = wanted != Backend::automatic;
    courier_->connect(network_->settle(chosen ? wanted : best, chosen, tuning));
  }
  turn_.watch = [this] {
    if (network_) network_->progress();
  };
}

Group State::subgroup(const std::vector<int>& ranks) {
  check_origin();
  if (const std::string refusal = check_members(ranks, link_->rank(), link_->size()); !refusal.empty()) {
    throw InvalidArgument(link_->headline("subgroup", refusal));
  }
  raise_if(link_->error());

  Charter charter{context_, {}, 0, {}, link_.get()};
  for (const int rank : ranks) {
    charter.members.push_back(link_->members()[rank]);
    charter.name += fmt::format("{}{}", charter.name.empty() ? "" : ",", charter.members.back());
  }
  constexpr std::size_t max_name = 60;
  if (charter.name.size() > max_name) charter.name = charter.name.substr(0, charter.name.rfind(',', max_name)) + ",...";

  // The key ignores the order, so that members who disagree on it meet, and are told.
  std::vector<int> sorted = charter.members;
  std::ranges::sort(sorted);
  Digest set;
  set.add(key_);
  for (const int member : sorted) set.add(member);
  std::unique_lock lock(mutex_);
  if (shut_down_) throw Aborted(link_->headline("subgroup", "the group has been shut down"));
  charter.key = Digest(set).add(subgroups_[set.value()]++).value();
  lock.unlock();

  host::Segment segment;
  if (const auto error = outcome_of([&] { segment = charter.share_memory(); })) {
    // Nobody knows of this attempt, so the next must take its place.
    lock.lock();
    --subgroups_[set.value()];
    raise_if(error);
  }
  return form(charter, segment);
}

}  // namespace colligo::group
