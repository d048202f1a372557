#include "p2p/message_engine.hpp"

#include <colligo/error.hpp>

namespace colligo::p2p {

MessageEngine::MessageEngine(fault::CommState& comm_state)
    : comm_state_(comm_state),
      control_(comm_state.layout().member(comm_state.local_rank(comm_state.rank()))),
      protocol_({comm_state.rank(), comm_state.size(), comm_state.locals(), comm_state.layout(),
                 [&comm_state](const Request& request, const std::string& why) {
                   const std::string text = comm_state.headline(request.subject(comm_state.rank()), why);
                   return std::make_exception_ptr(InvalidArgument(text));
                 }}),
      monitor_(comm_state, protocol_) {}

void MessageEngine::tune(const shm::Tuning& tuning) {
  const Lock lock(lock_);
  protocol_.set_least_owned(tuning.least_owned);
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

/// Runs `action` on the protocol, and then completes the requests that have ended. Needs the lock.
template <class Action>
void MessageEngine::step(Action action) {
  // Asked before the action, so that what peers sent before the failure still arrives.
  const bool failed = comm_state_.failed();
  try {
    action();
    if (failed && !protocol_.failed()) protocol_.progress();
  } catch (const std::exception& error) {
    comm_state_.abort(error.what());
    protocol_.fail(closed_ = comm_state_.error());
  }
  if (failed) protocol_.fail(closed_ = comm_state_.error());
  if (!protocol_.ended().empty()) complete_ended();

  busy_.store(!protocol_.pending().empty() || !to_release_.empty(), std::memory_order_relaxed);
  if (protocol_.awaits_device() != awaits_device_.load(std::memory_order_relaxed)) {
    awaits_device_.store(protocol_.awaits_device(), std::memory_order_relaxed);
    if (protocol_.awaits_device()) wakeup().notify();  // Whoever sleeps must now sleep less.
  }
}

/// Takes the lock for a `step`, and afterwards releases the requests that ask for it.
template <class Action>
void MessageEngine::run(Action action) {
  Lock lock(lock_);
  step(action);
  if (to_release_.empty()) return;
  IntrusiveList<Request> own;
  while (Request* request = to_release_.front()) own.push_back(request->in_queue);
  busy_.store(!protocol_.pending().empty(), std::memory_order_relaxed);
  lock.unlock();
  while (Request* request = own.pop_front()) request->release();
}

void MessageEngine::complete_ended() {
  while (Request* request = protocol_.ended().pop_front()) {
    request->device.reset();
    monitor_.forget(*request);
    if (request->error && comm_state_.failed()) comm_state_.publish_root_cause();
    if (request->trace_id != 0) comm_state_.recorder().end(request->trace_id, !request->error, request->received());
    if (request->complete() == Request::Next::release) to_release_.push_back(request->in_queue);
  }
  // Another thread may be waiting for one of them. It takes the lock between `arm` and its sleep, so no fence is
  // needed.
  wakeup().notify_without_fence();
}

std::uint64_t MessageEngine::record(const Transfer& transfer, bool blocking) {
  if (transfer.operation == Operation::probe) return 0;
  const auto entry = trace::Entry::of_message(transfer.sending(), transfer.buffer, transfer.peer, transfer.tag);
  return comm_state_.recorder().post(comm_state_.call(), entry, blocking);
}

bool MessageEngine::try_send(const Transfer& send, bool blocking) {
  const Lock lock(lock_);
  if (closed_ || comm_state_.failed() || !protocol_.can_send_now(send) || comm_state_.gone(send.peer)) return false;
  const std::uint64_t trace_id = record(send, blocking);
  protocol_.send_now(send);
  if (trace_id != 0) comm_state_.recorder().end(trace_id, true);
  return true;
}

void MessageEngine::post(Request& request, bool blocking) {
  run([&] {
    protocol_.add(request);  // First, so that it is ended whatever throws.
    if (!comm_state_.failed()) request.trace_id = record(request, blocking);
    // A short message would otherwise vanish into the ring of a rank that will never read it.
    if (request.sending() && !closed_ && comm_state_.gone(request.peer)) {
      comm_state_.report(comm_state_.lost(request.subject(comm_state_.rank()), {request.peer}));
    }
    if (closed_ || comm_state_.failed()) return protocol_.end(request, closed_ ? closed_ : comm_state_.error());
    protocol_.start(request);
  });
}

std::optional<Received> MessageEngine::try_probe(int source, std::int64_t tag) {
  std::optional<Received> found;
  std::exception_ptr error;
  run([&] {
    protocol_.progress();
    error = closed_ ? closed_ : comm_state_.error();
    found = protocol_.peek(source, tag);
  });
  if (error) std::rethrow_exception(error);
  return found;
}

bool MessageEngine::progress() {
  bool moved = false;
  run([&] { moved = protocol_.progress(); });
  return moved;
}

bool MessageEngine::try_progress() {
  const Lock lock(lock_, std::try_to_lock);
  if (lock) step([&] { protocol_.progress(); });
  return lock && !to_release_.empty();
}

void MessageEngine::check_requests(bool blocked) {
  run([&] { monitor_.check(blocked); });
}

void MessageEngine::ask_peers_for_progress() {
  const Lock lock(lock_);
  protocol_.ask_peers_for_progress();
}

bool MessageEngine::has_pending(bool receives_only) {
  const Lock lock(lock_);
  if (!to_release_.empty()) return true;
  for (const Request& request : protocol_.pending()) {
    if (!receives_only || !request.sending()) return true;
  }
  return false;
}

void MessageEngine::close(const std::exception_ptr& error) {
  run([&] {
    protocol_.progress();
    if (!closed_) closed_ = error;
    protocol_.cancel_unmatched(error);
  });
}

}  // namespace colligo::p2p
