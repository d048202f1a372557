#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "coll/net/pacer.hpp"
#include "transport/transport.hpp"
#include "util/bytes.hpp"
#include "util/wait.hpp"

namespace colligo::coll {

/// The primitives from which network algorithms are built: post sends and receives in a batch, then wait for the batch.
/// Used by one thread at a time. After an exception, call `close` before releasing any buffer.
class NetPrimitives {
 public:
  struct Posted {
    int peer;
    bool receiving;
    std::size_t shortest = 0;  ///< Of a recv: a shorter message is malformed.
    transport::Request request{};
  };

  /// The transport points into a batch's requests, so this class owns the batches and a deque keeps them from moving.
  using Batch = std::deque<Posted>;

  /// How to wait. `time_left` is as for `wait_until`; `moved` says whether there was progress since its last call.
  struct WaitPolicy {
    std::function<SpinPolicy()> spin_policy;
    std::function<Duration(transport::Transport&, const Batch&, bool moved)> time_left;
  };

  NetPrimitives(std::unique_ptr<transport::Transport> transport, WaitPolicy wait_policy, Pacer pacer = Pacer())
      : wait_policy_(std::move(wait_policy)), pacer_(pacer), transport_(std::move(transport)) {}

  /// One of four batches: enough for two chunks in each of the two network stages of `Hierarchy::pipeline`.
  Batch& batch(std::size_t index = 0) { return batches_.at(index); }

  /// For a message whose length both ends know. Empty messages are skipped.
  void send(Batch& batch, int peer, ConstBytes message) {
    if (!message.empty()) send_any(batch, peer, message);
  }
  void recv(Batch& batch, int peer, Bytes buffer) {
    if (!buffer.empty()) recv_any(batch, peer, buffer, buffer.size());
  }

  /// For a message whose length the receiver does not know, up to its buffer's size. Empty messages are sent too.
  void send_any(Batch& batch, int peer, ConstBytes message) {
    transport_->send(peer, message, batch.emplace_back(Posted{peer, false}).request);
  }
  void recv_any(Batch& batch, int peer, Bytes buffer, std::size_t shortest = 0) {
    Posted& posted = batch.emplace_back(Posted{peer, true, shortest});
    posted_bytes_ += shortest;
    last_sender_ = peer;
    if (paced_since_) awaited_.push_back({&batch, &posted, posted_bytes_ - shortest});
    transport_->recv(peer, buffer, posted.request);
  }

  /// Waits for all of `batch`, and empties it. Returns the length of the last message that it received.
  std::size_t wait(Batch& batch);

  const Pacer& pacer() const { return pacer_; }

  /// Runs `algorithm` under the `Pacer`'s window, and times it. Each rank should receive about as much as it sends.
  template <class Algorithm>
  void paced(Algorithm algorithm) {
    paced_since_ = Clock::now();
    posted_bytes_ = 0;
    algorithm();
    end_pacing();
  }

  /// Call before posting each *round*. Within `paced`, waits for all recvs but the last one and those that fit the
  /// window. That cannot deadlock if all ranks take the rounds in one order, and post a message's send and recv in the
  /// same round.
  void start_round();

  void progress() {
    if (transport_) transport_->progress();
  }

  void linger() {
    if (transport_) transport_->linger();
  }

  /// Destroys the transport, which cancels all pending transfers.
  void close() { transport_.reset(); }

 private:
  struct Awaited {
    const Batch* batch;
    const Posted* recv;
    std::size_t offset;  // `posted_bytes_` before it.
  };

  template <class Done>
  void progress_until(const Batch& batch, bool spins, Done done);

  void end_pacing();

  WaitPolicy wait_policy_;
  Pacer pacer_;
  std::optional<Clock::time_point> paced_since_;
  std::size_t posted_bytes_ = 0;  // Of the recvs in `paced`.
  int last_sender_ = 0;
  std::deque<Awaited> awaited_;  // Within `paced`: the recvs that no wait has covered, oldest first.
  std::array<Batch, 4> batches_;
  std::unique_ptr<transport::Transport> transport_;  // Declared last, so it is destroyed before the requests.
};

}  // namespace colligo::coll
