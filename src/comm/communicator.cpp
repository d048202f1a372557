#include "comm/communicator.hpp"

#include <colligo/error.hpp>

#include "coll/mismatch.hpp"
#include "coll/operands.hpp"
#include "comm/arguments.hpp"
#include "device/memory.hpp"
#include "util/block_cache.hpp"
#include "util/digest.hpp"
#include "util/log.hpp"

namespace colligo::comm {

Communicator::Communicator(const CommConfig& config, fault::CommState::Setup setup)
    : runtime_(config.runtime),
      comm_state_(std::make_shared<fault::CommState>(std::move(setup))),
      registry_(*runtime_->job()->registry),
      op_monitor_(*comm_state_),
      collectives_(op_monitor_),
      routes_({.comm_state = *comm_state_,
               .run = std::bind_front(&Communicator::run_on_host_memory, this),
               .agree =
                   [this](const Call& call, std::uint8_t flags) {
                     return route_ != nullptr ? route_->agree(call, flags) : collectives_.agree(call, flags);
                   },
               .local_rank = runtime_->local_rank(),
               .local_size = runtime_->local_size(),
               .job_size = *runtime_->options().size},
              runtime_->options().backend, comm_state_->placement_invariant()),
      device_messages_(comm_state_, runtime_->options().backend, comm_state_->placement_invariant()),
      coalescer_(std::bind_front(&Communicator::run_on_host_memory, this), comm_state_->rank(), comm_state_->size(),
                 comm_state_->rank_map().spans_hosts() ? shm::Tuning{}.longest_packed_across_hosts
                                                       : shm::Tuning{}.longest_packed),
      callbacks_(std::make_shared<Callbacks>(runtime_->job()->registry)),
      queue_(std::make_shared<Queue>(comm_state_, callbacks_)),
      messages_(Messages::open(runtime_->progress_engine, comm_state_, callbacks_)),
      completed_calls_(config.completed_calls),
      newcomers_(config.newcomers) {}

void Communicator::release(Communicator* state) {
  if (state->forked()) return;  // Its threads and its memory stayed with the parent.
  const auto end = [state] {
    state->shutdown();
    delete state;
  };
  // A signal handler or a custom reduction may drop the last handle in the middle of a call, which still needs this.
  if (!state->queue_->inside_collective()) return end();
  state->queue_->expect_close();
  start_thread("colligo-end", end).detach();
}

void Communicator::refuse(const char* subject, std::string_view why) const {
  throw InvalidArgument(comm_state_->headline(subject, std::string(why)));
}

/// Ties a call to its stream as that is now. Null for the calls that go straight to shared memory.
std::shared_ptr<device::StreamDependency> Communicator::admit(Call& call) const {
  if (!routes_.handles(call)) return nullptr;
  call.refusal = check_call(call, comm_state_->rank(), comm_state_->size());
  return std::make_shared<device::StreamDependency>(routes_.admit(call));
}

void Communicator::run_on_host_memory(const Call& call) {
  route_ != nullptr ? route_->run(call) : collectives_.run(call);
}

bool Communicator::overlaps_a_call_in_flight(const Call& call) const {
  return BufferClaim::any() && !CallClaims::are_free(call, comm_state_->rank(), queue_.get());
}

/// For a call from a callback that has no place in this group's order. On another rank the same callback may run
/// earlier or later, and its call would pair with a different one. So all ranks must make it from such a callback. To
/// check that, they first exchange a signature that no other call has. If they differ, `refusal` explains this rank's
/// side.
[[gnu::cold, gnu::noinline]] void Communicator::check_all_are_unordered(std::string& refusal) {
  refusal = "it comes from a callback that has no place in this group's order, unlike other ranks' calls";
  if (selector_) route_ = &selector_->default_route();
  (route_ != nullptr ? route_->signature_override() : op_monitor_.signature_override)
      .set({Digest().add("unordered").value()});
  run_on_host_memory({});
  refusal.clear();
}

template <class Calls, class Body>
void Communicator::carry_out(const Calls& calls, const Call& first, std::string& refusal, bool unordered, Body body) {
  try {
    if (!refusal.empty()) return selector_ ? selector_->default_route().refuse() : collectives_.refuse();
    if (unordered) check_all_are_unordered(refusal);
    if (selector_) route_ = selector_->route_for(first, refusal);
    if (refusal.empty()) body(calls);
  } catch (const coll::Disagreement&) {
    if (selector_) route_ = &selector_->default_route();
    coll::confirm_mismatch(std::bind_front(&Communicator::run_on_host_memory, this), op_monitor_, calls, refusal);
    carry_out<Calls>(coll::without_metadata(calls), coll::without_metadata(first), refusal, false, body);
  }
}

/// Whatever stopped this rank halfway, its peers must not wait for the rest, and its buffers must be let go.
[[gnu::cold, gnu::noinline]] void Communicator::give_up(const std::exception_ptr& error) {
  comm_state_->abort(text_of(error));
  comm_state_->publish_root_cause();
  op_monitor_.end();  // Only now, so that whoever asks sees the wait or the excuse.
  if (selector_) selector_->close();
  collectives_.close();
}

/// Returns the call's timeout. One that is not positive is refused, but still needs a limit for its turn.
inline Duration Communicator::begin_collective(std::optional<Kind> kind, const Call& first) {
  const Duration limit = first.timeout > Duration::zero() ? *first.timeout : comm_state_->timeout();
  op_monitor_.begin(kind, limit, first.label.function);
  if (comm_state_->failed()) {
    comm_state_->publish_root_cause();
    collectives_.close();
    raise_if(comm_state_->error());
  }
  registry_.go_on();
  return limit;
}

/// `calls` is one call or a coalesced list, which `body` carries out unless it is refused. `first` picks the transport.
template <class Calls, class Body>
void Communicator::finish_collective(const Calls& calls, const Call& first, std::string& refusal, bool unordered,
                                     Body body) {
  auto span = comm_state_->recorder().begin(comm_state_->call(), trace::Entry::of(calls, !refusal.empty()));
  try {
    carry_out(calls, first, refusal, unordered, body);
  } catch (const abi::__forced_unwind&) {
    give_up(std::make_exception_ptr(Error("its thread was ended")));
    throw;
  } catch (...) {
    give_up(std::current_exception());
    throw;
  }
  op_monitor_.end();
  if (!refusal.empty()) throw InvalidArgument(comm_state_->headline(op_monitor_.title(), refusal));
  span.succeed();
  comm_state_->complete_call();
}

/// One collective, in its turn.
void Communicator::perform(const Call& call, device::StreamDependency* dependency, bool unordered) {
  const Duration timeout = begin_collective(call.kind, call);
  std::string refusal =
      dependency != nullptr ? call.refusal : check_call(call, comm_state_->rank(), comm_state_->size());
  if (refusal.empty() && dependency == nullptr) device::check_host_memory(call, comm_state_->rank(), refusal);
  finish_collective(call, call, refusal, unordered, [&](const Call& made) {
    if (dependency == nullptr) return run_on_host_memory(made);
    refusal = routes_.run(made, *dependency, op_monitor_.subject(), timeout);
  });
}

/// A coalesced list, in its turn. Its first exchange compares all of it.
void Communicator::perform(std::span<const Call> calls, bool unordered) {
  const Call barrier;
  const Call& first = calls.empty() ? barrier : calls.front();
  begin_collective(std::nullopt, first);
  std::string refusal;
  // The check allocates, and even a failure of that must take the turn.
  if (capture_exception([&] { refusal = check_coalesced(calls, comm_state_->rank(), comm_state_->size()); }))
    refusal = "out of memory";
  finish_collective(calls, first, refusal, unordered, [&](std::span<const Call> made) {
    (route_ != nullptr ? route_->signature_override() : op_monitor_.signature_override)
        .set(coll::sign(made, comm_state_->rank(), comm_state_->size()));
    coalescer_.run(made);
  });
}

/// For a blocking call that is not next.
template <class Perform>
[[gnu::noinline]] void Communicator::run_queued(Perform perform_it) {
  if (queue_->inside_collective())
    throw InvalidArgument(comm_state_->headline({}, "a collective cannot be made inside another"));
  const auto completion = std::make_shared<Completion>(queue_);
  queue_->push(perform_it, completion);
  // The buffers are only borrowed, so even an interrupt cannot leave the call running.
  const auto wait = [&] { completion->wait(std::nullopt); };
  const std::exception_ptr interrupt = capture_exception(wait);
  if (interrupt) comm_state_->abort("interrupted");
  while (!completion->done()) capture_exception(wait);
  raise_if(interrupt ? interrupt : completion->error());
}

[[gnu::flatten]] void Communicator::run(const Call& call) {
  check_not_forked();
  if (!routes_.handles(call) && !overlaps_a_call_in_flight(call)) return run(call, nullptr);
  Call admitted = call;
  if (call.refusal.empty() && overlaps_a_call_in_flight(call)) admitted.refusal = BufferClaim::refusal;
  const auto dependency = admit(admitted);
  run(admitted, dependency.get());
  if (dependency) dependency->join();
}

void Communicator::run(const Call& call, device::StreamDependency* dependency) {
  const bool unordered = is_unordered();
  const auto at_once = [&] {
    if (dependency != nullptr) dependency->blocking = true;
    perform(call, dependency, unordered);
  };
  if (!queue_->try_run(at_once)) run_queued([&] { perform(call, dependency, unordered); });
}

Work Communicator::start(Call call) {
  check_not_forked();
  const bool refused_by_binding = !call.refusal.empty();
  CallClaims claims;
  if (!refused_by_binding && !claims.acquire(call, comm_state_->rank(), queue_.get()))
    call.refusal = BufferClaim::refusal;
  const auto dependency = admit(call);
  const auto completion = std::allocate_shared<Completion>(BlockAllocator<Completion>(), queue_, std::move(call.owner));
  completion->claims() = std::move(claims);
  if (refused_by_binding) completion->never_print_error();
  completion->set_dependency(dependency);
  if (dependency && dependency->captured) {  // It must be in the graph before the caller ends the capture.
    completion->finish(capture_exception([&] { run(call, dependency.get()); }));
    return Work(completion);
  }
  // The replay of a graph has no place in the launch order, and must not overtake this call.
  const bool launch_now = dependency && dependency->place && device::LaunchOrder::of(dependency->stream).has_graphs();
  constexpr std::size_t most_for_brief_call = 16 << 10;
  const bool brief =
      !dependency && !selector_ && total_bytes(call.input) + total_bytes(call.output) <= most_for_brief_call;
  queue_->push([this, call = std::move(call), dependency,
                unordered = is_unordered()] { perform(call, dependency.get(), unordered); },
               completion, brief);
  if (launch_now && !queue_->inside_collective()) completion->wait(std::nullopt);
  return Work(completion);
}

void Communicator::run_coalesced(std::span<const Call> calls) {
  check_not_forked();
  std::vector<Call> refused;
  if (std::ranges::any_of(calls, std::bind_front(&Communicator::overlaps_a_call_in_flight, this))) {
    refused.assign(calls.begin(), calls.end());
    refused.front().refusal = BufferClaim::refusal;
    calls = refused;
  }
  const auto perform_all = [&, unordered = is_unordered()] { perform(calls, unordered); };
  if (!queue_->try_run(perform_all)) run_queued(perform_all);
}

Work Communicator::start_coalesced(std::vector<Call> calls) {
  check_not_forked();
  CallClaims claims;
  const auto acquire = [&](const Call& call) { return claims.acquire(call, comm_state_->rank(), queue_.get()); };
  if (!std::ranges::all_of(calls, acquire)) calls.front().refusal = BufferClaim::refusal;
  // The list holds its calls' owners, and the completion holds the list.
  auto list = std::make_shared<const std::vector<Call>>(std::move(calls));
  const std::span<const Call> view = *list;
  const auto completion = std::make_shared<Completion>(queue_, std::move(list));
  completion->claims() = std::move(claims);
  queue_->push([this, view, unordered = is_unordered()] { perform(view, unordered); }, completion);
  return Work(completion);
}

std::shared_ptr<const void> Communicator::claim(std::span<const ConstBuffer> written,
                                                std::span<const ConstBuffer> read) const {
  const auto claims = std::make_shared<CallClaims>();
  const auto acquire = [&](std::span<const ConstBuffer> buffers, bool writes) {
    return std::ranges::all_of(buffers, [&](const ConstBuffer& buffer) {
      return claims->acquire({buffer, writes, queue_.get()});
    });
  };
  if (!acquire(written, true) || !acquire(read, false)) throw InvalidArgument(BufferClaim::refusal);
  return claims;
}

void Communicator::abort(const std::string& reason) {
  if (!forked()) comm_state_->abort(reason);
}

std::exception_ptr Communicator::error() const {
  check_not_forked();
  return comm_state_->error();
}

void Communicator::shutdown() {
  if (forked()) return;
  // From a signal handler or a custom reduction: the call in progress can only be cut short.
  if (queue_->inside_collective()) return comm_state_->abort("shut down in the middle of a call");
  {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(shut_down_, true)) {
      log_at(LogLevel::debug, *runtime_->options().rank, "group {:?} shuts down", comm_state_->name());
    }
  }
  const std::string text = comm_state_->headline({}, "the group has been shut down");
  queue_->close(std::make_exception_ptr(Aborted(text)));
  routes_.close();
  std::call_once(closed_, [this] {
    if (selector_) selector_->close();
    collectives_.close();
  });
  messages_->close(std::make_exception_ptr(Cancelled(text)));
  device_messages_.close();
  callbacks_->close();
}

}  // namespace colligo::comm
