#include "device/vendor_comm.hpp"

#include <colligo/error.hpp>

#include "device/exit.hpp"

namespace colligo::device {
namespace {

using namespace std::chrono_literals;

constexpr Duration look_interval = 1ms;
constexpr int idle_looks = 100;  // Before the watcher dozes, and the next launch pays for waking it.

/// Keeps for ever what a device may yet write.
void forsake(std::shared_ptr<const void> owner) {
  static std::mutex mutex;
  static auto* const forsaken = new std::vector<std::shared_ptr<const void>>;
  const std::lock_guard lock(mutex);
  forsaken->push_back(std::move(owner));
}

}  // namespace

VendorComm::VendorComm(const HostGroup& group, Vendor& vendor, Driver* driver, int index)
    : group_(group),
      adapter_{.vendor = &vendor, .driver = driver, .rank = group.rank(), .size = group.size()},
      index_(index),
      stream_(driver != nullptr ? driver->open_stream(index) : nullptr) {}

void VendorComm::run_on_worker(Watchdog& watchdog, std::function<void()> body) {
  std::future<void> outcome = worker_.start(std::move(body));
  Watchdog::Inquiry inquiry;
  poll_until([&] { return is_ready(outcome); }, [&] { watchdog.check_vendor(inquiry); });
  outcome.get();
}

void VendorComm::connect(Watchdog& watchdog) {
  Vendor* vendor = adapter_.vendor;
  Driver* driver = adapter_.driver;
  const VendorRank self{group_.rank(),
                        group_.size(),
                        group_.local_rank,
                        group_.local_size,
                        group_.local_size == group_.job_size,
                        driver != nullptr ? index_ : -1};
  const auto aside = [&](const std::function<void()>& body) {
    run_on_worker(watchdog, [=] { driver != nullptr ? driver->with_device(self.device, body) : body(); });
  };

  // The id travels through the group, which unlike the store notices a lost rank, and outlives its host.
  const auto id = std::make_shared<std::string>(vendor->id_bytes, '\0');
  if (group_.rank() == 0) aside([=] { *id = vendor->make_id(self); });
  group_.run({.kind = Kind::broadcast, .output = *id});

  const auto comm = std::make_shared<Vendor::Comm>();
  aside([=] { *comm = vendor->connect(self, *id); });
  adapter_.comm = *comm;
  at_exit_ = before_vendor_exits(*vendor, [this] { land_before_exit(); });
  if (driver != nullptr) watcher_ = start_thread("colligo-device", [self = shared_from_this()] { self->watch(); });
}

// A launch may block on its peers. Where an abort cannot end that, it must not be on this thread.
void VendorComm::launch(const Call& call, bool irregular, const Device& stream, const StreamDependency& dependency,
                        Watchdog& watchdog) {
  if (adapter_.vendor->abort != nullptr) return adapter_.launch(call, irregular, stream);
  run_on_worker(watchdog,
                [adapter = adapter_, call, irregular, stream, kept = std::pair(dependency.owner.lock(), stream_)] {
                  adapter.launch(call, irregular, stream);
                });
}

void VendorComm::run(const Call& call, bool irregular, StreamDependency& dependency, Watchdog& watchdog) {
  Driver* driver = adapter_.driver;
  if (driver == nullptr) return launch(call, irregular, {}, dependency, watchdog);

  // Going from the caller's stream to ours and straight back would only add two gaps. A SYCL queue may be unordered.
  const bool direct = dependency.blocking && dependency.stream.type != DeviceType::xpu;
  const Device stream = direct ? dependency.stream : Device{dependency.stream.type, index_, stream_.get()};
  if (!direct) driver->follow(stream, dependency.ready);
  if (last_done_ && stream.stream != last_stream_) driver->follow(stream, last_done_);

  // Listed before the launch, so that the watcher also ends a launch that is stuck.
  const auto flight = std::make_shared<Flight>(Flight{watchdog, dependency.ready, dependency.owner.lock()});
  {
    const std::lock_guard lock(mutex_);
    if (group_.link.failed()) std::rethrow_exception(group_.link.error());
    flights_.push_back(flight);
    launching_ = true;
    if (dozing_) changed_.notify_one();
  }
  const auto launched = [&](const Event& done) {
    const std::lock_guard lock(mutex_);
    flight->done = done;
    launching_ = false;
  };
  try {
    launch(call, irregular, stream, dependency, watchdog);
    last_done_ = driver->record(stream);
  } catch (...) {
    launched(nullptr);
    throw;
  }
  launched(last_done_);
  last_stream_ = stream.stream;
  if (!direct) dependency.done = last_done_;
}

void VendorComm::watch() {
  std::unique_lock lock(mutex_);
  for (int idle = 0; !closed_;) {
    lock.unlock();
    idle = tend() ? 0 : idle + 1;
    lock.lock();
    if (idle < idle_looks) {
      changed_.wait_for(lock, look_interval, [this] { return closed_; });
      continue;
    }
    dozing_ = true;
    changed_.wait(lock, [this] { return closed_ || !flights_.empty(); });
    dozing_ = false;
    idle = 0;
  }
}

/// Drops the flights that have landed. Returns whether there were or are any.
bool VendorComm::tend() {
  for (bool any = false;; any = true) {
    std::shared_ptr<Flight> flight;  // Outlives the lock: releasing an owner may do anything, even close the group.
    std::unique_lock lock(mutex_);
    if (flights_.empty() || vendors_have_exited()) return any;
    flight = flights_.front();
    const Event done = flight->done;
    lock.unlock();
    try {
      if (!has_landed(*flight, done)) return true;
    } catch (const std::exception& error) {
      group_.link.abort(error.what());
      abandon_flights();
      return true;
    }
    lock.lock();
    flights_.pop_front();
  }
}

bool VendorComm::has_landed(Flight& flight, const Event& done) {
  Driver& driver = *adapter_.driver;
  if (done && driver.reached(done)) return true;
  int status = 0;
  if (done && adapter_.vendor->async_error != nullptr) adapter_.vendor->async_error(adapter_.comm, &status);
  if (status != 0 && status != vendor_in_progress) flight.watchdog.fail(adapter_.vendor->explain(status));
  driver.reached(flight.ready) ? flight.watchdog.check_vendor(flight.inquiry) : flight.watchdog.check_own_device();
  return false;
}

// The group has failed first: whoever finds a stream released by the abort also finds the error.
void VendorComm::abandon_flights() {
  const auto locked = [this](auto read) {
    const std::lock_guard lock(mutex_);
    return read();
  };
  // An abort frees the communicator, so it cuts in on a launch only if that is stuck.
  const Deadline stuck(Watchdog::grace);
  poll_briefly([&] { return !locked([this] { return launching_; }) || stuck.passed(); });
  release(adapter_.vendor->abort);

  const auto flights = locked([this] { return std::exchange(flights_, {}); });
  const auto has_stopped = [&](const std::shared_ptr<Flight>& flight) {
    const Event done = locked([&] { return flight->done; });
    return !done || adapter_.driver->reached(done);
  };
  if (adapter_.vendor->abort != nullptr && poll_briefly([&] { return std::ranges::all_of(flights, has_stopped); })) {
    return;
  }
  for (const auto& flight : flights) forsake(flight->owner);
}

// Peers take a rank that leaves to have done its part, and the shutdown of a static group comes too late to see to it.
void VendorComm::land_before_exit() {
  std::unique_lock lock(mutex_);
  if (flights_.empty() || !flights_.back()->done) return;
  const std::shared_ptr<Flight> last = flights_.back();
  lock.unlock();
  forsake(last);  // Its owner may need an interpreter that has ended.
  poll_until([&] { return last->watchdog.troubled() || adapter_.driver->reached(last->done); }, [] {});
}

/// Without a `how`, the communicator stays until the process ends.
void VendorComm::release(int (*how)(Vendor::Comm)) {
  if (std::exchange(released_, true) || how == nullptr || adapter_.comm == nullptr || vendors_have_exited()) return;
  const std::future<void> outcome = worker_.start([how, adapter = adapter_, index = index_] {
    const auto body = [&] { how(adapter.comm); };
    adapter.driver != nullptr ? adapter.driver->with_device(index, body) : body();
  });
  poll_briefly([&] { return is_ready(outcome); });
}

void VendorComm::close() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  changed_.notify_one();
  finish_thread(watcher_);
  poll_until([this] { return !tend(); }, [] {});

  at_exit_.reset();

  bool orderly = !group_.link.failed();
  for (int rank = 0; rank < group_.size(); ++rank) orderly = orderly && !group_.link.died(rank);
  release(orderly ? adapter_.vendor->destroy : adapter_.vendor->abort);
}

}  // namespace colligo::device
