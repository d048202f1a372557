// How a group comes to be.
#include <fmt/core.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <numeric>

#include "comm/arguments.hpp"
#include "comm/communicator.hpp"
#include "transport/plugins.hpp"
#include "transport/shm/numa.hpp"
#include "util/digest.hpp"
#include "util/rank_format.hpp"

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
  const std::string text = std::string(trouble) + list_views(camps);
  turn.link().fail({host::Fault::mismatch, minority(camps), turn.link().headline(turn.subject(), text)});
}

/// The job's ranks of a group's members on this host, as the one who made their memory lists them.
std::span<std::uint16_t> listed_in(const host::Segment& memory, std::size_t count) {
  return std::span(host::Layout(memory.get(), static_cast<int>(count)).commons().members).first(count);
}

void list(const std::vector<int>& locals, const host::Segment& memory) {
  std::ranges::copy(locals, listed_in(memory, locals.size()).begin());
}

std::vector<int> locals_of(const host::Party& party) {
  std::vector<int> locals = party.members;
  std::erase_if(locals, [&](int member) { return !party.job->is_local(member); });
  return locals;
}

std::size_t bytes_for(const std::vector<int>& locals) {
  return host::Layout(nullptr, static_cast<int>(locals.size())).bytes();
}

/// Asks for this rank's rings and slots to be on the NUMA node of their readers.
void place_near_readers(const host::Link& link) {
  std::vector<int> nodes;
  for (const int rank : link.locals()) nodes.push_back(link.party().job->roster->node(link.members()[rank]));
  std::ranges::for_each(host::sitings(link.layout(), nodes, link.seat(link.rank())), host::prefer);
}

}  // namespace

Group init(const Options& options, context::Seams seams) {
  return State::form_world(std::make_shared<context::Context>(options, std::move(seams)));
}

Group State::form_world(const std::shared_ptr<context::Context>& context) {
  Charter charter{context, context->options().name, Digest().add(context->job()->name()).value(),
                  std::vector<int>(context->job()->size())};
  std::iota(charter.members.begin(), charter.members.end(), 0);
  charter.newcomers = context->newcomers();
  return form(charter, charter.share_memory());
}

void State::Charter::watch() const {
  raise_if(parent_error());
  // Members that could not form the group have gone on to shrink it, and may share no memory with this one. Their
  // reason gets a moment to show here too.
  if (context->office().disputed_for(key) > host::Link::news_delay)
    throw Aborted(party().headline("while forming", "other members have given it up"));
}

bool State::Charter::deserted(int in_job) const {
  if (parent == nullptr) return false;
  return parent->gone(static_cast<int>(std::ranges::find(parent->members(), in_job) - parent->members().begin()));
}

host::Segment State::Charter::share_memory() const {
  const host::Party own = party();
  const std::vector<int> locals = locals_of(own);
  // While it waits for the memory, this rank has no link yet to show. But it is not late.
  const host::Board::Pin<host::Board::GroupEntry> pin(*own.job->board, {own.job.get(), key, [this] {
                                                                          return health::Progress{key, name};
                                                                        }});
  try {
    return context->share({
        .party = own,
        .bytes = bytes_for(locals),
        .prepare = [&](const host::Segment& memory) { list(locals, memory); },
        .watch = [&] { watch(); },
        .deserted = [&](int member) { return deserted(member); },
    });
  } catch (const Error& error) {
    // The parent's failure is numbered as in the parent.
    if (!parent_error()) own.job->board->excuse({own.ids(error.culprits()), error.what()});
    throw;
  }
}

std::shared_ptr<State> State::create(const Charter& charter, const host::Segment& segment) {
  // This host's members go by the order in the memory, so that no two take one seat even if they disagree.
  host::Party party = charter.party();
  auto listed = listed_in(segment, locals_of(party).size()).begin();
  for (int& member : party.members) {
    if (party.job->is_local(member)) member = *listed++;
  }
  return {new State(charter, {std::move(party), segment, charter.context->options().interrupted}), release};
}

Group State::form(const Charter& charter, const host::Segment& segment) {
  const std::shared_ptr<State> state = create(charter, segment);
  if (const auto error = state->try_to_meet(charter)) {
    raise_if(charter.parent_error());
    raise_if(error);
  }
  return Group(state);
}

/// A member that is lost now leaves the others with a failed group, not with an error: some may have the group
/// already, and all must shrink the same one.
Group State::form_regardless(const Charter& charter) {
  host::Segment segment;
  std::optional<host::Failure> failure;
  try {
    segment = charter.share_memory();
  } catch (const Error& error) {
    failure = host::Failure::of(error);
    const std::vector<int> locals = locals_of(charter.party());
    segment = host::map_memory(host::create_memory(bytes_for(locals)));
    list(locals, segment);
  }
  const std::shared_ptr<State> state = create(charter, segment);
  if (failure) {
    state->link_->report(*failure);
  } else {
    state->try_to_meet(charter);
  }
  return Group(state);
}

std::exception_ptr State::try_to_meet(const Charter& charter) {
  std::exception_ptr error = outcome_of([&] { meet(charter); });
  turn_.deserted = nullptr;
  turn_.watch = [this] {
    if (network_) network_->progress();
  };
  error ? give_up(error) : board_.go_on();
  turn_.end();
  return error;
}

void State::meet(const Charter& charter) {
  const bool spans_hosts = link_->party().spans_hosts();
  turn_.begin(Kind::barrier, *context_->options().timeout);
  link_->journal().trace_to(context_->timeline(), charter.key, link_->name(), link_->members());
  auto span = link_->journal().begin(0, journal::Entry::forming());
  turn_.watch = [&] { charter.watch(); };
  turn_.deserted = [&](int rank) { return charter.deserted(link_->members()[rank]); };

  Digest order;
  for (const int member : charter.members) order.add(member);
  const Backend wanted = context_->transport();
  const std::array own{Introduction{order.value(), wanted, context_->options().placement_invariant,
                                    spans_hosts && wanted == Backend::automatic && net::has_rdma()}};
  std::vector<Introduction> all(link_->size());
  if (spans_hosts) {
    network_.emplace(*context_, turn_, collectives_, charter.key).introduce(own, all);
  } else {
    collectives_.run({Kind::all_gather, all, own});
  }
  span.succeed();
  turn_.deserted = nullptr;
  require_unanimous(turn_, all, "the members are listed in different orders",
                    [](const auto& other) { return fmt::format("order {:016x}", other.order); });
  require_unanimous(turn_, all, "ranks ask for different routes", [](const auto& other) {
    return fmt::format("transport {}{}", name(other.transport), other.invariant ? ", placement invariant" : "");
  });

  // Once all have come, all of this host have taken their seats in the roster.
  const host::Hardware hardware = context_->job()->roster->hardware();
  const auto tuning = context_->seams().tuning.value_or(host::Tuning::choose(collectives_.steps().size(), hardware));
  link_->set_crowded(hardware.crowded);
  place_near_readers(*link_);
  collectives_.tune(tuning);
  courier_->tune(tuning);
  if (network_) {
    const Backend best = std::ranges::all_of(all, &Introduction::rdma) ? Backend::ucx : Backend::tcp;
    const bool chosen = wanted != Backend::automatic;
    courier_->connect(network_->settle(chosen ? wanted : best, chosen, tuning));
  }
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
  set.add(link_->party().key);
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
