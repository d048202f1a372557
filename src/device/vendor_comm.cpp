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
constexpr int idle_polls = 100;  // Idle polls before the watcher sleeps. The next launch must then wake it.

// How long a rank waits between failing the group and aborting its kernels. An abort lets the peers' kernels finish
// with incomplete data, which looks like success. With this delay, a call is valid if it is seen to have finished
// within `abort_delay` of a moment at which the group had not failed.
constexpr Duration abort_delay = 100ms;

/// Leaks `owner`, for memory that a device may still use.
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

/// Runs `body` on `worker_` with the device current, and waits. If `watchdog` throws, `body` is left running.
void VendorComm::run_on_worker(Watchdog& watchdog, const std::function<void()>& body) {
  std::future<void> outcome =
      worker_.start([driver = adapter_.driver, index = self_.device, body] { on_device(driver, index, body); });
  Watchdog::HangCheck hang_check;
  poll_until([&] { return is_ready(outcome); }, [&] { watchdog.check_vendor(hang_check); });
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

// Runs `launch`, which may block on a peer. If the vendor has no abort to end that, runs it on `worker_`, so that this
// thread can time out.
void VendorComm::enqueue(const Launch& launch, const Device& stream, const StreamDependency& dependency,
                         Watchdog& watchdog) {
  if (adapter_.vendor->abort != nullptr) {
    return on_device(adapter_.driver, stream.index, [&] { launch(adapter_, stream); });
  }
  run_on_worker(watchdog, [launch, adapter = adapter_, stream,
                           kept = std::pair(dependency.owner.lock(), stream_)]() mutable { launch(adapter, stream); });
}

/// Adds `call` to `in_flight_` before its launch, so that the watcher can also abort a stuck launch. The watcher aborts
/// only after the group has failed, so either it sees `launching_`, or this function sees the failure and throws.
void VendorComm::begin_launch(const std::shared_ptr<InFlight>& call) {
  const std::lock_guard lock(mutex_);
  if (!check_not_failed()) std::rethrow_exception(comm_state_.error());
  in_flight_.push_back(call);
  launching_ = true;
  if (watcher_sleeps_) changed_.notify_one();
}

/// Returns whether the group has not failed. If so, advances `no_abort_before_`, the earliest time at which a peer
/// could abort its kernels. Needs `mutex_`.
bool VendorComm::check_not_failed() {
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
                     bool wait_for_device) {
  adapter_.earlier_error = adapter_.vendor->last_error();
  Driver* driver = adapter_.driver;
  if (driver == nullptr) return enqueue(launch, {}, dependency, watchdog);
  if (dependency.captured) return capture(launch, dependency, watchdog);

  // Launch a blocking call directly on the caller's stream, which saves two waits between streams. Not with SYCL, where
  // the caller's queue may be out of order.
  const bool direct = dependency.blocking && dependency.stream.type != DeviceType::xpu;
  const Device stream = direct ? dependency.stream : Device{dependency.stream.type, self_.device, stream_.get()};
  if (!direct && dependency.ready) driver->follow(stream, dependency.ready);
  if (last_done_ && stream.stream != last_stream_) driver->follow(stream, last_done_);

  const auto call = std::make_shared<InFlight>(InFlight{watchdog, dependency.ready, dependency.owner.lock(),
                                                        std::move(hold), adapter_.earlier_error, !wait_for_device});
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
  if (wait_for_device) return await_calls();
  if (!direct) dependency.done = done;
}

// This wait needs no timeout, because the watcher aborts a call that does not finish in time.
void VendorComm::await_calls() {
  if (!last_done_) return;
  poll_until([&] { return aborted_ || adapter_.driver->reached(last_done_); }, [&] { comm_state_.check_interrupt(); });
  if (aborted_) await_abort();
  raise_if(comm_state_.error());  // A kernel also finishes when a peer aborts, so check for a failure.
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
  // Track the call during its launch, so that the timeout applies: the watcher treats a null `done` as still launching.
  const auto call = std::make_shared<InFlight>(InFlight{watchdog, nullptr, nullptr, nullptr, {}, false});
  begin_launch(call);
  if (!graphs_) graphs_ = LaunchOrder::of(dependency.stream).note_graphs();
  const std::exception_ptr error = capture_exception([&] { enqueue(launch, dependency.stream, dependency, watchdog); });
  {
    const std::lock_guard lock(mutex_);
    std::erase(in_flight_, call);
    launching_ = false;
    if (!replays_ && !error) {
      replays_ = std::make_shared<Watchdog>(comm_state_, "a captured graph", Duration::max());
      keep_for_ever(shared_from_this());  // The graph uses this communicator, and its destruction cannot be observed.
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

/// Removes finished calls from `in_flight_`, and aborts the communicator if the oldest cannot finish. Returns whether
/// any call was in flight, and false after an abort.
bool VendorComm::retire_finished_calls() {
  for (bool any = false;; any = true) {
    // Declared before `lock`, so that it is released unlocked: an owner's destructor may do anything, even close the
    // group.
    std::shared_ptr<InFlight> call;
    std::unique_lock lock(mutex_);
    if (aborted_ || vendors_have_exited()) return false;
    if (closed_ && in_flight_.empty()) return any;  // `comm_state_` may have been destroyed.
    if (!in_flight_.empty()) call = in_flight_.front();
    check_not_failed();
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
    const bool valid = check_not_failed() || !no_abort_before_.passed();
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
  lock.lock();  // Excludes a launch, because `async_error` changes the state of a non-blocking communicator.
  if (!launching_ && vendor.async_error != nullptr) vendor.async_error(adapter_.comm, &status);
  lock.unlock();
  if (status != 0 && status != vendor_in_progress) call.watchdog.fail(vendor.explain(status, call.earlier_error));
  const bool started = !call.ready || driver.reached(call.ready);
  started ? call.watchdog.check_vendor(call.hang_check) : call.watchdog.check_own_device();
  return false;
}

/// Records in `first_invalid_`, and warns once, that a call has failed after it returned. The program might never make
/// another call, which would throw the error.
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
  const auto is_known = [&] {
    const std::lock_guard guard(mutex_);
    return in_flight_.empty();
  };
  poll_until([&] { return aborted_ || vendors_have_exited() || is_known(); }, [] {});
  const std::lock_guard guard(mutex_);
  return first_invalid_;
}

// Aborts the communicator, and waits briefly for its kernels to stop. The group must already have failed, so that
// whoever sees a stream unblocked by the abort also sees the error.
void VendorComm::abort() {
  std::unique_lock lock(mutex_);
  const auto calls = in_flight_;
  const auto replays = std::exchange(replays_, nullptr);
  lock.unlock();
  for (const auto& call : calls) mark_invalid(*call);
  lock.lock();
  in_flight_.clear();  // Only after `mark_invalid`, because `first_invalid_call` waits for an empty list.
  lock.unlock();
  if (replays)
    log_warning(comm_state_.headline({}, "the group has failed, so replays of its captured calls are invalid"));
  std::this_thread::sleep_for(abort_delay +
                              (comm_state_.rank_map().spans_hosts() ? fault::CommState::gossip_delay : 0ms));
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

/// Destroys the vendor's communicators if `orderly`, and otherwise aborts them. Either may block on a peer, so it runs
/// on `worker_`, and this thread waits only briefly. If the vendor cannot abort, they stay until the process ends.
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
  poll_briefly([&] { return is_ready(outcome) || (orderly && peers.has_cause_to_stop()); });
}

// Waits at exit for the last launched call. Peers assume that a rank which leaves has finished its device work, and a
// static group shuts down only after the vendor's library has been torn down.
void VendorComm::finish_before_exit() {
  std::unique_lock lock(mutex_);
  if (in_flight_.empty() || !in_flight_.back()->done) return;
  const std::shared_ptr<InFlight> last = in_flight_.back();
  lock.unlock();
  keep_for_ever(last);  // Releasing its owner might need a Python interpreter that has already been finalised.
  poll_until([&] { return last->watchdog.has_cause_to_stop() || adapter_.driver->reached(last->done); }, [] {});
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
  graphs_.reset();
  if (aborted_) return;

  const bool orderly = !Watchdog(comm_state_, {}, Duration::max()).has_cause_to_stop();
  if (!replays_) return release(orderly);
  // Never destroy a communicator with captured calls. NCCL's destroy would wait until every such graph is destroyed,
  // which the program may do only at its very end.
  if (!orderly) abort();
}

}  // namespace colligo::device
