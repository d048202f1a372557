// The device that the suite runs on, which the variable TEST_DEVICE names: "simulated-cuda" (the default),
// "simulated-hip", or the real "cuda", "hip" or "xpu".
#pragma once

#include <atomic>
#include <colligo/colligo.hpp>
#include <future>
#include <memory>
#include <vector>

#include "device/plugins.hpp"
#include "support/ranks.hpp"

namespace colligo::test {

/// The elements of a buffer whose length does not matter.
inline constexpr std::size_t few = 1000;

struct Platform {
  DeviceType type;
  bool simulated;
  Backend vendor;  ///< `shm` where there is none to test.
};

/// Starts no driver, so that ranks can be forked afterwards.
const Platform& platform();

/// A function of the platform's own library, by its names in CUDA and in HIP.
void* native(const char* cuda, const char* hip);

/// Counts the calls that reach `backend`'s library in this process, from the first call of this on.
std::atomic<int>& vendor_calls(Backend backend);

/// Stops a stream until it is released or destroyed.
class Hold {
 public:
  explicit Hold(const Device& stream);
  Hold(const Hold&) = delete;
  ~Hold() { release(); }
  void release() const { *released_ = true; }

 private:
  std::shared_ptr<std::atomic<bool>> released_ = std::make_shared<std::atomic<bool>>();
};

/// A device as one rank uses it: a stream, and memory that lasts as long as this.
class Gpu {
 public:
  /// Device `index`, or as near as the machine's count allows.
  explicit Gpu(int index, bool default_stream = false);
  Gpu(const Gpu&) = delete;
  ~Gpu();

  const Device& device() const { return device_; }
  device::Driver& driver() const { return driver_; }

  Buffer allocate(std::size_t count, Dtype dtype);
  /// Enqueues a copy on the stream.
  void copy(const Buffer& to, const ConstBuffer& from) const;
  device::Event record() const { return driver_.record(device_); }
  /// Waits for the stream.
  void finish() const;

  Buffer upload(const ConstBuffer& values);

  /// The buffer as the stream's next piece of work sees it.
  template <class T = std::int32_t>
  std::vector<T> download(const Buffer& buffer) const {
    std::vector<T> values(buffer.size_bytes() / sizeof(T));
    copy(values, buffer);
    finish();
    return values;
  }

  template <class T>
  Buffer upload(std::vector<T>&& values) {
    return upload(values);
  }

 private:
  device::Driver& driver_;
  std::shared_ptr<void> stream_;
  Device device_;
  std::vector<void*> allocations_;
};

/// Calls `body` on each rank of a group that takes `backend`, with a device of its own if there are enough.
void on_devices(Backend backend, Job job, const std::function<void(const Group&, Gpu&)>& body);

/// Whether `condition` comes true within a minute.
bool eventually(const std::function<bool()>& condition);

/// The sum of all ranks' `pattern(count, rank)`.
std::vector<std::int32_t> sum_of_patterns(std::size_t count, int ranks);

/// Does all that is done only once, some of which waits for the whole device, and returns this rank's pattern.
Buffer warm_up(const Group& world, Gpu& gpu);

/// Stops the stream for long enough that whatever does not wait for it gets ahead.
std::future<void> delay(const Gpu& gpu, Duration time = 100ms);

/// Makes an all_reduce that cannot end. The vendor's has returned by then, so its failure comes with the next call.
void all_reduce_in_vain(const Group& world, const Buffer& data, std::optional<Duration> timeout = {});

/// After one good call, `victim` takes `signal` with another under way. Returns the calls' buffer.
Buffer strike_in_mid_call(Backend route, const Group& world, Gpu& gpu, int victim, int signal);

/// Expects each kind of call on `data` to be refused for that reason.
void expect_refused(const Group& world, const Buffer& data, const std::string& reason);

/// What `body` enqueues on a GPU's stream, as a graph.
class Graph {
 public:
  Graph(const Gpu& gpu, const std::function<void()>& body);
  Graph(const Graph&) = delete;
  ~Graph();

  void replay() const;

 private:
  Device stream_;
  void* executable_ = nullptr;
};

/// The suites that run once by each route.
class Route : public testing::TestWithParam<Backend> {
 protected:
  static bool staged() { return GetParam() == Backend::shm; }
};

/// The tests of the vendor's route alone.
class Vendor : public testing::Test {
  void SetUp() override {
    if (platform().vendor == Backend::shm) GTEST_SKIP() << "no vendor's library serves this device";
  }
};

}  // namespace colligo::test
