#include <colligo/error.hpp>
#include <colligo/work.hpp>

#include "comm/completion.hpp"
#include "comm/waiter.hpp"
#include "util/block_cache.hpp"

namespace colligo {

[[gnu::flatten]] void Work::wait() const {
  if (!completion_) return;
  completion_->wait(std::nullopt);
  if (const std::exception_ptr& failure = completion_->error()) std::rethrow_exception(failure);
  completion_->join();
}

bool Work::wait(Duration timeout) const {
  if (completion_ && !completion_->wait(Deadline(timeout))) return false;
  wait();
  return true;
}

bool Work::test() const {
  if (!completion_) return true;
  if (!completion_->test()) return false;
  completion_->join();
  return true;
}

std::exception_ptr Work::error() const { return completion_ && completion_->done() ? completion_->error() : nullptr; }

[[gnu::flatten]] Received Work::received() const {
  wait();
  return completion_ ? completion_->received() : Received{};
}

void Work::cancel() const {
  if (const auto executor = completion_ && !completion_->done() ? completion_->executor() : nullptr) {
    executor->cancel(*completion_);
  }
}

bool Work::cancelled() const { return comm::is_cancellation(error()); }

Work Work::then(std::function<void()> callback) const {
  return then([callback = std::move(callback)](const Work& work) {
    work.wait();
    callback();
  });
}

Work Work::then(std::function<void(const Work&)> callback) const { return attach(std::move(callback), true); }

Work Work::then_unordered(std::function<void(const Work&)> callback) const {
  return attach(std::move(callback), false);
}

Work Work::attach(std::function<void(const Work&)> callback, bool ordered) const {
  const auto next = completion_ ? comm::Completion::successor_of(completion_)
                                : std::make_shared<comm::Completion>(std::weak_ptr<comm::Executor>());
  auto task = [work = *this, next, callback = std::move(callback)]() mutable {
    capture_exception([&] { work.test(); });  // Orders the stream. Should that fail, so does the callback's `wait`.
    work.error();                             // The callback is told of the outcome, so the error counts as seen.
    const std::exception_ptr error = capture_exception([&] { callback(work); });
    callback = nullptr;  // What it holds, perhaps the group, goes before a waiter can go on to exit.
    next->finish(error, work.completion_ ? work.completion_->received() : Received{});
  };
  if (completion_) {
    completion_->subscribe(std::move(task), ordered);
  } else if (ordered) {  // It may be a send that was quick on this rank, and is slower on another.
    comm::Activation::of_callback(nullptr)->run(task);
  } else {
    task();
  }
  return Work(next);
}

void wait_all(std::span<const Work> works) {
  for (const Work& work : works) {
    const std::exception_ptr error = capture_exception([&] { work.wait(); });
    if (error != work.error()) raise_if(error);  // The wait was interrupted.
  }
  for (const Work& work : works) raise_if(work.error());
}

std::size_t wait_any(std::span<const Work> works) {
  if (works.empty()) throw InvalidArgument("colligo: wait_any needs at least one call");
  const auto is_done = [](const Work& work) { return !work.completion_ || work.completion_->done(); };
  const auto any_is_done = [&] { return std::ranges::any_of(works, is_done); };
  if (!any_is_done()) {
    std::vector<std::shared_ptr<comm::Executor>, BlockAllocator<std::shared_ptr<comm::Executor>>> executors;
    for (const Work& work : works) {
      auto executor = work.completion_->executor();
      if (executor && std::ranges::count(executors, executor) == 0) executors.push_back(std::move(executor));
    }
    const auto poll = [&] {
      for (const auto& executor : executors) executor->poll();
      return any_is_done();
    };
    // A thread can sleep on only one event count, so from then on the groups' own threads move the calls.
    std::vector<comm::Completion*> completions;
    std::optional<comm::Waiter> waiter;
    std::vector<comm::Executor::StallState> stalls;
    const auto before_sleep = [&] {
      if (executors.empty()) return Duration::max();
      for (const auto& executor : executors) executor->run_in_background();
      if (!waiter) {
        for (const Work& work : works) completions.push_back(work.completion_.get());
        waiter.emplace(*executors.front(), std::nullopt, completions);
        stalls.resize(executors.size());
        if (executors.size() == 1) stalls.front().needs_a_call = [&] { return !any_is_done(); };
      }
      for (std::size_t i = 0; i < executors.size(); ++i) executors[i]->check_place(stalls[i]);
      return waiter->time_left();
    };
    const SpinPolicy policy = executors.empty() ? SpinPolicy() : executors.front()->spin_policy(std::nullopt);
    wait_until(comm::Completion::any_done, policy, poll, before_sleep);
  }
  const auto first = std::ranges::find_if(works, is_done);
  first->test();  // Orders its stream after the result.
  return static_cast<std::size_t>(first - works.begin());
}

}  // namespace colligo
