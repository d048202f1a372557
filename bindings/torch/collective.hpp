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

/// The `Work` of one collective, which is also its job in the `WorkQueue`.
class Collective final : public WorkQueue::Job {
 public:
  /// Makes the library's calls. The tensors are arguments, so that the closure holds no second reference to them.
  using Body = std::function<void(const TensorOps& exchange, const Tensors& outputs, const Tensors& inputs)>;

  struct Parameters {
    std::optional<Duration> timeout;
    Backend route;
    std::uint64_t sequence_number;
    Kind kind;
    bool writes_outputs;
  };

  Collective(const std::shared_ptr<WorkQueue>& queue, int rank, Request request, std::optional<CallStream> stream,
             Parameters parameters, Body body)
      : Job(rank, std::move(request), std::move(stream), queue->unseen_failure()),
        queue_(queue),
        parameters_(parameters),
        body_(std::move(body)) {}

  std::uint64_t getSequencenumber() const override { return parameters_.sequence_number; }

  /// Queues the call. If `caller_waits` and the call is next in the queue, runs it on this thread.
  void submit(WorkQueue& queue, bool caller_waits) {
    const auto self = c10::intrusive_ptr<Collective>::unsafe_reclaim_from_nonowning(this);
    queue.check_usable();
    if (stream_) place_.take(self, queue.group(), device(), may_go_to_vendor(parameters_.route));
    if (!stream_ && !caller_waits) claim_tensors(queue.group());
    queue.submit(self, caller_waits);
  }

  /// Aborts the whole group, because other ranks may already be inside this call.
  void abort() override {
    if (const auto queue = queue_.lock(); queue && !settled()) queue->group().abort("Work.abort() was called");
  }

  /// Waits for a blocking call. On Ctrl-C, aborts the group and waits for the call to stop, because the caller may
  /// reuse the tensors as soon as this returns.
  void wait_blocking(const Group& group) {
    try {
      wait();
    } catch (...) {
      if (settled()) throw;
      group.abort("interrupted");
      // Wait only if the call has begun. Otherwise it may be far back in the queue, and when it runs it will find the
      // group failed and write nothing.
      if (claimed_.exchange(true)) poll_until(TimeLimit(Duration::max()), tick, [this] { return settled(); });
      throw;
    }
  }

 private:
  /// Marks the tensors as in use until this call has run, so that a message or another group's call that would race
  /// with it is refused. Skips a tensor with gaps between its elements, since another tensor may lie in the gaps.
  void claim_tensors(const Group& group) {
    const auto add = [](std::vector<ConstBuffer>& buffers, const Tensors& tensors) {
      for (const at::Tensor& tensor : tensors) {
        const bool dense = tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
                           tensor.has_storage() && !tensor.is_nested() && tensor.is_non_overlapping_and_dense();
        if (dense) buffers.emplace_back(tensor.const_data_ptr(), tensor.nbytes(), Dtype::bytes);
      }
    };
    try {
      std::vector<ConstBuffer> written;
      std::vector<ConstBuffer> read;
      add(parameters_.writes_outputs ? written : read, outputs_);
      add(read, inputs_);
      claim_ = group.claim(written, read);
    } catch (const std::exception& error) {
      body_ = [kind = parameters_.kind, why = text_of(error)](const TensorOps& ops, auto&, auto&) {
        ops.refuse(kind, why);
      };
    }
  }

  void carry_out(const Group& group) override {
    place_.leave_after([&] {
      auto failure = run_body(group);
      claim_.reset();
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
          body_(TensorOps(group, parameters_.timeout, parameters_.route, device()), outputs_, inputs_);
          if (stream_) stream_->end();
        });
      } catch (const Error&) {
        throw;
      } catch (const std::exception& error) {
        // Abort the group. Torch threw between two of the library's calls, so this rank may have skipped one that the
        // other ranks make.
        group.abort(text_of(error));
        throw;
      }
    });
  }

  void help(const TimeLimit& limit) override {
    // Run the call on this thread only if the wait has no timeout, because a call cannot be left halfway.
    if (const auto queue = queue_.lock()) queue->help(*this, limit.endless());
  }

  void check_device_result() const override {
    const auto queue = queue_.lock();
    if (const auto error = queue ? queue->group().error() : nullptr) std::rethrow_exception(error);
  }

  std::weak_ptr<WorkQueue> queue_;
  Parameters parameters_;
  Body body_;
  LaunchPlace place_;
  std::shared_ptr<const void> claim_;
  /// Set when the call begins, or when its caller gives up. The exchanges in `run_body` and `wait_blocking` pair with
  /// each other.
  std::atomic<bool> claimed_ = false;
};

}  // namespace colligo::adapter
