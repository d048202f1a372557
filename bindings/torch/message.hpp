#pragma once

#include <atomic>
#include <colligo/group.hpp>
#include <memory>
#include <utility>

#include "operation.hpp"
#include "work_queue.hpp"

namespace colligo::adapter {

/// The `Work` of a send or a recv. The library makes progress on it in the background. The first thread that sees it
/// finished completes the `Work`, in `advance`.
class Message final : public Operation {
 public:
  Message(const std::shared_ptr<WorkQueue>& queue, Request request, std::optional<CallStream> stream)
      : Operation(queue->group().rank(), std::move(request), std::move(stream), queue->unseen_failure()),
        queue_(queue),
        staging_(device(), false) {}

  void start(const Group& group, int peer, int tag, std::optional<Duration> timeout, Backend route) {
    MessageOptions options{.tag = tag,
                           .owner = std::make_shared<c10::intrusive_ptr<Message>>(self()),
                           .backend = route,
                           .wait_timeout = timeout};
    if (stream_) pending_.emplace(device().index);
    on_stream([&] {
      if (stream_) stream_->begin();
      work_ = outputs_.empty() ? group.send_async(staging_.read(inputs_[0]), peer, std::move(options))
                               : group.recv_async(staging_.write(outputs_[0]), peer, std::move(options));
    });
    if (stream_ || staging_.owes_results() || recordFunctionEndCallback_) complete_in_background();
  }

  int sourceRank() const override {
    if (outputs_.empty()) return Operation::sourceRank();
    TORCH_CHECK(work_.test(), "sourceRank() is known only once the recv is complete");
    int source = any_source;
    raise_if(failure_of([&] { source = work_.received().source; }));
    return source;
  }

  void abort() override {
    if (const auto queue = queue_.lock(); queue && !work_.test()) queue->group().abort("Work.abort() was called");
  }

 private:
  c10::intrusive_ptr<Message> self() { return c10::intrusive_ptr<Message>::unsafe_reclaim_from_nonowning(this); }

  void advance() override {
    if (!work_.test() || concluded_.exchange(true)) return;
    auto failure = failure_of([this] {
      const Received received = work_.received();
      if (!outputs_.empty() && received.bytes != outputs_[0].nbytes()) {
        throw InvalidArgument(c10::str("colligo: recv: rank ", received.source, " sent ",
                                       received.bytes / outputs_[0].itemsize(), " elements, but the tensor has ",
                                       outputs_[0].numel()));
      }
      on_stream([this] {
        staging_.deliver();
        if (stream_) stream_->end();
      });
    });
    // Reset `pending_` after recording the failure, so that `synchronize` finds it, and before `complete` runs the
    // callbacks, which may block on anything.
    if (failure && stream_) unseen_->record(failure);
    pending_.reset();
    complete(WorkQueue::reported(queue_, std::move(failure)));
  }

  void help(const TimeLimit& limit) override {
    const auto failure = failure_of([&] { work_.wait(limit.left()); });
    interpreter.rethrow_interrupt();
    if (!work_.test()) raise_if(failure);
    advance();
  }

  /// Has `advance` called when the message ends. The future's callbacks must be able to run concurrently with the
  /// group's other callbacks: one that waited for another future would hold up the callback that has to complete it.
  void complete_in_background() override {
    work_.then_unordered([message = self()](const colligo::Work&) mutable {
      WorkQueue::run_callbacks(message->queue_, [&] { std::exchange(message, {})->advance(); });
    });
  }

  std::weak_ptr<WorkQueue> queue_;
  TensorStaging staging_;
  colligo::Work work_;
  std::optional<PendingCall> pending_;
  std::atomic<bool> concluded_ = false;
};

}  // namespace colligo::adapter
