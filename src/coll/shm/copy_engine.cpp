#include "coll/shm/copy_engine.hpp"

#include <pthread.h>

#include <array>

#include "util/exceptions.hpp"
#include "util/process.hpp"

namespace colligo::coll {
namespace {

using namespace std::chrono_literals;

constexpr SpinPolicy spin_policy{.spin = 30us};

}  // namespace

CopyEngine::~CopyEngine() {
  ending_ = true;
  work_.notify();
  for (std::thread& helper : helpers_) helper.join();
}

void CopyEngine::copy_long(std::byte* to, ConstBytes from, bool streamed) {
  if (from.empty() || to == from.data()) return;
  const auto copy = [&](std::size_t at, std::size_t length) {
    if (streamed) return kernels::stream(to + at, from.subspan(at, length));
    put(to + at, from.subspan(at, length));
  };
  share(from.size(), std::cref(copy));
}

void CopyEngine::reduce_long(Dtype dtype, const Reduction& reduction, const kernels::Operands& operands) {
  const auto reduce = [&](std::size_t at, std::size_t length) {
    std::array<const std::byte*, kernels::max_sources> sources;
    std::ranges::transform(operands.sources, sources.begin(), [&](const std::byte* source) { return source + at; });
    kernels::Operands part = operands;
    part.sources = {sources.data(), operands.sources.size()};
    part.out += at;
    if (part.copy != nullptr) part.copy += at;
    part.bytes = length;
    kernels::reduce(dtype, reduction, part);
  };
  share(operands.bytes, std::cref(reduce));
}

void CopyEngine::start_helpers() {
  helpers_.reserve(tuning_.copy_threads - 1);
  while (std::ssize(helpers_) < tuning_.copy_threads - 1)
    helpers_.push_back(start_thread("colligo-copy", [this] { help(); }));
}

/// Splits `bytes` into shares, and runs `task` on each, on this thread and the helpers. This thread takes every share
/// that no helper has taken, so a helper that is asleep or has no free core delays nothing.
void CopyEngine::share(std::size_t bytes, const Task& task) {
  const auto count = static_cast<int>(std::min<std::size_t>(bytes / tuning_.least_share, tuning_.copy_threads));
  if (!sharing_ || count < 2) return task(0, bytes);
  if (!std::exchange(helpers_started_, true))
    capture_exception([this] { start_helpers(); });  // Failing to start a helper is not an error.

  task_ = &task;
  bytes_ = bytes;
  share_bytes_ = round_up((bytes + count - 1) / count, shm::line);
  unfinished_.store(count, std::memory_order_relaxed);
  untaken_.store(count, std::memory_order_release);
  work_.notify();
  copy_shares();
  wait_until(
      done_, spin_policy, [this] { return unfinished_.load(std::memory_order_acquire) == 0; }, [] { return tick; });
}

void CopyEngine::copy_shares() {
  for (int left = untaken_.load(std::memory_order_relaxed); left > 0;) {
    if (!untaken_.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) continue;
    const std::size_t at = --left * share_bytes_;
    if (at < bytes_) (*task_)(at, std::min(share_bytes_, bytes_ - at));
    if (unfinished_.fetch_sub(1, std::memory_order_release) == 1) done_.notify();
  }
}

void CopyEngine::help() {
  // A SCHED_BATCH thread does not preempt a running thread when it wakes.
  const sched_param unused{};
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &unused);

  const auto called = [this] { return untaken_.load(std::memory_order_relaxed) > 0 || ending_; };
  while (!ending_) {
    copy_shares();
    if (wait_until(work_, spin_policy, called, [] { return Duration::zero(); })) continue;
    // A helper checks for no failures or deadlines, so it sleeps until notified and not just for a `tick`.
    if (const auto ticket = work_.arm(); !called()) work_.sleep(ticket, 24h);
  }
}

}  // namespace colligo::coll
