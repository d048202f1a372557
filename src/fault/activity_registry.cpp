#include "fault/activity_registry.hpp"

#include <algorithm>
#include <colligo/threads.hpp>
#include <utility>

#include "util/exceptions.hpp"
#include "util/library_threads.hpp"
#include "util/process.hpp"
#include "util/threads.hpp"

namespace colligo {
namespace {

std::atomic<std::vector<pthread_t> (*)()> thread_lister = nullptr;  // Guards no other data.

}  // namespace

void set_thread_lister(std::vector<pthread_t> (*list)()) { thread_lister = list; }

namespace fault {

Activity ActivityRegistry::collect(ActivityReport report, bool all_threads) {
  Activity& activity = report.activity;
  activity.checked = Duration::max();
  std::unique_lock lock(mutex_);
  const std::list<Thread> blocked = threads_;
  lock.unlock();

  const bool main_waits = std::ranges::count(blocked, getpid(), &Thread::id) > 0 || is_idle(getpid());
  if (!main_waits && blocked.empty() && !report.shrinking) return {.stalls = std::move(activity.stalls)};
  {
    const std::lock_guard sources_lock(sources_mutex_);
    for (const auto& source : sources_) source(report);
  }

  const auto find = [&](std::thread::id id) { return std::ranges::find(blocked, id, &Thread::standard_id); };
  const auto is_blocked = [&](std::thread::id id) { return find(id) != blocked.end(); };
  // A callback that waits for another gets a stall in which this process waits for itself. The stall is `attended`, and
  // so can appear in a warning, only if all running callbacks are in such waits.
  const auto awaits_callback = [&](std::thread::id id) { return is_blocked(id) && find(id)->for_callback; };
  const bool all_await_callbacks = std::ranges::all_of(report.callbacks, awaits_callback);
  for (const std::thread::id id : report.callbacks) {
    if (awaits_callback(id))
      activity.stalls.push_back({.wait = *find(id)->for_callback, .attended = all_await_callbacks});
  }

  const bool works = report.busy || !std::ranges::all_of(report.runners, is_blocked);
  if (activity.stalls.empty() && !works) activity.stalls = std::move(report.without_source);

  for (const Thread& thread : blocked) {
    report.digest.add(thread.serial);
    activity.checked = std::min(activity.checked, thread.checked);
  }
  const bool program_waits = std::ranges::count(blocked, false, &Thread::in_library) > 0;
  // With no thread in the library, an idle main thread is most likely waiting for a future that a callback completes.
  for (Stall& stall : activity.stalls) {
    if (stall.wait.call == Wait::message && main_waits && !program_waits) stall.attended = true;
  }

  const bool any_waits =
      main_waits || report.shrinking || program_waits || std::ranges::any_of(report.callbacks, is_blocked);
  const bool stuck = main_waits && !works && !report.shrinking && std::ranges::none_of(blocked, &Thread::timed) &&
                     std::ranges::all_of(report.callbacks, is_blocked);
  if (!any_waits || activity.stalls.empty()) return {.stalls = std::move(activity.stalls)};
  activity.state = stuck ? Activity::State::blocked : Activity::State::waiting;
  if (stuck && all_threads && has_no_other_thread(blocked, report)) activity.state = Activity::State::quiescent;
  activity.digest = report.digest.value();
  activity.taken = activity_clock();
  return std::move(activity);
}

/// Whether every thread that might make a call is in `blocked`, or can be woken only by one that is.
bool ActivityRegistry::has_no_other_thread(const std::list<Thread>& blocked, ActivityReport& report) {
  // The lister may block, so a blocked thread of the program's calls it, and the result serves the next request.
  if (thread_lister.load() != nullptr && std::ranges::count(blocked, false, &Thread::in_library) > 0) {
    const std::lock_guard lock(mutex_);
    listing_wanted_ = true;
    report.activity.checked = std::min(report.activity.checked, listing_.taken);
    const auto is_blocked = [&](pthread_t handle) { return std::ranges::count(blocked, handle, &Thread::handle) > 0; };
    return listing_.handles && std::ranges::all_of(*listing_.handles, is_blocked);
  }
  std::set<pid_t> except;
  for (const Thread& thread : blocked) except.insert(thread.id);
  const std::optional<std::uint64_t> others = digest_of_idle_threads(except);
  if (others) report.digest.add(*others);
  return others.has_value();
}

ActivitySource::ActivitySource(ActivityRegistry& registry, std::function<void(ActivityReport&)> report)
    : registry_(registry) {
  const std::lock_guard lock(registry_.sources_mutex_);
  at_ = registry_.sources_.insert(registry_.sources_.end(), std::move(report));
}

ActivitySource::~ActivitySource() {
  const std::lock_guard lock(registry_.sources_mutex_);
  registry_.sources_.erase(at_);
}

BlockedThread::BlockedThread(ActivityRegistry& registry, bool timed) : registry_(registry) {
  const std::lock_guard lock(registry_.mutex_);
  at_ = registry_.threads_.insert(registry_.threads_.end(),
                                  {kernel_thread_id(), pthread_self(), std::this_thread::get_id(), on_library_thread(),
                                   timed, registry_.next_serial_++, Duration::zero()});
}

BlockedThread::~BlockedThread() {
  const std::lock_guard lock(registry_.mutex_);
  registry_.threads_.erase(at_);
}

void BlockedThread::poll(std::optional<Wait> for_callback) {
  std::unique_lock lock(registry_.mutex_);
  at_->checked = std::exchange(at_->polled, activity_clock());
  at_->for_callback = std::move(for_callback);
  if (at_->in_library || !std::exchange(registry_.listing_wanted_, false)) return;
  lock.unlock();

  ActivityRegistry::Listing listing{.taken = activity_clock()};
  capture_exception([&] { listing.handles = thread_lister.load()(); });
  lock.lock();
  registry_.listing_ = std::move(listing);
}

}  // namespace fault
}  // namespace colligo
