#include "device/vendor_comm.hpp"

#include <fmt/core.h>

#include <colligo/error.hpp>

#include "device/exit.hpp"
#include "fault/hang_detector.hpp"
#include "util/exceptions.hpp"
#include "util/log.hpp"

namespace colligo::device {
namespace {

using namespace std::chrono_literals;

constexpr Duration poll_interval = 1ms;
constexpr int idle_polls = 100;  // Before the watcher sleeps, and the next launch pays for waking it.

// A rank that aborts its kernel lets its peers' kernels finish with whatever data they had. So it first fails the
// group, and then waits this long. A call that is seen to have finished within that time of a failure is therefore
// valid.
constexpr Duration abort_delay = 100ms;

/// For memory that a device may yet use.
void keep_for_ever(std::shared_ptr<const void> owner) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<const void>>;
  const std::lock_guard lock(mutex);
  kept->push_back(std::move(owner));
}

}  // namespace

VendorComm::VendorComm(fault::CommState& comm_state, Vendor& vendor, Driver* driver, const VendorRank& self)
    : comm_state_(comm_state),
      self_(self),
      adapter_{.vendor = &vendor, .driver = driver, .rank = self.rank, .size = self.size},
      stream_(driver != nullptr ? driver->open_stream(self.device) : nullptr) {}

/// Runs `body` with the device current, on a thread that is left behind if the watchdog ends the wait.
void VendorComm::run_on_worker(Watchdog& watchdog, const std::function<void()>& body) {
  std::future<void> outcome =
      worker_.start([driver = adapter_.driver, index = self_.device, body] { on_device(driver, index, body); });
  Watchdog::Inquiry inquiry;
  poll_until([&] { return is_ready(outcome); }, [&] { watchdog.check_vendor(inquiry); });
  outcome.get();
}

std::string VendorComm::make_id(Watchdog& watchdog) {
  const auto id = std::make_shared<std::string>();
  run_on_worker(watchdog, [id, vendor = adapter_.vendor, self = self_] { *id = vendor->make_id(self); });
  return *id;
}

void VendorComm::connect(const std::string& id, Watchdog& watchdog) {
  const auto comms = std::make_shared<Vendor::Comms>();
  run_on_worker(watchdog, [comms, id, vendor = adapter_.vendor, self = self_] { *comms = vendor->connect(self, id); });
  adapter_.comm = comms->comm;
  parent_ = comms->parent;
  at_exit_ = before_vendor_exits(*adapter_.vendor, [this] { finish_before_exit(); });
  if (adapter_.driver != nullptr)
    watcher_ = start_thread("colligo-device", [self = shared_from_this()] { self->watch(); });
}

// A launch may block on its peers. Where no abort can end that, it must not be on this thread.
void VendorComm::enqueue(const Launch& launch, const Device& stream, const StreamDependency& dependency,
                         Watchdog& watchdog) {
  if (adapter_.vendor->abort != nullptr) {
    return on_device(adapter_.driver, stream.index, [&] { launch(adapter_, stream); });
  }
  run_on_worker(watchdog, [launch, adapter = adapter_, stream,
                           kept = std::pair(dependency.owner.lock(), stream_)]() mutable { launch(adapter, stream); });
}

/// Lists the call before its launch, so that the watcher also ends a launch that is stuck. The watcher aborts only a
/// group that has failed, so either it sees `launching_` or this throws.
void VendorComm::begin_launch(const std::shared_ptr<InFlight>& call) {
  const std::lock_guard lock(mutex_);
  if (!group_is_sound()) std::rethrow_exception(comm_state_.error());
  in_flight_.push_back(call);
  launching_ = true;
  if (watcher_sleeps_) changed_.notify_one();
}

/// Needs the mutex. Also notes until when no peer can have aborted.
bool VendorComm::group_is_sound() {
  const Deadline earliest_abort(abort_delay);
  if (comm_state_.failed()) return false;
  no_abort_before_ = earliest_abort;
  return true;
}

bool VendorComm::is_launching() {
  const std::lock_guard lock(mutex_);
  return launching_;
}

void VendorComm::run(const Launch& launch, StreamDependency& dependency, LaunchOrder::Hold hold, Watchdog& watchdog,
                     bool to_the_end) {
  adapter_.earlier_error = adapter_.vendor->last_error();
  Driver* driver = adapter_.driver;
  if (driver == nullptr) return enqueue(launch, {}, dependency, watchdog);
  if (dependency.captured) return capture(launch, dependency, watchdog);

  // Going from the caller's stream to ours and straight back would only add two gaps. A SYCL queue may be unordered.
  const bool direct = dependency.blocking && dependency.stream.type != DeviceType::xpu;
  const Device stream = direct ? dependency.stream : Device{dependency.stream.type, self_.device, stream_.get()};
  if (!direct && dependency.ready) driver->follow(stream, dependency.ready);
  if (last_done_ && stream.stream != last_stream_) driver->follow(stream, last_done_);

  const auto call = std::make_shared<InFlight>(InFlight{watchdog, dependency.ready, dependency.owner.lock(),
                                                        std::move(hold), adapter_.earlier_error, !to_the_end});
  begin_launch(call);
  Event done;
  const std::exception_ptr error = capture_exception([&] {
    enqueue(launch, stream, dependency, watchdog);
    done = driver->record(stream);
  });
  {
    const std::lock_guard lock(mutex_);
    call->done = done;
    call->returns_early = call->returns_early && !error;
    launching_ = false;
  }
  dependency.place.reset();
  if (aborted_) await_abort();
  raise_if(error);
  last_done_ = done;
  last_stream_ = stream.stream;
  if (to_the_end) return await_calls();
  if (!direct) dependency.done = done;
}

// This needs no limit of its own, because the watcher aborts a call that does not finish in time.
void VendorComm::await_calls() {
  if (!last_done_) return;
  poll_until([&] { return aborted_ || adapter_.driver->reached(last_done_); }, [&] { comm_state_.check_interrupt(); });
  if (aborted_) await_abort();
  raise_if(comm_state_.error());  // An abort on a peer ends a kernel just as success does.
}

/// Throws the group's failure once the kernels have stopped, so that none writes to a buffer after its call has failed.
void VendorComm::await_abort() {
  poll_until([this] { return stopped_.load(); }, [] {});
  std::rethrow_exception(comm_state_.error());
}

/// Puts the call into the graph that the caller's stream is capturing. Nothing runs, so no event is recorded.
void VendorComm::capture(const Launch& launch, const StreamDependency& dependency, Watchdog& watchdog) {
  if (!adapter_.driver->capturing(dependency.stream)) {
    throw Error("a call that is captured on the per-thread default stream cannot queue behind another call");
  }
  // The watcher takes a call without a `done` for one that is stuck in its launch, and so applies the timeout.
  const auto call = std::make_shared<InFlight>(InFlight{watchdog, nullptr, nullptr, nullptr, {}, false});
  begin_launch(call);
  LaunchOrder::of(dependency.stream).note_capture();
  const std::exception_ptr error = capture_exception([&] { enqueue(launch, dependency.stream, dependency, watchdog); });
  {
    const std::lock_guard lock(mutex_);
    std::erase(in_flight_, call);
    launching_ = false;
    if (!replays_ && !error) {
      replays_ = std::make_shared<Watchdog>(comm_state_, "a captured graph", Duration::max());
      keep_for_ever(shared_from_this());  // Nothing tells us when the graph is destroyed.
    }
  }
  raise_if(aborted_ ? comm_state_.error() : error);
}

void VendorComm::watch() {
  std::unique_lock lock(mutex_);
  for (int idle = 0; !closed_ && !aborted_;) {
    lock.unlock();
    idle = retire_finished_calls() ? 0 : std::min(idle + 1, idle_polls);
    lock.lock();
    if (idle < idle_polls) {
      changed_.wait_for(lock, poll_interval, [this] { return closed_; });
      continue;
    }
    const auto has_work = [this] { return closed_ || !in_flight_.empty(); };
    watcher_sleeps_ = true;
    replays_ ? void(changed_.wait_for(lock, tick, has_work))
             : changed_.wait(lock, [&] { return has_work() || replays_; });
    watcher_sleeps_ = false;
  }
}

/// Returns whether there were or are calls in flight. Aborts the communicator if they cannot finish.
bool VendorComm::retire_finished_calls() {
  for (bool any = false;; any = true) {
    std::shared_ptr<InFlight> call;  // Outlives the lock: releasing an owner may do anything, even close the group.
    std::unique_lock lock(mutex_);
    if (aborted_ || vendors_have_exited()) return false;
    if (closed_ && in_flight_.empty()) return any;  // The link may be gone.
    if (!in_flight_.empty()) call = in_flight_.front();
    group_is_sound();
    const std::shared_ptr<Watchdog> replays = closed_ ? nullptr : replays_;
    lock.unlock();
    try {
      if (replays) replays->check_peers();
      if (!call) return any;
      if (!has_finished(*call)) return true;
    } catch (const std::exception& error) {
      comm_state_.abort(error.what());
      abort();
      return false;
    }
    lock.lock();
    const bool valid = group_is_sound() || !no_abort_before_.passed();
    lock.unlock();
    if (!valid) mark_invalid(*call);
    lock.lock();
    in_flight_.pop_front();
  }
}

bool VendorComm::has_finished(InFlight& call) {
  Driver& driver = *adapter_.driver;
  Vendor& vendor = *adapter_.vendor;
  std::unique_lock lock(mutex_);
  const Event done = call.done;
  lock.unlock();
  if (done && driver.reached(done)) return true;

  int status = 0;
  lock.lock();  // Keeps a launch out: asking a non-blocking communicator changes it.
  if (!launching_ && vendor.async_error != nullptr) vendor.async_error(adapter_.comm, &status);
  lock.unlock();
  if (status != 0 && status != vendor_in_progress) call.watchdog.fail(vendor.explain(status, call.earlier_error));
  const bool started = !call.ready || driver.reached(call.ready);
  started ? call.watchdog.check_vendor(call.inquiry) : call.watchdog.check_own_device();
  return false;
}

/// Tells the user, once, that a call has failed after it returned. The program may never make the call that would
/// throw.
void VendorComm::mark_invalid(const InFlight& call) {
  std::unique_lock lock(mutex_);
  if (!call.returns_early || call.watchdog.call() >= first_invalid_) return;
  first_invalid_ = call.watchdog.call();
  lock.unlock();
  log_warning(
      comm_state_.headline({}, fmt::format("the group failed while call {} was still on the device of rank {}, so its "
                                           "outputs and those of later calls may be invalid",
                                           call.watchdog.call(), comm_state_.rank())));
}

std::int64_t VendorComm::first_invalid_call() {
  std::unique_lock lock(mutex_, std::defer_lock);
  const auto is_known = [&] {
    const std::lock_guard guard(mutex_);
    return in_flight_.empty();
  };
  poll_until([&] { return aborted_ || vendors_have_exited() || is_known(); }, [] {});
  lock.lock();
  return first_invalid_;
}

// The group has failed first, so whoever finds a stream freed by the abort also finds the error.
void VendorComm::abort() {
  std::unique_lock lock(mutex_);
  const auto calls = in_flight_;
  const auto replays = std::exchange(replays_, nullptr);
  lock.unlock();
  for (const auto& call : calls) mark_invalid(*call);
  lock.lock();
  in_flight_.clear();  // Only now, because `first_invalid_call` waits for this.
  lock.unlock();
  if (replays)
    log_warning(comm_state_.headline({}, "the group has failed, so replays of its captured calls are invalid"));
  std::this_thread::sleep_for(abort_delay +
                              (comm_state_.rank_map().spans_hosts() ? fault::CommState::news_delay : 0ms));
  aborted_ = true;
  release(false);

  const auto has_stopped = [&](const std::shared_ptr<InFlight>& call) {
    const std::lock_guard guard(mutex_);
    return !launching_ && (!call->done || adapter_.driver->reached(call->done));
  };
  if (adapter_.vendor->abort == nullptr || !poll_briefly([&] { return std::ranges::all_of(calls, has_stopped); })) {
    for (const auto& call : calls) keep_for_ever(call->owner);
  }
  stopped_ = true;
}

/// Destroys or aborts the vendor's communicators. Either may block on a peer, so it is done on the worker, and the wait
/// for it is short. A vendor that cannot abort keeps its communicator until the process ends.
void VendorComm::release(bool orderly) {
  const auto how = orderly ? adapter_.vendor->destroy : adapter_.vendor->abort;
  if (how == nullptr || !connected() || vendors_have_exited()) return;
  const std::future<void> outcome = worker_.start([how, self = shared_from_this()] {
    on_device(self->adapter_.driver, self->self_.device, [&] {
      // A communicator must not be freed under a launch. Aborting the parent makes the launch return.
      if (self->is_launching() && self->parent_ != nullptr) how(std::exchange(self->parent_, nullptr));
      poll_until([&] { return !self->is_launching(); }, [] {});
      how(self->adapter_.comm);
      if (self->parent_ != nullptr) how(self->parent_);
    });
    self->adapter_.keys.reset();  // Only now, because freeing device memory waits for all kernels.
  });
  const Watchdog peers(comm_state_, {}, Duration::max());
  poll_briefly([&] { return is_ready(outcome) || (orderly && peers.troubled()); });
}

// Peers take a rank that leaves to have done its part, and the shutdown of a static group comes too late to see to it.
void VendorComm::finish_before_exit() {
  std::unique_lock lock(mutex_);
  if (in_flight_.empty() || !in_flight_.back()->done) return;
  const std::shared_ptr<InFlight> last = in_flight_.back();
  lock.unlock();
  keep_for_ever(last);  // Its owner may need an interpreter that has ended.
  poll_until([&] { return last->watchdog.troubled() || adapter_.driver->reached(last->done); }, [] {});
}

void VendorComm::close() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  changed_.notify_one();
  finish_thread(watcher_);
  poll_until([this] { return !retire_finished_calls(); }, [] {});
  at_exit_.reset();
  if (aborted_) return;

  const bool orderly = !Watchdog(comm_state_, {}, Duration::max()).troubled();
  if (!replays_) return release(orderly);
  // NCCL's destroy waits until every graph that holds a call is destroyed, which the program may do at its very end.
  if (!orderly) abort();
}

}  // namespace colligo::device
