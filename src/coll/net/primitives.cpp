#include "coll/net/primitives.hpp"

#include <utility>

#include "transport/sleeper.hpp"

namespace colligo::coll {

/// `done` depends on requests of `batch`, whose peers are blamed if the wait fails.
template <class Done>
void NetPrimitives::progress_until(const Batch& batch, bool spins, Done done) {
  if (done()) return;
  struct TransportEventCount : transport::Sleeper {
    explicit TransportEventCount(transport::Transport& source) : transport(source) {}
    int arm() const { return transport.arm(); }
    void sleep(int armed, Duration limit) {
      armed == transport::Transport::several ? transport.sleep(limit) : Sleeper::sleep(armed, limit);
    }
    transport::Transport& transport;
  } wakeup(*transport_);

  bool moved = true;
  const auto ready = [&] {
    if (transport_->progress()) {
      moved = true;
      wakeup.wake_up();
    }
    return done();
  };
  const auto time_left = [&] {
    const Duration left = wait_policy_.time_left(*transport_, batch, std::exchange(moved, false));
    return done() ? Duration::zero() : left;  // The policy may have driven the transport, and no event would follow.
  };
  wait_until(wakeup, spins ? wait_policy_.spin_policy() : SpinPolicy(), ready, time_left);
}

// It sleeps at once: the rounds in flight keep the link busy for much longer than waking takes.
void NetPrimitives::start_round() {
  if (!paced_since_) return;
  for (; awaited_.size() > 1; awaited_.pop_front()) {
    const Awaited& oldest = awaited_.front();
    const auto arrived = [&] { return oldest.recv->request.state == transport::Request::State::done; };
    if (arrived()) continue;
    const Duration time = Clock::now() - *paced_since_;
    const auto fits = [&](std::optional<Duration> round_trip) {
      return !round_trip || posted_bytes_ - oldest.offset <= pacer_.window(oldest.offset, time, *round_trip);
    };
    // Asking for the round trip takes a system call, which a fast link never needs.
    if (fits(Duration::zero()) || fits(transport_->round_trip(oldest.recv->peer))) return;
    progress_until(*oldest.batch, false, arrived);
  }
}

void NetPrimitives::end_pacing() {
  const Duration time = Clock::now() - paced_since_.value_or(Clock::now());
  paced_since_.reset();
  if (posted_bytes_ < Pacer::least_paced / 2) return;  // This rank had little part in the call.
  if (const auto round_trip = transport_->round_trip(last_sender_)) pacer_.record(posted_bytes_, time, *round_trip);
}

std::size_t NetPrimitives::wait(Batch& batch) {
  auto next = batch.begin();
  // In a paced call on a slow link, sleep without spinning. The chunks in flight keep the link busy while this thread
  // wakes, so spinning would only take the core from other threads.
  progress_until(batch, !paced_since_ || !pacer_.is_slow(), [&] {
    while (next != batch.end() && next->request.state == transport::Request::State::done) ++next;
    return next == batch.end();
  });
  std::erase_if(awaited_, [&](const Awaited& awaited) { return awaited.batch == &batch; });

  std::size_t length = 0;
  for (const Posted& posted : batch) {
    check_wire(posted.request.bytes >= posted.shortest);
    if (posted.receiving) length = posted.request.bytes;
  }
  batch.clear();
  return length;
}

}  // namespace colligo::coll
