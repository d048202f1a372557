#include "comm/communicator.hpp"

#include <colligo/error.hpp>

#include "coll/mismatch.hpp"
#include "comm/arguments.hpp"
#include "device/memory.hpp"

namespace colligo::group {
namespace {

std::string text_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    return journal::Journal::unquoted(known.what());
  } catch (...) {
    return "an unknown exception";
  }
}

}  // namespace

State::State(const Charter& charter, host::Link::Setup setup)
    : context_(charter.context),
      link_(std::make_shared<host::Link>(std::move(setup))),
      board_(*context_->job()->board),
      turn_(*link_),
      collectives_(turn_),
      routes_({.link = *link_,
               .run = std::bind_front(&State::run_on_host_memory, this),
               .agree =
                   [this](const Call& call, std::uint8_t flags) {
                     return way_ != nullptr ? way_->agree(call, flags) : collectives_.agree(call, flags);
                   },
               .local_rank = context_->local_rank(),
               .local_size = context_->local_size(),
               .job_size = *context_->options().size},
              context_->options().backend, context_->options().placement_invariant),
      device_messages_(link_, context_->options().backend, context_->options().placement_invariant),
      coalescer_(std::bind_front(&State::run_on_host_memory, this), link_->rank(), link_->size(),
                 link_->party().spans_hosts() ? host::Tuning{}.longest_packed_afar : host::Tuning{}.longest_packed),
      queue_(std::make_shared<Queue>(link_)),
      courier_(std::make_shared<Courier>(link_)),
      callbacks_(std::make_shared<Callbacks>()),
      completed_calls_(charter.completed_calls),
      newcomers_(charter.newcomers) {}

void State::release(State* state) {
  if (state->forked()) return;  // Its threads and its memory stayed with the parent.
  const auto end = [state] {
    state->shutdown();
    delete state;
  };
  // A signal handler or a custom reduction may drop the last handle in the middle of a call, which still needs this.
  if (!state->queue_->in_turn()) return end();
  state->queue_->expect_close();
  start_thread("colligo-end", end).detach();
}

void State::check_origin() const {
  if (forked()) throw InvalidArgument(link_->headline({}, "a forked child cannot use its parent's group"));
}

/// Ties a call to its stream as that is now. Null for the calls that go straight to shared memory.
std::shared_ptr<device::StreamDependency> State::admit(Call& call) const {
  if (!routes_.concern(call)) return nullptr;
  call.refusal = check_call(call, link_->rank(), link_->size());
  return std::make_shared<device::StreamDependency>(routes_.admit(call));
}

void State::run_on_host_memory(const Call& call) { way_ != nullptr ? way_->run(call) : collectives_.run(call); }

template <class Calls, class Body>
void State::carry_out(const Calls& calls, const Call& first, std::string& refusal, Body body) {
  try {
    if (!refusal.empty()) return network_ ? network_->usual().refuse() : collectives_.refuse();
    if (network_) way_ = network_->way_for(first, refusal);
    if (refusal.empty()) body();
  } catch (const host::Disagreement&) {
    if (network_) way_ = &network_->usual();
    link_->fail(explain_mismatch(std::bind_front(&State::run_on_host_memory, this), turn_, calls, refusal));
  }
}

/// Whatever stopped this rank halfway, its peers must not wait for the rest, and its buffers must be let go.
[[gnu::cold, gnu::noinline]] void State::give_up(const std::exception_ptr& error) {
  link_->abort(text_of(error));
  link_->excuse();
  turn_.end();  // Only now, so that whoever asks sees the wait or the excuse.
  if (network_) network_->close();
  collectives_.close();
}

/// Returns the call's timeout. One that is not positive is refused, but still needs a limit for its turn.
inline Duration State::begin_turn(std::optional<Kind> kind, std::optional<Duration> timeout) {
  const Duration limit = timeout > Duration::zero() ? *timeout : *context_->options().timeout;
  turn_.begin(kind, limit);
  if (link_->failed()) {
    link_->excuse();
    collectives_.close();
    raise_if(link_->error());
  }
  board_.go_on();
  return limit;
}

/// `calls` is one call or a coalesced list, which `body` carries out unless it is refused. `first` picks the transport.
template <class Calls, class Body>
void State::finish_turn(const Calls& calls, const Call& first, std::string& refusal, Body body) {
  auto span = link_->journal().begin(link_->call(), journal::Entry::of(calls, !refusal.empty()));
  try {
    carry_out(calls, first, refusal, body);
  } catch (const abi::__forced_unwind&) {
    give_up(std::make_exception_ptr(Error("its thread was ended")));
    throw;
  } catch (...) {
    give_up(std::current_exception());
    throw;
  }
  turn_.end();
  if (!refusal.empty()) throw InvalidArgument(link_->headline(turn_.title(), refusal));
  span.succeed();
  link_->complete_call();
}

/// One collective, in its turn.
void State::perform(const Call& call, device::StreamDependency* dependency) {
  const Duration timeout = begin_turn(call.kind, call.timeout);
  std::string refusal = dependency != nullptr ? call.refusal : check_call(call, link_->rank(), link_->size());
  if (refusal.empty() && dependency == nullptr) device::check_host_memory(call, link_->rank(), refusal);
  finish_turn(call, call, refusal, [&] {
    if (dependency == nullptr) return run_on_host_memory(call);
    refusal = routes_.run(call, *dependency, turn_.subject(), timeout);
  });
}

/// A coalesced list, in its turn. Its first exchange compares all of it.
void State::perform(std::span<const Call> calls) {
  const Call barrier;
  const Call& first = calls.empty() ? barrier : calls.front();
  begin_turn(std::nullopt, first.timeout);
  std::string refusal;
  // The check allocates, and even a failure of that must take the turn.
  if (outcome_of([&] { refusal = check_coalesced(calls, link_->rank(), link_->size()); })) refusal = "out of memory";
  finish_turn(calls, first, refusal, [&] {
    (way_ != nullptr ? way_->stand_in() : turn_.stand_in).set(host::sign(calls, link_->rank(), link_->size()));
    coalescer_.run(calls);
  });
}

/// Runs `wait` for a blocking call. Its buffers are only borrowed, so even an interrupt cannot leave it running.
template <class Wait>
void State::see_through(Completion& completion, Wait wait) {
  const std::exception_ptr interrupt = outcome_of(wait);
  if (interrupt) link_->abort("interrupted");
  while (!completion.done()) outcome_of([&] { completion.wait(std::nullopt); });
  raise_if(interrupt ? interrupt : completion.error());
}

/// For a blocking call that is not next.
template <class Perform>
[[gnu::noinline]] void State::run_queued(Perform perform_it) {
  if (queue_->in_turn()) throw InvalidArgument(link_->headline({}, "a collective cannot be made inside another"));
  const auto completion = std::make_shared<Completion>(queue_, callbacks_);
  queue_->push(perform_it, completion);
  see_through(*completion, [&] { completion->wait(std::nullopt); });
}

[[gnu::flatten]] void State::run(const Call& call) {
  check_origin();
  if (!routes_.concern(call)) return run(call, nullptr);
  Call admitted = call;
  const auto dependency = admit(admitted);
  run(admitted, dependency.get());
  dependency->join();
}

void State::run(const Call& call, device::StreamDependency* dependency) {
  const auto at_once = [&] {
    if (dependency != nullptr) dependency->blocking = true;
    perform(call, dependency);
  };
  if (!queue_->try_run(at_once)) run_queued([&] { perform(call, dependency); });
}

Work State::start(Call call) {
  check_origin();
  const auto dependency = admit(call);
  const auto completion = std::make_shared<Completion>(queue_, callbacks_, std::move(call.owner));
  completion->set_dependency(dependency);
  if (dependency && dependency->captured) {  // It must be in the graph before the caller ends the capture.
    completion->finish(outcome_of([&] { run(call, dependency.get()); }));
    return Work(completion);
  }
  queue_->push([this, call = std::move(call), dependency] { perform(call, dependency.get()); }, completion);
  return Work(completion);
}

void State::run_coalesced(std::span<const Call> calls) {
  check_origin();
  const auto perform_all = [&] { perform(calls); };
  if (!queue_->try_run(perform_all)) run_queued(perform_all);
}

Work State::start_coalesced(std::vector<Call> calls) {
  check_origin();
  // The list holds its calls' owners, and the completion holds the list.
  auto list = std::make_shared<const std::vector<Call>>(std::move(calls));
  const std::span<const Call> view = *list;
  const auto completion = std::make_shared<Completion>(queue_, callbacks_, std::move(list));
  queue_->push([this, view] { perform(view); }, completion);
  return Work(completion);
}

Work State::transfer(bool sending, Buffer data, int peer, MessageOptions options, bool blocking) {
  check_origin();
  const auto completion = std::make_shared<Completion>(courier_, callbacks_, std::move(options.owner));
  std::string refusal = check_message(data, sending ? "destination" : "source", peer, link_->size(), options.timeout);
  const Duration timeout = options.timeout.value_or(*context_->options().timeout);
  std::unique_ptr<host::DeviceBuffer> on_device;
  if (refusal.empty())
    on_device = device_messages_.open(data, options.backend, sending ? "send" : "recv", timeout, refusal);

  if (!refusal.empty()) {
    completion->finish(std::make_exception_ptr(InvalidArgument(link_->headline(sending ? "send" : "recv", refusal))));
    return Work(completion);
  }
  const auto submit = [&] {
    courier_->submit({sending, peer, options.tag, data, timeout, std::move(on_device), {}}, completion, blocking);
  };
  blocking ? see_through(*completion, submit) : submit();
  return Work(completion);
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
  std::call_once(closed_, [this] {
    if (network_) network_->close();
    collectives_.close();
  });
  courier_->close(error);
  device_messages_.close();
  callbacks_->close();
}

}  // namespace colligo::group
