#include "comm/completion.hpp"

#include <colligo/error.hpp>
#include <mutex>

#include "comm/waiter.hpp"

namespace colligo::comm {
namespace {

Duration left_of(std::optional<Deadline> deadline) { return deadline ? deadline->left() : Duration::max(); }

[[noreturn, gnu::cold, gnu::noinline]] void refuse_forked_wait() {
  throw InvalidArgument("colligo: a forked child cannot wait for its parent's call");
}

/// For a callback that is still running when its group is gone.
[[gnu::noinline]] bool wait_without_executor(Completion& completion, std::optional<Deadline> deadline) {
  return wait_until(
      completion.wakeup(), {}, [&] { return completion.done(); }, [&] { return left_of(deadline); });
}

}  // namespace

std::string text_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    return trace::FlightRecorder::unquoted(known.what());
  } catch (...) {
    return "an unknown exception";
  }
}

[[gnu::noinline]] bool Executor::wait_passively(Completion& completion, std::optional<Deadline> deadline) {
  Waiter waiter(*this, deadline, completion);
  // No spinning: the thread that does the work may need this core.
  return wait_until(
      completion.wakeup(), {}, [&] { return completion.done(); }, [&] { return waiter.time_left(); });
}

SpinPolicy Executor::spin_policy(std::optional<Deadline> deadline) const {
  const SpinPolicy spin_policy = comm_state_->spin_policy();
  return left_of(deadline) > spin_policy.spin + spin_policy.yield ? spin_policy : SpinPolicy{};
}

Duration Executor::time_left(std::optional<Deadline> deadline) const {
  comm_state_->check_interrupt();
  return left_of(deadline);
}

Duration Executor::time_left_to_close() const {
  if (capture_exception([this] { comm_state_->check_interrupt(); })) comm_state_->abort("interrupted");
  return Duration::max();
}

std::shared_ptr<Completion> Completion::successor_of(const std::shared_ptr<Completion>& predecessor) {
  auto next = std::make_shared<Completion>(predecessor->executor_);
  next->waiter_may_run_it_ = false;
  next->predecessor_ = predecessor;
  return next;
}

std::shared_ptr<Completion> Completion::pending_origin() const {
  std::shared_ptr<Completion> earlier = predecessor_.lock();
  while (earlier && !earlier->done() && earlier->is_callback()) earlier = earlier->predecessor_.lock();
  return earlier && !earlier->done() ? earlier : nullptr;
}

void Completion::publish(std::exception_ptr error, Received received) {
  error_ = std::move(error);
  if (error_ && prints_error_) unseen_.emplace(error_);
  received_ = received;
  claims_.release();
  if (dependency_) dependency_->place.reset();
  state_ += is_done;
  wakeup_.notify_without_fence();
  any_done.notify_without_fence();
}

std::shared_ptr<const void> Completion::start_callbacks() {
  if ((state_ & has_subscribers) != 0) {
    std::unique_lock lock(lock_);
    std::vector<Callbacks::Task> subscribers = std::exchange(subscribers_, {});
    const std::shared_ptr<Callbacks> callbacks = std::move(callbacks_);
    lock.unlock();
    for (Callbacks::Task& task : subscribers) callbacks ? callbacks->post(std::move(task)) : task.body();
  }
  return std::move(owner_);
}

std::shared_ptr<Executor> Completion::executor() const {
  if (fork_guard_.forked()) refuse_forked_wait();
  return executor_.lock();
}

bool Completion::test() const {
  if (done()) return true;
  if (const auto runner = fork_guard_.forked() ? nullptr : executor_.lock()) runner->poll();
  return done();
}

bool Completion::wait(std::optional<Deadline> deadline) {
  if (done()) return true;
  if (const auto runner = executor())
    return waiter_may_run_it_ ? runner->wait_and_run(*this, deadline) : runner->wait_passively(*this, deadline);
  return wait_without_executor(*this, deadline);
}

void Completion::subscribe(std::function<void()> callback, bool ordered) {
  const bool at_once = done();
  const std::shared_ptr<Executor> runner = at_once ? executor_.lock() : executor();
  Callbacks::Task task{std::move(callback), nullptr};
  if (ordered) {
    const auto activation = Activation::of_callback(runner ? runner->order() : nullptr);
    if (at_once) return activation->run(task.body);
    if (runner) runner->reserve_place(*activation, *this);
    task.activation = activation;
    task.body = [activation, body = std::move(task.body), where = executor_] {
      activation->run(body);
      if (const auto executor = where.lock()) executor->release_place(*activation);
    };
  }
  std::unique_lock lock(lock_);
  // Either `start_callbacks` sees this flag and then takes the lock, or this sees that it is too late.
  const bool too_late = (state_.fetch_or(has_subscribers) & is_done) != 0;
  if (!too_late) subscribers_.push_back(std::exchange(task, {}));
  if (!too_late && runner) callbacks_ = runner->callbacks();
  lock.unlock();
  if (too_late) return task.body();
  if (runner && waiter_may_run_it_) runner->run_in_background();
}

}  // namespace colligo::comm
