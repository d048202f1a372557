// Views Python arrays as the library's buffers, through the buffer protocol or DLPack, without copying.
#pragma once

#include <colligo/buffer.hpp>
#include <cstdint>
#include <forward_list>
#include <optional>

#include "interpreter.hpp"

namespace colligo::python {

enum class Access : std::uint8_t { read, write };

/// The references that keep one array's memory valid.
struct Export {
  Py_buffer view{};
  nb::object capsule;  // Left unconsumed, so that its own destructor calls the producer's deleter.
  nb::object stream;   // The producer's stream, or None if it cannot be asked for one.
  Metadata metadata;

  ~Export() { PyBuffer_Release(&view); }
};

/// The arrays of one call. Their memory stays valid until `end` is called or this is destroyed, on any thread.
class BufferViews {
 public:
  BufferViews() = default;
  BufferViews(const BufferViews&) = delete;
  ~BufferViews();

  /// Returns a view of `array`. Throws InvalidArgument, naming `argument`, if the library would misread the array, or
  /// if `access` is `write` and the array is read-only.
  Buffer borrow(nb::handle array, Access access, const char* argument);

  /// One array of equal blocks, one that `counts` divides, or a list of arrays.
  template <class Void>
  BasicBlocks<Void> borrow_blocks(nb::handle arrays, nb::handle counts, const char* argument);

  /// Releases the arrays now, so that a bytearray can be resized as soon as its call has returned. Needs the GIL.
  void end() { std::exchange(exports_, {}).clear(); }

  bool on_device() const { return on_device_; }
  /// Whether some device array's stream is unknown, so that its producer's later work would not wait for the call.
  bool unordered() const { return unordered_; }
  /// The Python object that keeps the call's stream alive.
  const std::optional<SharedObject>& stream() const { return stream_; }

 private:
  std::forward_list<Export> exports_;
  std::optional<SharedObject> stream_;
  bool on_device_ = false;
  bool unordered_ = false;
};

}  // namespace colligo::python
