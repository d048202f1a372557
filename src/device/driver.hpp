// All that the library asks of an accelerator. A plugin implements it for each type of device.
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

/// Any thread may call any method, and finds its current device unchanged afterwards. Failures throw Error.
/// A `Device` names one stream of one device.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual int count() = 0;
  /// The same text in every process that sees this device, whatever its index there.
  virtual std::string identity(int index) = 0;

  /// The device whose memory holds `address`, or nothing for host memory. Managed memory counts as on `preferred`.
  virtual std::optional<int> holder(const void* address, int preferred) = 0;
  /// Whether `address` is known to be out of the host's reach. Unlike the rest, this never starts the driver, so a
  /// process that only ever passes host memory can still fork.
  virtual bool hidden_from_host(const void* address) = 0;
  /// Whether the stream is capturing a graph. Throws if using it would spoil the capture of another stream.
  virtual bool capturing(const Device& stream) = 0;

  /// A new in-order stream, which waits for no other unless told to. It closes when the last pointer goes.
  virtual std::shared_ptr<void> open_stream(int index) = 0;
  /// Host memory that copies reach without the host's help. It is never freed, as that would wait for every stream.
  virtual std::byte* pin(int index, std::size_t bytes) = 0;

  /// Enqueues a copy. Either side may be device memory.
  virtual void copy(const Device& stream, void* to, const void* from, std::size_t bytes) = 0;
  /// The point after the work that `stream` has now.
  virtual Event record(const Device& stream) = 0;
  /// Makes the stream's later work wait for `event`, without holding the host.
  virtual void follow(const Device& stream, const Event& event) = 0;
  virtual bool reached(const Event& event) = 0;

  /// Runs `body` with the device current, as vendor libraries expect.
  virtual void with_device(int index, const std::function<void()>& body) = 0;

  // Only CUDA's driver has these two. It can compile a kernel from text, and the others would need a toolkit.
  /// Device memory. Freeing it waits for every stream.
  virtual std::shared_ptr<void> allocate(int /*index*/, std::size_t /*bytes*/) {
    throw Error("the driver has no kernels");
  }
  virtual void convert_keys(const Device& /*stream*/, const KeyConversion&) {
    throw Error("the driver has no kernels");
  }
};

/// `driver->with_device`, or just `body` for host memory, which has no driver.
inline void on_device(Driver* driver, int index, const std::function<void()>& body) {
  driver != nullptr ? driver->with_device(index, body) : body();
}

}  // namespace colligo::device
