#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>

#include "transport/transport.hpp"
#include "util/bytes.hpp"
#include "util/wait.hpp"

namespace colligo::coll {

/// The verbs that network algorithms are written in: post sends and receives in a batch, then wait for the batch.
/// Used by one thread at a time. After an exception the port must be closed before any buffer is released.
class NetPrimitives {
 public:
  struct Posted {
    int peer;
    bool receiving;
    transport::Request request{};
  };

  /// Holds requests in place, and so belongs to the port.
  using Batch = std::deque<Posted>;

  /// How to wait. `time_left` is as for `wait_until`; it is told whether anything has moved since it was last asked.
  struct WaitPolicy {
    std::function<SpinPolicy()> spin_policy;
    std::function<Duration(transport::Transport&, const Batch&, bool moved)> time_left;
  };

  NetPrimitives(std::unique_ptr<transport::Transport> transport, WaitPolicy wait_policy)
      : wait_policy_(std::move(wait_policy)), transport_(std::move(transport)) {}

  /// Enough for two stages of two chunks.
  Batch& batch(std::size_t index = 0) { return batches_.at(index); }

  /// A message whose length both ends know. An empty one is no message.
  void send(Batch& batch, int peer, ConstBytes message) {
    if (!message.empty()) send_any(batch, peer, message);
  }
  void recv(Batch& batch, int peer, Bytes buffer) {
    if (!buffer.empty()) recv_any(batch, peer, buffer);
  }

  /// A message of any length up to the buffer's.
  void send_any(Batch& batch, int peer, ConstBytes message) {
    transport_->send(peer, message, batch.emplace_back(Posted{peer, false}).request);
  }
  void recv_any(Batch& batch, int peer, Bytes buffer) {
    transport_->recv(peer, buffer, batch.emplace_back(Posted{peer, true}).request);
  }

  /// Waits for all of `batch`, and empties it. Returns the length of the last message that it received.
  std::size_t wait(Batch& batch);

  void progress() {
    if (transport_) transport_->progress();
  }

  /// Ends every transfer.
  void close() { transport_.reset(); }

 private:
  WaitPolicy wait_policy_;
  std::array<Batch, 4> batches_;
  std::unique_ptr<transport::Transport> transport_;  // Last, so that it goes before the requests.
};

}  // namespace colligo::coll
