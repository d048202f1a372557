#include "comm/queue.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>

#include "comm/waiter.hpp"
#include "fault/hang_detector.hpp"
#include "util/log.hpp"

namespace colligo::comm {

/// Returns the place that this thread's activation or its nearest ancestor holds, or `entries_.end()` if none does.
/// This thread's calls are inserted before it.
Queue::Entries::iterator Queue::own_place() {
  auto place = entries_.end();
  Activation::any_of_lineage([&](const Activation& activation) {
    if (const auto found = places_.find(&activation); found != places_.end()) place = found->second;
    return place != entries_.end();
  });
  return place;
}

/// Queues `entry`. If the queue is closed, queues nothing and returns `entries_.end()`, unless this thread holds a
/// place: its calls count as made before the close.
Queue::Entries::iterator Queue::insert(Entry entry) {
  auto place = own_place();
  if (closed_ && place == entries_.end()) return place;
  if (place == entries_.end() && Activation::in_callback() && !places_.empty()) {
    // A callback without a place here goes before those that were attached after it. Two callbacks that each call the
    // other's group would otherwise wait for each other.
    const auto is_later = [now = Activation::now()](const Entry& other) {
      return other.holder != nullptr && other.holder->time() > now;
    };
    place = std::ranges::find_if(entries_, is_later);
  }
  contended_ = true;
  return entries_.insert(place, std::move(entry));
}

void Queue::erase(Entries::iterator entry) {
  if (entry->holder != nullptr) places_.erase(entry->holder);
  entries_.erase(entry);
  ++progress_;
  contended_ = !entries_.empty() || closed_;
  if (closed_) idle_.notify();
}

/// Throws Error if there is no free worker, and none can be started.
void Queue::need_worker() {
  if (free_workers_ > 0 || drained_) return;
  try {
    workers_.start("colligo-work", [self = shared_from_this()] { self->serve(); });
    ++free_workers_;
  } catch (const Error& error) {
    comm_state().abort(error.what());  // Otherwise our next call would pair with the peers' current one.
    throw;
  }
}

void Queue::wake_worker() {
  if (available() && !capture_exception([this] { need_worker(); })) wanted_.notify_one();
}

/// Makes the runner give up the queue under the mutex. Otherwise the closing thread could see that there is no runner,
/// and destroy the queue while `release` still reads it.
void Queue::expect_close() {
  const Lock lock(mutex_);
  contended_ = true;
}

bool Queue::try_claim_in_place() {
  const Lock lock(mutex_);
  return !entries_.empty() && own_place() == entries_.begin() && claim();
}

void Queue::wake_next(bool still_runner) {
  const Lock lock(mutex_);
  if (still_runner) runner_ = std::thread::id();
  ++progress_;
  wake_worker();
  if (closed_) idle_.notify();
}

void Queue::push(std::function<void()> body, std::shared_ptr<Completion> completion, bool brief) {
  Lock lock(mutex_);
  need_worker();
  if (closed_ && own_place() == entries_.end()) {
    lock.unlock();
    completion->finish(comm_state().failed() ? comm_state().error() : closed_);
    return;
  }
  insert({std::move(body), std::move(completion)});
  brief_calls_ = brief_calls_ || brief;
  const bool wanted = available() && !(brief && checking_);
  lock.unlock();
  if (wanted) wanted_.notify_one();
}

std::uint64_t Queue::enqueue(std::function<void()> task, bool run_if_next) {
  Lock lock(mutex_);
  if (closed_ && own_place() == entries_.end()) {
    lock.unlock();
    task();  // Its calls fail, which is how it learns of the shutdown.
    return 0;
  }
  if (!run_if_next) need_worker();
  const std::uint64_t ticket = ++last_ticket_;
  const auto entry = insert({.body = std::move(task), .ticket = ticket});
  run_if_next&& entry == entries_.begin() && available() ? run_task(lock, false) : wake_worker();
  return ticket;
}

void Queue::run_if_next(std::uint64_t ticket) {
  Lock lock(mutex_);
  if (available() && !entries_.front().completion && entries_.front().ticket == ticket) run_task(lock, false);
}

void Queue::reserve_place(Activation& callback, const Completion& call) {
  const Lock lock(mutex_);
  // If `call` is queued behind this thread's place, reserve nothing: the new place would come before `call`, and block
  // the call that its callback waits for.
  const auto is_the_call = [&](const Entry& entry) { return entry.completion.get() == &call; };
  if (std::any_of(own_place(), entries_.end(), is_the_call)) return callback.lose_order();
  if (const auto place = insert({.holder = &callback}); place != entries_.end()) places_.emplace(&callback, place);
}

void Queue::release_place(const Activation& holder) {
  const Lock lock(mutex_);
  const auto place = places_.find(&holder);
  if (place == places_.end()) return;
  erase(place->second);
  wake_worker();
}

void Queue::leave_place() {
  const Lock lock(mutex_);
  const auto place = own_place();
  if (place == entries_.end()) return;
  erase(place);
  wake_worker();
}

/// Starts the first entry: wakes a worker for a collective or a task, or starts a callback that is holding up others.
void Queue::advance() {
  // A failed group has no order to keep. Its tasks still run one at a time.
  while (is_held() && entries_.front().ticket == 0 && comm_state().failed()) erase(entries_.begin());
  if (is_held() && (entries_.size() > 1 || closed_)) callbacks()->start_now(entries_.front().holder);
  wake_worker();
}

void Queue::run_in_background() {
  const Lock lock(mutex_);
  advance();
}

/// Runs the collective that is `available`, and returns with `lock` unlocked. Returns false if a blocking caller, which
/// is about to see that it is not next, has claimed the queue.
bool Queue::run_collective(Lock& lock) {
  if (!claim()) return lock.unlock(), false;
  const Entry entry = std::move(entries_.front());
  erase(entries_.begin());
  lock.unlock();

  std::shared_ptr<const void> owner;  // Outlives the guard: releasing it may block, or even make a call.
  const RunGuard guard{*this};
  std::exception_ptr error;
  try {
    error = capture_exception(entry.body);
  } catch (const abi::__forced_unwind&) {
    entry.completion->finish(comm_state().error());
    throw;
  }
  owner = entry.completion->finish(error);
  return true;
}

/// Runs the task that is `available`. `lock` is locked before and after.
void Queue::run_task(Lock& lock, bool on_worker) {
  const std::shared_ptr<Activation> activation = Activation::of_task();
  places_.emplace(activation.get(), entries_.begin());
  entries_.front().holder = activation.get();
  std::function<void()> task = std::exchange(entries_.front().body, nullptr);
  if (on_worker) --free_workers_;
  if (on_worker) checking_ = false;
  lock.unlock();

  const auto error = capture_exception([&] { activation->run(task); });
  if (error) comm_state().abort(text_of(error));  // It may have skipped a call that the other ranks make.
  task = nullptr;

  lock.lock();
  if (on_worker) ++free_workers_;
  if (const auto place = places_.find(activation.get()); place != places_.end()) erase(place->second);
  if (!on_worker) wake_worker();
}

/// Runs the entry that is `available`. `lock` is locked before and after.
void Queue::run_first(Lock& lock, bool on_worker) {
  if (!entries_.front().completion) return run_task(lock, on_worker);
  run_collective(lock);
  lock.lock();
}

/// Runs the next queued collective, unless `awaited` has completed. Running a later one could deadlock, because a peer
/// may be waiting for this thread's next call. The `done()` check and `claim()` cannot race with completion: while
/// there are entries, the runner gives up the queue only under `mutex_`.
bool Queue::run_next(const Completion* awaited) {
  Lock lock(mutex_);
  if (!available() || !entries_.front().completion || (awaited != nullptr && awaited->done())) return false;
  return run_collective(lock);
}

void Queue::serve() {
  for (Lock lock(mutex_); !drained_;) {
    if (!available()) {
      const bool checking = checking_ = std::exchange(brief_calls_, false);
      const Duration limit = checking ? check_interval : Duration(OnDemandThreads::idle_limit);
      if (wanted_.wait_for(lock, limit) == std::cv_status::no_timeout || checking || available()) continue;
      --free_workers_;
      return workers_.retire();
    }
    busy_workers_.push_back(std::this_thread::get_id());
    run_first(lock, true);
    std::erase(busy_workers_, std::this_thread::get_id());
  }
}

void Queue::report(fault::ActivityReport& report) {
  const Lock lock(mutex_);
  if (available()) report.busy = true;
  if (const std::thread::id runner = runner_; runner != std::thread::id()) report.runners.push_back(runner);
  report.runners.insert(report.runners.end(), busy_workers_.begin(), busy_workers_.end());
  report.digest.add(progress_);
}

void Queue::check_place(StallState& stall) {
  Lock lock(mutex_);
  // If this thread's own place is first, the awaited call is queued behind it. Give up the place to let that call run.
  if (is_held() && own_place() == entries_.begin() && stall.needs_a_call && stall.needs_a_call()) {
    Activation::any_of_lineage([this](Activation& own) { return own.lose_order(), &own == entries_.front().holder; });
    erase(entries_.begin());
  }
  advance();
  if (is_held()) callbacks()->start_now(entries_.front().holder);  // The wait may be for that callback itself.
  if (!is_held() || std::exchange(stall.progress, progress_) != progress_) stall.stopwatch.reset();
  if (!is_held()) return;
  if (!stall.stopwatch) stall.stopwatch.emplace();
  const Duration lasted = stall.stopwatch->read();
  if (entries_.size() == 1 && !closed_) return;  // No call is held up.
  lock.unlock();

  const std::string text = fmt::format("for a callback on {}, which comes before its later calls and has not returned",
                                       comm_state().introduce(comm_state().rank()));
  const Duration timeout = comm_state().timeout();
  if (lasted >= timeout) {
    const std::string headline =
        comm_state().headline({}, fmt::format("timed out after {:g} s waiting {}", seconds(timeout), text));
    comm_state().report({Fault::timeout, {comm_state().rank()}, headline});
  } else if (lasted >= fault::time_to_warn(timeout) && !std::exchange(stall.warned, true)) {
    log_warning(
        comm_state().headline({}, fmt::format("warning: still waiting after {:.1f} s {}", seconds(lasted), text)));
  }
}

bool Queue::wait_and_run(Completion& completion, std::optional<Deadline> deadline) {
  if (inside_collective())
    throw InvalidArgument(comm_state().headline({}, "a call cannot wait for another from inside a running collective"));
  // A collective cannot be left halfway, so only a waiter without a deadline runs one.
  if (deadline) run_in_background();
  while (!deadline && !completion.done() && run_next(&completion)) continue;
  return wait_passively(completion, deadline);
}

bool Queue::wait_passively(Completion& completion, std::optional<Deadline> deadline) {
  StallState stall{[&] { return !completion.done(); }};
  Waiter waiter(*this, deadline, completion);
  return wait_until(
      completion.wakeup(), {}, [&] { return completion.done(); },
      [&] { return check_place(stall), waiter.time_left(); });
}

void Queue::close(const std::exception_ptr& error) {
  Lock lock(mutex_);
  if (!closed_) closed_ = error;
  contended_ = true;
  while (own_place() != entries_.end()) erase(own_place());
  lock.unlock();

  const auto drained = [this] {
    Lock guard(mutex_);
    while (available()) run_first(guard, false);
    return entries_.empty() && !has_runner();
  };
  StallState stall;
  std::optional<Waiter> waiter(std::in_place, *this, std::nullopt);
  wait_until(idle_, {}, drained, [&] { return check_place(stall), waiter->poll(), time_left_to_close(); });
  waiter.reset();

  lock.lock();
  drained_ = true;
  std::list<std::thread> workers = workers_.release();
  lock.unlock();
  wanted_.notify_all();
  OnDemandThreads::finish(std::move(workers));
}

}  // namespace colligo::comm
