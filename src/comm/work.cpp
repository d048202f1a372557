#include <colligo/work.hpp>

#include "comm/completion.hpp"

namespace colligo {

void Work::wait() const {
  if (completion_) completion_->wait(std::nullopt);
  if (const auto failure = error()) std::rethrow_exception(failure);
  if (completion_) completion_->join();
}

bool Work::wait(Duration timeout) const {
  if (completion_ && !completion_->wait(Deadline(timeout))) return false;
  wait();
  return true;
}

bool Work::test() const {
  if (!completion_) return true;
  if (!completion_->done()) return false;
  completion_->join();
  return true;
}

std::exception_ptr Work::error() const { return completion_ && completion_->done() ? completion_->error() : nullptr; }

Received Work::received() const {
  wait();
  return completion_ ? completion_->received() : Received{};
}

Work Work::then(std::function<void()> callback) const {
  return then([callback = std::move(callback)](const Work& work) {
    work.wait();
    callback();
  });
}

Work Work::then(std::function<void(const Work&)> callback) const {
  const auto next = completion_ ? completion_->successor()
                                : std::make_shared<comm::Completion>(std::weak_ptr<comm::Executor>(), nullptr);
  auto task = [work = *this, next, callback = std::move(callback)]() mutable {
    capture_exception([&] { work.test(); });  // Orders the stream. Should that fail, so does the callback's `wait`.
    const std::exception_ptr error = capture_exception([&] { callback(work); });
    callback = nullptr;  // What it holds, perhaps the group, goes before a waiter can go on to exit.
    next->finish(error, work.completion_ ? work.completion_->received() : Received{});
  };
  if (completion_) {
    completion_->subscribe(std::move(task));
  } else {
    task();
  }
  return Work(next);
}

}  // namespace colligo
