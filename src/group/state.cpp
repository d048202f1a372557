#include "group/state.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <numeric>

#include "base/blame.hpp"
#include "base/digest.hpp"
#include "base/shape.hpp"
#include "device/memory.hpp"
#include "group/arguments.hpp"

namespace colligo::group {
namespace {

void raise_if(const std::exception_ptr& error) {
  if (error) std::rethrow_exception(error);
}

std::string text_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    return known.what();
  } catch (...) {
    return "an unknown exception";
  }
}

}  // namespace

Group init(const Options& options, context::Seams seams) {
  const auto context = std::make_shared<context::Context>(options, std::move(seams));
  std::vector<int> everyone(*context->options().size);
  std::iota(everyone.begin(), everyone.end(), 0);
  return State::form({context, options.name, 1, everyone});
}

State::State(const Charter& charter, host::Link::Setup setup)
    : context_(charter.context),
      key_(charter.key),
      link_(std::make_shared<host::Link>(std::move(setup))),
      collectives_(*link_),
      routes_({.link = *link_,
               .run = std::bind_front(&host::Collectives::run, &collectives_),
               .agree = std::bind_front(&host::Collectives::agree, &collectives_),
               .local_rank = *context_->options().rank,  // Init refuses a job that spans hosts.
               .local_size = *context_->options().size},
              context_->options().backend, context_->options().placement_invariant),
      queue_(std::make_shared<Queue>(link_)),
      courier_(std::make_shared<Courier>(link_)),
      callbacks_(std::make_shared<Callbacks>()) {}

Group State::form(const Charter& charter) {
  context::Context& context = *charter.context;
  const int size = static_cast<int>(charter.members.size());
  const auto listed = [size](const host::Segment& memory) {
    return std::span(host::Layout(memory.get(), size).commons().members).first(size);
  };
  const host::Segment segment = context.share({
      .key = charter.key,
      .members = charter.members,
      .bytes = host::Layout(nullptr, size).bytes(),
      .title = fmt::format("colligo: group \"{}\", while forming", charter.name),
      .prepare = [&](const host::Segment& memory) { std::ranges::copy(charter.members, listed(memory).begin()); },
      .watch = [&] { raise_if(charter.parent_error()); },
  });

  // Everyone goes by the order in the memory, so that no two take one place even if they disagree.
  const std::vector<int> members(listed(segment).begin(), listed(segment).end());
  const int rank = static_cast<int>(std::ranges::find(members, *context.options().rank) - members.begin());
  const auto release = [](State* state) {
    if (state->forked()) return;  // Its threads and its memory stayed with the parent.
    state->shutdown();
    delete state;
  };
  const std::shared_ptr<State> state(
      new State(charter, {charter.name, members, rank, segment, context.roster(), context.options().interrupted}),
      release);
  if (const auto error = outcome_of([&] { state->meet(charter); })) {
    state->abort(text_of(error));
    raise_if(charter.parent_error());
    raise_if(error);
  }
  return Group(state);
}

void State::meet(const Charter& charter) {
  Digest order;
  for (const int member : charter.members) order.add(member);
  host::Steps& steps = collectives_.steps();
  steps.watch = [&] { raise_if(charter.parent_error()); };
  steps.next_call(Kind::barrier, *context_->options().timeout);
  steps.begin({}, {}, order.value());
  steps.post();
  steps.await();
  steps.watch = nullptr;

  std::vector<Camp> camps;
  for (int rank = 0; rank < link_->size(); ++rank) enlist(camps, std::to_string(steps.note(rank)), rank);
  if (camps.size() > 1) {
    const std::vector<int> odd = minority(camps);
    const std::string text = fmt::format("the members are listed in different orders; see {}", name_ranks(odd));
    link_->fail({host::Fault::mismatch, odd, link_->headline(steps.subject(), text)});
  }

  const bool crowded = context_->roster()->crowded();
  link_->set_crowded(crowded);
  collectives_.tune(context_->seams().tuning.value_or(host::Tuning::choose(link_->size(), crowded)));
}

void State::check_origin() const {
  if (forked()) throw InvalidArgument(link_->headline({}, "a forked child cannot use its parent's group"));
}

/// Ties a call to its stream as that is now. Null for the calls that go straight to shared memory.
std::shared_ptr<device::Ticket> State::admit(Call& call) const {
  if (!routes_.concern(call)) return nullptr;
  call.refusal = check_call(call, link_->rank(), link_->size());
  return std::make_shared<device::Ticket>(routes_.admit(call));
}

/// One collective, in its turn.
void State::perform(const Call& call, device::Ticket* ticket) {
  host::Steps& steps = collectives_.steps();
  const Duration timeout = call.timeout.value_or(*context_->options().timeout);
  steps.next_call(call.kind, timeout);
  // Before any slot is written: after a failed step, a slow peer may still be reading the one that would be next.
  raise_if(link_->error());
  std::string refusal = ticket != nullptr ? call.refusal : check_call(call, link_->rank(), link_->size());
  if (refusal.empty() && ticket == nullptr) device::check_host_memory(call, link_->rank(), refusal);

  const auto error = outcome_of([&] {
    if (!refusal.empty()) return collectives_.refuse(call, refusal);
    ticket != nullptr ? routes_.run(call, *ticket, steps.subject(), timeout) : collectives_.run(call);
  });
  if (error) {
    // Whatever stopped this rank halfway, its peers must not wait for the rest.
    link_->abort(text_of(error));
    std::rethrow_exception(error);
  }
  if (!refusal.empty()) {
    throw InvalidArgument(link_->headline(fmt::format("{} ({})", steps.subject(), name(call.kind)), refusal));
  }
}

/// Runs `wait` for a blocking call. Its buffers are only borrowed, so even an interrupt cannot leave it running.
template <class Wait>
void State::see_through(Completion& completion, Wait wait) {
  const std::exception_ptr interrupt = outcome_of(wait);
  if (interrupt) link_->abort("interrupted");
  while (!completion.done()) outcome_of([&] { completion.wait(std::nullopt); });
  raise_if(interrupt ? interrupt : completion.error());
}

void State::run(const Call& call) {
  check_origin();
  if (!routes_.concern(call)) return run(call, nullptr);
  Call admitted = call;
  const auto ticket = admit(admitted);
  run(admitted, ticket.get());
  ticket->join();
}

void State::run(const Call& call, device::Ticket* ticket) {
  const auto at_once = [&] {
    if (ticket != nullptr) ticket->blocking = true;
    perform(call, ticket);
  };
  if (queue_->try_run(at_once)) return;
  if (queue_->in_turn()) throw InvalidArgument(link_->headline({}, "a collective cannot be made inside another"));
  const auto completion = std::make_shared<Completion>(queue_, callbacks_);
  queue_->push([&] { perform(call, ticket); }, completion);
  see_through(*completion, [&] { completion->wait(std::nullopt); });
}

Work State::start(Call call) {
  check_origin();
  const auto ticket = admit(call);
  const auto completion = std::make_shared<Completion>(queue_, callbacks_, std::move(call.owner));
  completion->set_ticket(ticket);
  queue_->push([this, call = std::move(call), ticket] { perform(call, ticket.get()); }, completion);
  return Work(completion);
}

Work State::transfer(bool sending, Buffer data, int peer, MessageOptions options, bool blocking) {
  check_origin();
  const auto completion = std::make_shared<Completion>(courier_, callbacks_, std::move(options.owner));
  std::string refusal = check_message(data, sending ? "destination" : "source", peer, link_->size());
  const Duration timeout = options.timeout.value_or(*context_->options().timeout);
  std::unique_ptr<host::Copier> copier;
  if (refusal.empty()) copier = routes_.copier(data, sending ? "send" : "recv", timeout, refusal);

  if (!refusal.empty()) {
    completion->finish(std::make_exception_ptr(InvalidArgument(link_->headline(sending ? "send" : "recv", refusal))));
    return Work(completion);
  }
  const auto submit = [&] {
    courier_->submit({sending, peer, options.tag, data, timeout, std::move(copier), {}}, completion, blocking);
  };
  blocking ? see_through(*completion, submit) : submit();
  return Work(completion);
}

Group State::subgroup(const std::vector<int>& ranks) {
  check_origin();
  if (const std::string refusal = check_members(ranks, link_->rank(), link_->size()); !refusal.empty()) {
    throw InvalidArgument(link_->headline("subgroup", refusal));
  }
  raise_if(link_->error());

  std::vector<int> members;
  std::string name;
  for (const int rank : ranks) {
    members.push_back(link_->members()[rank]);
    name += fmt::format("{}{}", name.empty() ? "" : ",", members.back());
  }
  // The key ignores the order, so that members who disagree on it meet, and are told.
  Digest key;
  std::vector<int> sorted = members;
  std::ranges::sort(sorted);
  key.add(key_);
  for (const int member : sorted) key.add(member);
  {
    const std::lock_guard lock(mutex_);
    if (shut_down_) throw Aborted(link_->headline("subgroup", "the group has been shut down"));
    key.add(subgroups_[key.value()]++);
  }
  constexpr std::size_t max_name = 60;
  if (name.size() > max_name) name = name.substr(0, name.rfind(',', max_name)) + ",...";
  return form({context_, name, key.value(), members, link_.get()});
}

void State::abort(const std::string& reason) {
  if (!forked()) link_->abort(reason);
}

std::exception_ptr State::error() const {
  check_origin();
  return link_->error();
}

void State::shutdown() {
  if (forked()) return;
  // From a signal handler or a custom reduction: the call in progress can only be cut short.
  if (queue_->in_turn()) return link_->abort("shut down in the middle of a call");
  {
    const std::lock_guard lock(mutex_);
    shut_down_ = true;
  }
  const auto error = std::make_exception_ptr(Aborted(link_->headline({}, "the group has been shut down")));
  queue_->close(error);
  routes_.close();
  courier_->close(error);
  callbacks_->close();
}

}  // namespace colligo::group
