// What collectives and messages have in common as torch's `Work`: results, errors, the future and the streams.
//
// A call is "settled" once its work on the host has ended. A call on a device may still be running there, and may still
// fail; `over` tells when that has ended too.
#pragma once

#include <ATen/record_function.h>

#include <atomic>
#include <colligo/threads.hpp>
#include <functional>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <utility>
#include <vector>

#include "gil_release.hpp"
#include "staging.hpp"
#include "streams.hpp"
#include "unwaited.hpp"

namespace colligo::adapter {

using Future = c10::ivalue::Future;

/// The type and the tensors of one call from torch.
struct Request {
  c10d::OpType type;
  Tensors outputs{};
  Tensors inputs{};             ///< Empty where the outputs are the inputs too.
  const char* title = nullptr;  ///< For the profiler.
  bool writes_outputs = true;   ///< False on the root of a broadcast, and on the other ranks of a reduce.
};

class Operation : public c10d::Work {
 public:
  /// `stream` is where the call runs, if its tensors are on a device.
  Operation(int rank, Request request, std::optional<CallStream> stream, std::shared_ptr<UnseenFailure> unseen)
      : Work(rank, request.type, at::hasCallbacks() ? request.title : nullptr, shapes_for_profiler(request)),
        title_(request.title),
        outputs_(std::move(request.outputs)),
        inputs_(std::move(request.inputs)),
        stream_(std::move(stream)),
        unseen_(std::move(unseen)) {
    if (stream_) unseen_->note_device_call();
  }

  ~Operation() override {
    // A device call's error goes to `UnseenFailure` instead, because synchronizing the device raises it.
    if (!stream_ && !asked_ && !future_ && !result_future_) print_unseen(Work::exception());
    if (!stream_) return;
    failure_of([&] {
      // Destroying the future destroys its events, which needs their device current. See `Event`.
      const c10::DeviceGuard guard(stream_->stream().device());
      future_.reset();
      if (joined_) return;
      for (const at::Tensor& tensor : outputs_) stream_->protect(tensor);
      for (const at::Tensor& tensor : inputs_) stream_->protect(tensor);
    });
  }

  bool isCompleted() override {
    advance();
    return settled() && over();
  }

  bool isSuccess() const override {
    if (settled()) over();
    return !exception();
  }

  std::exception_ptr exception() const override {
    if (auto failure = Work::exception()) return asked_ = true, failure;
    return device_checked_.load(std::memory_order_acquire) ? late_failure_
                                                           : nullptr;  // Pairs with the store in `over`.
  }

  /// Without a timeout, blocks until the call has settled, and makes the current stream wait for the device's work.
  /// With a timeout, also blocks until the device has finished.
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override {
    const bool endless = timeout == kNoTimeout;
    if (!settled() || (stream_ && !endless)) {
      const GilRelease blocking;
      const TimeLimit limit(endless ? Duration::max() : to_duration(timeout));
      help(limit);
      const auto finished = [this] { return check_interrupt(), isCompleted(); };
      if (!await_settled(limit) || (!endless && !poll_until(limit, tick / 100, finished))) {
        throw backend_error(c10::str(title_, " was not complete when wait() timed out after ", timeout.count(),
                                     " ms; the call goes on"));
      }
    }
    if (const auto failure = exception()) unseen_->take(), raise_if(failure);
    synchronize();
    return true;
  }

  /// Blocks until the call has settled. Does not throw the call's error, which a later `wait` reports.
  void wait_until_settled() {
    const TimeLimit endless(Duration::max());
    help(endless);
    await_settled(endless);
  }

  void synchronize() override {
    Work::synchronize();
    if (!settled()) return;
    if (stream_) stream_->join();
    if (!joined_.exchange(true)) inputs_.clear();
  }

  Tensors result() override { return outputs_; }

  c10::intrusive_ptr<Future> getFuture() override {
    std::unique_lock lock(mutex_);
    if (future_) return future_;
    std::vector<c10::Device> devices;
    if (stream_) devices.push_back(stream_->stream().device());
    future_ = c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::move(devices));
    if (outcome_) {
      lock.unlock();
      publish();
      return future_;
    }
    // Wake waiters in the first callback. A thread that returns from wait() then finds the future complete, and later
    // callbacks may call wait() themselves.
    future_->addCallback([this](Future&) { wake_waiters(); }, false);
    for (const auto& marker : markers_) future_->addCallback(marker, false);
    lock.unlock();
    complete_in_background();
    return future_;
  }

  /// A future of the `WorkResult` with which the call settled. Torch's flight recorder uses it to see that a call
  /// ended.
  c10::intrusive_ptr<Future> getFutureResult() override {
    std::unique_lock lock(mutex_);
    if (result_future_) return result_future_;
    result_future_ = c10::make_intrusive<Future>(c10::AnyEnumType::get());
    const bool known = outcome_.has_value();
    lock.unlock();
    known ? set_result() : complete_in_background();
    return result_future_;
  }

  // No `override`, because older versions of torch lack this method.
  // NOLINTNEXTLINE(modernize-use-override,clang-diagnostic-inconsistent-missing-override)
  bool hasFutureResult() const { return true; }

  /// Adds `marker` as a callback, after those that the future has now and before any added later, without creating the
  /// future. `marker` may never run if the future is already complete or is never created.
  void mark_callbacks(std::function<void(Future&)> marker) {
    const std::lock_guard lock(mutex_);
    if (future_) return future_->addCallback(std::move(marker), false);
    markers_.push_back(std::move(marker));
  }

 protected:
  /// Settles the call if it has finished. Never blocks.
  virtual void advance() {}
  /// Makes progress on the call from a thread that waits for it, for at most `limit`.
  virtual void help(const TimeLimit& limit) = 0;
  /// Arranges for the call to settle as soon as it finishes, even if no thread waits for it.
  virtual void complete_in_background() {}
  /// Called once the device has finished. Throws if an abort may have cut its work short after the call had settled.
  virtual void check_device_result() const {}

  bool settled() const { return settled_.load(std::memory_order_acquire); }  // Pairs with the store in `wake_waiters`.

  /// Settles the call, and runs the future's callbacks. Called once.
  void complete(std::exception_ptr failure) {
    std::unique_lock lock(mutex_);
    outcome_ = std::move(failure);
    const bool has_future = static_cast<bool>(future_);
    const bool has_result_future = static_cast<bool>(result_future_);
    lock.unlock();
    has_future ? publish() : wake_waiters();
    if (has_result_future) set_result();
  }

  /// Runs `step` with the call's stream as the current one.
  template <class Step>
  void on_stream(Step step) const {
    const c10::OptionalStreamGuard guard(stream_ ? std::optional(stream_->stream()) : std::nullopt);
    step();
  }

  Device device() const { return stream_ ? stream_->device() : Device{}; }

  const char* const title_;
  const Tensors outputs_;
  Tensors inputs_;
  std::optional<CallStream> stream_;
  const std::shared_ptr<UnseenFailure> unseen_;

 private:
  static std::optional<Tensors> shapes_for_profiler(const Request& request) {
    if (!at::hasCallbacks()) return std::nullopt;
    return request.inputs.empty() ? request.outputs : request.inputs;
  }

  /// Whether a settled call has also ended on the device. An abort unblocks the stream just as success does, so the
  /// first time that it has, `check_device_result` looks for a late failure.
  bool over() const {
    if (!stream_ || Work::exception()) return true;
    if (!stream_->finished()) return false;
    std::call_once(device_completion_, [this] {
      late_failure_ = failure_of([this] { check_device_result(); });
      device_checked_.store(true, std::memory_order_release);  // Pairs with the load in `exception`.
    });
    return true;
  }

  void publish() {
    if (*outcome_) return unseen_->take(), future_->setError(*outcome_);
    on_stream([this] { future_->markCompleted(outputs_); });
  }

  void set_result() {
    result_future_->markCompleted(static_cast<std::int64_t>(status_for<c10d::WorkResult>(*outcome_)));
  }

  void wake_waiters() {
    finish(*outcome_);
    settled_.store(true, std::memory_order_release);  // Pairs with the load in `settled`.
  }

  bool await_settled(const TimeLimit& limit) {
    const auto woken = [&] {
      std::unique_lock lock(mutex_);
      return cv_.wait_for(lock, std::min(tick, limit.left()), [this] { return completed_; });
    };
    for (BindingWait wait(!limit.endless()); !woken(); wait.poll()) {
      if (limit.left() == Duration::zero()) return false;
      check_interrupt();
    }
    settled_.store(true, std::memory_order_release);  // The thread in `wake_waiters` may not have got this far.
    return true;
  }

  // Under `mutex_`, and constant once set.
  std::optional<std::exception_ptr> outcome_;
  c10::intrusive_ptr<Future> future_;
  c10::intrusive_ptr<Future> result_future_;
  std::vector<std::function<void(Future&)>> markers_;

  mutable std::once_flag device_completion_;
  mutable std::exception_ptr late_failure_;  ///< Constant once `device_checked_` is set.
  mutable std::atomic<bool> device_checked_ = false;

  mutable std::atomic<bool> asked_ = false;  ///< Whether `exception` has returned the error. Guards no data.
  std::atomic<bool> settled_ = false;
  std::atomic<bool> joined_ = false;  ///< A caller's stream has been ordered after the call.
};

}  // namespace colligo::adapter
