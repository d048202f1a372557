// The interface to an accelerator's driver. A plugin implements it for each type of device.
#pragma once

#include <colligo/device.hpp>
#include <colligo/error.hpp>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace colligo::device {

/// A point in a stream. Only the driver that recorded it can read it.
using Event = std::shared_ptr<void>;

/// Turns floats into signed integer keys that compare in the same order, or turns such keys back into floats.
///
/// Each element is widened to 64 bits with zeros on the right. One whose magnitude then exceeds `infinity` becomes
/// `nan_key`. In any other that is negative, all bits but the sign are flipped. The leftmost bits are stored.
struct KeyConversion {
  void* to;
  const void* from;
  std::int64_t infinity;
  std::int64_t nan_key;
  std::uint32_t count;
  std::uint32_t to_size;  ///< Of an element, in bytes: 2, 4 or 8.
  std::uint32_t from_size;
};

/// Any thread may call any method, and its current device is unchanged afterwards. Failures throw Error. A `Device`
/// argument names one stream of one device.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual int count() = 0;
  /// An identifier of the physical device. It is the same in every process, whatever the device's index there.
  virtual std::string identity(int index) = 0;

  /// The device whose memory holds `address`, or nothing for host memory. Managed memory counts as on `preferred`.
  virtual std::optional<int> holder(const void* address, int preferred) = 0;
  /// Whether `address` is known to be device memory that the host cannot access. Unlike the other methods, this never
  /// initialises the driver, so a process that passes only host memory can still fork.
  virtual bool hidden_from_host(const void* address) = 0;
  /// Whether the stream is capturing a graph. Throws if using it would spoil the capture of another stream.
  virtual bool capturing(const Device& stream) = 0;

  /// Creates an in-order stream that does not synchronise implicitly with others. Releasing the pointer destroys it.
  virtual std::shared_ptr<void> open_stream(int index) = 0;
  /// Allocates pinned host memory for asynchronous copies. It is never freed, as that would wait for every stream.
  virtual std::byte* pin(int index, std::size_t bytes) = 0;

  /// Enqueues a copy. Either side may be device memory.
  virtual void copy(const Device& stream, void* to, const void* from, std::size_t bytes) = 0;
  /// Records an event after the work that is now in `stream`.
  virtual Event record(const Device& stream) = 0;
  /// Makes the stream's later work wait for `event`, without blocking the host.
  virtual void follow(const Device& stream, const Event& event) = 0;
  virtual bool reached(const Event& event) = 0;

  /// Runs `body` with the device current, as vendor libraries expect.
  virtual void with_device(int index, const std::function<void()>& body) = 0;

  // Only the CUDA plugin implements the next two. Its driver can compile a kernel from text; the others need a toolkit.
  /// Allocates device memory. Freeing it waits for every stream.
  virtual std::shared_ptr<void> allocate(int /*index*/, std::size_t /*bytes*/) {
    throw Error("the driver has no kernels");
  }
  virtual void convert_keys(const Device& /*stream*/, const KeyConversion&) {
    throw Error("the driver has no kernels");
  }
};

/// Runs `body` with the device current. For host memory `driver` is null, and `body` just runs.
inline void on_device(Driver* driver, int index, const std::function<void()>& body) {
  driver != nullptr ? driver->with_device(index, body) : body();
}

}  // namespace colligo::device
