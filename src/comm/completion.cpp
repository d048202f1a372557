#include "comm/completion.hpp"

#include <colligo/error.hpp>

namespace colligo::comm {
namespace {

Duration left_of(std::optional<Deadline> deadline) { return deadline ? deadline->left() : Duration::max(); }

}  // namespace

bool Executor::watch(Completion& completion, std::optional<Deadline> deadline) const {
  // No spinning: the thread that does the work may need this core.
  return wait_until(
      completion.wakeup(), {}, [&] { return completion.done(); }, [&] { return time_left(deadline); });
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

std::shared_ptr<Completion> Completion::successor() const {
  auto next = std::make_shared<Completion>(executor_, callbacks_);
  next->helpable_ = false;
  return next;
}

std::shared_ptr<const void> Completion::finish(std::exception_ptr error, Received received) {
  error_ = std::move(error);
  received_ = received;
  if (dependency_) dependency_->place.reset();
  std::vector<Callbacks::Task> subscribers;
  {
    const std::lock_guard lock(mutex_);
    done_.store(true, std::memory_order_release);
    subscribers.swap(subscribers_);
  }
  wakeup_.notify();
  for (Callbacks::Task& task : subscribers) callbacks_->post(std::move(task));
  return std::move(owner_);
}

bool Completion::wait(std::optional<Deadline> deadline) {
  if (done()) return true;
  check_not_forked();
  if (const auto executor = executor_.lock()) {
    return helpable_ ? executor->drive(*this, deadline) : executor->watch(*this, deadline);
  }
  // The group is gone, and its last callbacks are still running.
  return wait_until(
      wakeup_, {}, [&] { return done(); }, [&] { return left_of(deadline); });
}

void Completion::subscribe(std::function<void()> callback) {
  if (!done()) {
    check_not_forked();
    const std::lock_guard lock(mutex_);
    if (!done()) {
      subscribers_.emplace_back(std::move(callback));
      return;
    }
  }
  callback();
}

void Completion::check_not_forked() const {
  if (fork_guard_.forked()) throw InvalidArgument("colligo: a forked child cannot wait for its parent's call");
}

}  // namespace colligo::comm
