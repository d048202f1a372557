#include "comm/completion.hpp"

#include <colligo/error.hpp>

namespace colligo::group {
namespace {

Duration left_of(std::optional<Deadline> deadline) { return deadline ? deadline->left() : Duration::max(); }

}  // namespace

bool Driver::watch(Completion& completion, std::optional<Deadline> deadline) const {
  // No spinning: the thread that does the work may need this core.
  return wait_until(
      completion.bell(), {}, [&] { return completion.done(); }, [&] { return patience(deadline); });
}

Pace Driver::pace(std::optional<Deadline> deadline) const {
  const Pace pace = link_->pace();
  return left_of(deadline) > pace.spin + pace.yield ? pace : Pace{};
}

Duration Driver::patience(std::optional<Deadline> deadline) const {
  link_->check_interrupt();
  return left_of(deadline);
}

Duration Driver::patience_to_close() const {
  if (outcome_of([this] { link_->check_interrupt(); })) link_->abort("interrupted");
  return Duration::max();
}

std::shared_ptr<Completion> Completion::successor() const {
  auto next = std::make_shared<Completion>(driver_, callbacks_);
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
  bell_.ring();
  for (Callbacks::Task& task : subscribers) callbacks_->post(std::move(task));
  return std::move(owner_);
}

bool Completion::wait(std::optional<Deadline> deadline) {
  if (done()) return true;
  check_origin();
  if (const auto driver = driver_.lock()) {
    return helpable_ ? driver->drive(*this, deadline) : driver->watch(*this, deadline);
  }
  // The group is gone, and its last callbacks are still running.
  return wait_until(
      bell_, {}, [&] { return done(); }, [&] { return left_of(deadline); });
}

void Completion::subscribe(std::function<void()> callback) {
  if (!done()) {
    check_origin();
    const std::lock_guard lock(mutex_);
    if (!done()) {
      subscribers_.emplace_back(std::move(callback));
      return;
    }
  }
  callback();
}

void Completion::check_origin() const {
  if (origin_.forked()) throw InvalidArgument("colligo: a forked child cannot wait for its parent's call");
}

}  // namespace colligo::group
