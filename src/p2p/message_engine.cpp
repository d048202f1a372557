#include "p2p/message_engine.hpp"

#include <colligo/error.hpp>
#include <thread>

namespace colligo::p2p {
namespace {

std::vector<int> local_ranks_of(const fault::PeerTable& job) {
  std::vector<int> locals;
  for (int rank = 0; rank < job.size(); ++rank) {
    if (job.is_local(rank)) locals.push_back(rank);
  }
  return locals;
}

int index_in(const std::vector<int>& ascending, int rank) {
  return static_cast<int>(std::ranges::lower_bound(ascending, rank) - ascending.begin());
}

}  // namespace

std::exception_ptr MessageEngine::GroupContext::refusal(const Request& request, const std::string& why) {
  return std::make_exception_ptr(InvalidArgument(comm_state_.headline(request.subject(comm_state_.rank()), why)));
}

std::exception_ptr MessageEngine::GroupContext::abort(const std::string& why) {
  comm_state_.abort(why);
  return comm_state_.error();
}

MessageEngine::MessageEngine(const fault::PeerTable& job, shm::Segment rings)
    : rings_(std::move(rings)),
      locals_(local_ranks_of(job)),
      layout_(rings_.get(), static_cast<int>(locals_.size())),
      wakeups_(layout_.wakeups(index_in(locals_, job.rank))),
      protocol_({job.rank, job.size(), locals_, layout_}),
      ids_(job.ids),
      channel_(Digest().add(job.name()).value()),
      registry_(job.registry),
      activity_source_(registry_->threads(), std::bind_front(&MessageEngine::report, this)) {}

std::function<void(int)> MessageEngine::failure_notifier() const {
  return [rings = rings_, locals = locals_, layout = layout_](int in_job) {
    shm::Wakeups& theirs = layout.wakeups(index_in(locals, in_job));
    theirs.failures.fetch_add(1, std::memory_order_release);
    theirs.packets.notify();
  };
}

void MessageEngine::tune(const shm::Tuning& tuning) {
  const Lock lock(lock_);
  protocol_.tune(tuning);
}

void MessageEngine::connect(std::unique_ptr<transport::Transport> transport) {
  const Lock lock(lock_);
  protocol_.network().emplace(std::move(transport), Connection::max_network_packet);
}

int MessageEngine::arm() {
  const Lock lock(lock_);
  return protocol_.network() ? protocol_.network()->transport().arm() : transport::Transport::silent;
}

void MessageEngine::disconnect() {
  const Lock lock(lock_);
  protocol_.network().reset();
}

void MessageEngine::open(GroupContext& context) {
  const Lock lock(lock_);
  protocol_.open(context);
}

void MessageEngine::connect(GroupContext& context, std::vector<std::uint32_t> ids) {
  run([&] {
    protocol_.connect(context, std::move(ids));
    protocol_.progress();  // Writes the answers that have waited for the ids.
  });
}

void MessageEngine::close(GroupContext& context) {
  const Lock lock(lock_);
  protocol_.close(context);
}

template <class Action>
void MessageEngine::for_each_context(Action action) {
  for (const auto& entry : protocol_.contexts()) action(static_cast<GroupContext&>(*entry.second));
}

void MessageEngine::end_if_failed(GroupContext& context) {
  if (context.pending().empty() || !context.comm_state_.failed()) return;
  protocol_.progress();  // What peers sent before the failure still arrives.
  protocol_.fail(context, context.comm_state_.error());
}

void MessageEngine::end_failed_contexts() {
  failures_seen_ = wakeups_.failures.load(std::memory_order_acquire);
  for_each_context([this](GroupContext& context) { end_if_failed(context); });
}

void MessageEngine::fail_all_contexts(const char* why) {
  for_each_context([&](GroupContext& context) { protocol_.fail(context, context.abort(why)); });
}

/// Runs `action` on the protocol, and then completes the requests that have ended. Needs the lock.
template <class Action>
void MessageEngine::step(Action action) {
  try {
    action();
    if (wakeups_.failures.load(std::memory_order_relaxed) != failures_seen_) end_failed_contexts();
  } catch (const std::exception& error) {  // From a connection, which any group may be using.
    fail_all_contexts(error.what());
  }
  if (!protocol_.ended().empty()) complete_ended();

  busy_.store(protocol_.has_pending() || !to_release_.empty(), std::memory_order_relaxed);
  if (protocol_.awaits_device() != awaits_device_.load(std::memory_order_relaxed)) {
    awaits_device_.store(protocol_.awaits_device(), std::memory_order_relaxed);
    if (protocol_.awaits_device()) wakeups_.packets.notify();  // Makes sleepers wake and poll the device.
  }
}

/// Takes the lock for a `step`, and afterwards releases the requests that ask for it.
template <class Action>
void MessageEngine::run(Action action) {
  Lock lock(lock_);
  step(action);
  if (!to_release_.empty()) release_requests(lock);
}

void MessageEngine::release_requests(Lock& lock) {
  IntrusiveList<Request> own;
  while (Request* request = to_release_.front()) own.push_back(request->in_queue);
  busy_.store(protocol_.has_pending(), std::memory_order_relaxed);
  ++releases_begun_;
  ++releasing_;
  lock.unlock();
  for (Request& request : own) request.start_callbacks();
  releases_ended_.fetch_add(1);
  wakeups_.packets.notify_without_fence();  // A shutdown may be waiting for that.
  while (Request* request = own.pop_front()) request->release();
  --releasing_;
}

[[gnu::flatten]] void MessageEngine::complete_ended() {
  while (Request* request = protocol_.ended().pop_front()) {
    auto& context = static_cast<GroupContext&>(*request->context);
    fault::CommState& comm_state = context.comm_state_;
    request->device.reset();
    context.monitor_.forget(*request);
    if (request->error && comm_state.failed()) comm_state.publish_root_cause();
    if (request->trace_id != 0) comm_state.recorder().end(request->trace_id, !request->error, request->received());
    if (request->complete() == Request::Next::release) to_release_.push_back(request->in_queue);
  }
  // Another thread may be waiting for one of them. It takes the lock between `arm` and its sleep, so no fence is
  // needed.
  wakeups_.packets.notify_without_fence();
}

std::uint64_t MessageEngine::record(GroupContext& context, const Transfer& transfer, bool blocking) {
  if (transfer.operation == Operation::probe) return 0;
  const auto entry =
      trace::Entry::of_message(transfer.sending(), transfer.buffer, transfer.peer, transfer.tag).with(transfer.label);
  return context.comm_state_.recorder().post(context.comm_state_.call(), entry, blocking);
}

bool MessageEngine::try_send(GroupContext& context, const Transfer& send, bool blocking) {
  fault::CommState& comm_state = context.comm_state_;
  const Lock lock(lock_);
  if (context.closed_ || comm_state.failed()) return false;
  Peer* const peer = protocol_.can_send_now(context, send);
  if (peer == nullptr || comm_state.gone(send.peer)) return false;
  const std::uint64_t trace_id = record(context, send, blocking);
  protocol_.send_now(*peer, send);
  if (trace_id != 0) comm_state.recorder().end(trace_id, true);
  return true;
}

void MessageEngine::post(GroupContext& context, Request& request, bool blocking) {
  fault::CommState& comm_state = context.comm_state_;
  const auto start = [&] {
    if (!comm_state.failed()) request.trace_id = record(context, request, blocking);
    if (context.closed_ || comm_state.failed()) return protocol_.end(request, context.error()), true;
    request.sending() ? start_send(context, request) : protocol_.start(request);
    return true;
  };
  run([&] {
    protocol_.add(context, request);  // First, so that it is ended whatever throws.
    protocol_.serve(context, start);
    // Advance all requests, since earlier sends may be waiting for credit, room or a CTS that has now arrived.
    if (request.sending()) protocol_.progress();
  });
}

void MessageEngine::start_send(GroupContext& context, Request& send) {
  fault::CommState& comm_state = context.comm_state_;
  if (!comm_state.gone(send.peer)) return protocol_.start(send);
  // A short message would otherwise vanish into the ring of a rank that will never read it.
  comm_state.report(comm_state.lost(send.subject(comm_state.rank()), {send.peer}));
  protocol_.end(send, context.error());
}

std::optional<Received> MessageEngine::try_probe(GroupContext& context, const Transfer& probe) {
  std::optional<Received> found;
  std::exception_ptr error;
  run([&] {
    protocol_.progress();
    found = Protocol::try_probe(context, probe);
    if (!found && !context.closed_) context.monitor_.note_empty_probe(probe);
    error = context.error();
  });
  if (error) std::rethrow_exception(error);
  return found;
}

[[gnu::flatten]] bool MessageEngine::progress() {
  bool moved = false;
  run([&] { moved = protocol_.progress(); });
  return moved;
}

bool MessageEngine::try_progress() {
  const Lock lock(lock_, std::try_to_lock);
  // A few rounds, since one packet often calls for the next. So one test completes a short rendezvous with this rank.
  constexpr int most_rounds = 4;
  const auto rounds = [&] {
    for (int round = 0; round < most_rounds && protocol_.progress(); ++round) continue;
  };
  if (lock) step(rounds);
  return lock && !to_release_.empty();
}

void MessageEngine::check_requests() {
  run([&] {
    if (!protocol_.has_pending() || !next_check_.passed()) return;
    next_check_ = Deadline(tick);
    for_each_context([&](GroupContext& context) {
      end_if_failed(context);  // The rank that reported the failure may have died before it told this one.
      if (context.pending().empty()) return;
      protocol_.serve(context, [&] { return context.monitor_.check(), true; });
    });
  });
}

/// Runs on the control thread, which must not wait long for the lock: the rank would seem frozen.
void MessageEngine::report(fault::ActivityReport& report) {
  Lock lock(lock_, std::defer_lock);
  for (const Deadline end(2 * tick); !lock.try_lock(); std::this_thread::sleep_for(std::chrono::microseconds(100))) {
    if (end.passed()) return void(report.busy = true);
  }
  // Read what has arrived, so that the report does not depend on whether the progress thread has had a core.
  bool moved = false;
  step([&] { moved = protocol_.progress(); });
  if (moved || !to_release_.empty() || releasing_ > 0) report.busy = true;
  for_each_context([&](GroupContext& context) { context.monitor_.report(report, channel_); });
  for (int rank = 0; protocol_.network() && rank < std::ssize(ids_); ++rank) {
    const auto [sent, received] = protocol_.connection(rank).network_packets();
    if (sent + received > 0) report.activity.traffic.push_back({channel_, ids_[rank], sent, received});
    report.digest.add(sent).add(received);
  }
}

void MessageEngine::ask_peers_for_progress() {
  const Lock lock(lock_);
  protocol_.ask_peers_for_progress();
}

void MessageEngine::end_requests(GroupContext& context) {
  run([&] { end_if_failed(context); });
}

bool MessageEngine::has_pending() {
  const Lock lock(lock_);
  return protocol_.has_pending() || !to_release_.empty();
}

bool MessageEngine::has_pending(const GroupContext& context, bool receives_only) {
  const Lock lock(lock_);
  if (has_unposted_callbacks()) return true;
  for (const Request& request : context.pending()) {
    if (!receives_only || !request.sending()) return true;
  }
  return false;
}

void MessageEngine::cancel(GroupContext& context, const std::exception_ptr& error) {
  run([&] {
    if (!context.closed_) context.closed_ = context.comm_state_.failed() ? context.comm_state_.error() : error;
    context.monitor_.await_all();
    protocol_.progress();
    protocol_.cancel_unmatched(context, context.closed_);
  });
}

void MessageEngine::cancel(Request& request, const std::exception_ptr& error) {
  run([&] {
    protocol_.cancel(request, error);
    protocol_.progress();  // Writes a send's `revoke` before any later message, on which its receiver may shut down.
  });
}

}  // namespace colligo::p2p
