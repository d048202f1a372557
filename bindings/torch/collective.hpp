#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <utility>

#include "launch_place.hpp"
#include "tensor_ops.hpp"
#include "work_queue.hpp"

namespace colligo::adapter {

inline bool may_go_to_vendor(Backend route) {
  return route == Backend::automatic || route == Backend::nccl || route == Backend::rccl || route == Backend::ccl;
}

/// A collective from the moment that torch makes it until its `Work` is dropped.
class Collective final : public WorkQueue::Job {
 public:
  /// Gets the tensors as arguments, so that it need not hold them a second time.
  using Body = std::function<void(const TensorOps& exchange, const Tensors& outputs, const Tensors& inputs)>;

  struct Terms {
    std::optional<Duration> timeout;
    Backend route;
    std::uint64_t sequence_number;
  };

  Collective(const std::shared_ptr<WorkQueue>& queue, int rank, Request request, std::optional<CallStream> stream,
             Terms terms, Body body)
      : Job(rank, std::move(request), std::move(stream), queue->unseen_failure()),
        queue_(queue),
        terms_(terms),
        body_(std::move(body)) {}

  std::uint64_t getSequencenumber() const override { return terms_.sequence_number; }

  /// Queues the call. If the caller is going to wait, and it is next, carries it out here.
  void submit(WorkQueue& queue, bool caller_waits) {
    const auto self = c10::intrusive_ptr<Collective>::unsafe_reclaim_from_nonowning(this);
    queue.check_usable();
    if (stream_) place_.take(self, queue.group(), device(), may_go_to_vendor(terms_.route));
    queue.submit(self, caller_waits);
  }

  /// The other ranks may be inside the call, so it cannot be withdrawn alone.
  void abort() override {
    if (const auto queue = queue_.lock(); queue && !settled()) queue->group().abort("Work.abort() was called");
  }

  /// Waits for a blocking call. Its tensors are the caller's again afterwards, so Ctrl-C cannot leave it running.
  void see_through(const Group& group) {
    try {
      wait();
    } catch (...) {
      if (settled()) throw;
      group.abort("interrupted");
      // One that has not begun will find the group failed, and write nothing. Its turn may be far off.
      if (claimed_.exchange(true)) poll_until(TimeLimit(Duration::max()), tick, [this] { return settled(); });
      throw;
    }
  }

 private:
  void carry_out(const Group& group) override {
    place_.leave_after([&] {
      auto failure = run_body(group);
      if (failure && stream_) unseen_->record(failure);
      complete(WorkQueue::reported(queue_, std::move(failure)));
    });
  }

  std::exception_ptr run_body(const Group& group) {
    claimed_.exchange(true);
    return failure_of([&] {
      const WorkQueue::InLibrary in_library(group);
      try {
        on_stream([&] {
          if (stream_) stream_->begin();
          body_(TensorOps(group, terms_.timeout, terms_.route, device()), outputs_, inputs_);
          if (stream_) stream_->end();
        });
      } catch (const Error&) {
        throw;
      } catch (const std::exception& error) {
        // Torch failed between the library's calls, so this rank may be out of step with the others.
        group.abort(text_of(error));
        throw;
      }
    });
  }

  void help(const TimeLimit& limit) override {
    // A call cannot be left halfway, so a waiter with a deadline does not take it over.
    if (const auto queue = queue_.lock()) queue->help(*this, limit.endless());
  }

  void check_landing() const override {
    const auto queue = queue_.lock();
    if (const auto error = queue ? queue->group().error() : nullptr) std::rethrow_exception(error);
  }

  std::weak_ptr<WorkQueue> queue_;
  Terms terms_;
  Body body_;
  LaunchPlace place_;
  std::atomic<bool> claimed_ = false;  ///< The exchanges in `see_through` and `run_body` pair with each other.
};

}  // namespace colligo::adapter
