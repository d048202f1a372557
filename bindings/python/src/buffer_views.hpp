// Views Python arrays as the library's buffers, through the buffer protocol or DLPack. Only a strided array is
// copied.
#pragma once

#include <colligo/buffer.hpp>
#include <cstdint>
#include <forward_list>
#include <memory>
#include <optional>

#include "in_flight.hpp"
#include "interpreter.hpp"
#include "numpy_arrays.hpp"

namespace colligo::python {

/// `update` reads an array and then writes it.
enum class Access : std::uint8_t { read, write, update };

/// The references that keep one array's memory valid.
struct Export {
  Export() { view.obj = nullptr; }  // Zeroing the whole struct would slow a short call.

  nb::object array;  // A plain NumPy array. Its shape is copied, because the program may reshape it in place.
  std::array<std::int64_t, NumpyArray::most_dimensions> shape;
  Py_buffer view;
  nb::object capsule;  // Left unconsumed, so that its own destructor calls the producer's deleter.
  nb::object stream;   // The producer's stream, or None if it cannot be asked for one.
  Metadata metadata;
  ArrayUse use;
  Access access = Access::read;

  struct alignas(32) Block {  // As a custom reduction's elements may be aligned.
    std::byte bytes[32];
  };
  std::unique_ptr<Block[]> copy;  // What the library gets in place of a strided array.
  std::size_t copy_bytes = 0;

  ~Export() {
    if (view.obj != nullptr) PyBuffer_Release(&view);
  }
};

/// The arrays of one call. Their memory stays valid until `end` is called or this is destroyed, on any thread.
class BufferViews {
 public:
  /// `order` identifies the group of a collective, and is null for a message.
  explicit BufferViews(const void* order) : order_(order) {}
  BufferViews(BufferViews&&) = default;
  ~BufferViews();

  /// Returns a view of `array`. Throws InvalidArgument, naming `argument`, if the library would misread the array, if
  /// it cannot be written and has to be, or if it would race with a call in flight. For a strided array, the view is of
  /// a copy in C order, which needs `pack` and `unpack`.
  Buffer borrow(nb::handle array, Access access, const char* argument);

  /// One array of equal blocks, one that `counts` divides, or a list of arrays.
  template <class Void>
  BasicBlocks<Void> borrow_blocks(nb::handle arrays, nb::handle counts, const char* argument,
                                  Access access = std::is_const_v<Void> ? Access::read : Access::write);

  /// Fills the copies of the strided arrays that the call reads. Needs no GIL.
  void pack() const;
  /// Writes the copies, up to `bytes` of each, to the strided arrays that the call writes. Needs no GIL.
  void unpack(std::size_t bytes = SIZE_MAX) const;

  /// Marks the arrays as in use until `work` is complete. Needs the GIL.
  void begin(const Work& work);

  /// Releases the arrays now, so that a bytearray can be resized as soon as its call has returned. Needs the GIL.
  void end() { std::exchange(exports_, {}).clear(); }

  bool strided() const { return strided_; }
  bool on_device() const { return on_device_; }
  /// Whether some device array's stream is unknown, so that its producer's later work would not wait for the call.
  bool unordered() const { return unordered_; }
  /// The Python object that keeps the call's stream alive.
  const std::optional<SharedObject>& stream() const { return stream_; }

 private:
  Buffer view_any(nb::handle array, Export& held, const char* argument);
  void check_overlap(const ArrayUse& use, const char* argument) const;

  const void* order_;
  std::forward_list<Export> exports_;
  std::optional<SharedObject> stream_;
  bool strided_ = false;
  bool on_device_ = false;
  bool unordered_ = false;
};

}  // namespace colligo::python
