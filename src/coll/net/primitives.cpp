#include "coll/net/primitives.hpp"

#include <utility>

#include "transport/sleeper.hpp"

namespace colligo::net {

std::size_t Port::wait(Batch& batch) {
  struct ChannelBell : Sleeper {
    explicit ChannelBell(Channel& source) : channel(source) {}
    int arm() const { return channel.arm(); }
    Channel& channel;
  } bell(*channel_);

  auto next = batch.begin();
  const auto all_done = [&] {
    while (next != batch.end() && next->request.state == Request::State::done) ++next;
    return next == batch.end();
  };
  bool moved = true;
  const auto ready = [&] {
    if (channel_->progress()) {
      moved = true;
      bell.rouse();
    }
    return all_done();
  };
  if (!all_done()) {
    wait_until(bell, manners_.pace(), ready,
               [&] { return manners_.patience(*channel_, batch, std::exchange(moved, false)); });
  }

  std::size_t length = 0;
  for (const Posted& posted : batch) length = posted.receiving ? posted.request.bytes : length;
  batch.clear();
  return length;
}

}  // namespace colligo::net
