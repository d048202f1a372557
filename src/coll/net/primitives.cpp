#include "coll/net/primitives.hpp"

#include <utility>

#include "transport/sleeper.hpp"

namespace colligo::coll {

std::size_t NetPrimitives::wait(Batch& batch) {
  struct TransportEventCount : transport::Sleeper {
    explicit TransportEventCount(transport::Transport& source) : transport(source) {}
    int arm() const { return transport.arm(); }
    void sleep(int armed, Duration limit) {
      armed == transport::Transport::several ? transport.sleep(limit) : Sleeper::sleep(armed, limit);
    }
    transport::Transport& transport;
  } wakeup(*transport_);

  auto next = batch.begin();
  const auto all_done = [&] {
    while (next != batch.end() && next->request.state == transport::Request::State::done) ++next;
    return next == batch.end();
  };
  bool moved = true;
  const auto ready = [&] {
    if (transport_->progress()) {
      moved = true;
      wakeup.wake_up();
    }
    return all_done();
  };
  if (!all_done()) {
    wait_until(wakeup, wait_policy_.spin_policy(), ready,
               [&] { return wait_policy_.time_left(*transport_, batch, std::exchange(moved, false)); });
  }

  std::size_t length = 0;
  for (const Posted& posted : batch) {
    check_wire(posted.request.bytes >= posted.shortest);
    if (posted.receiving) length = posted.request.bytes;
  }
  batch.clear();
  return length;
}

}  // namespace colligo::coll
