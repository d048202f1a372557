// Python's arrays as the library's buffers, through the buffer protocol or DLPack, and never by a copy.
#pragma once

#include <colligo/buffer.hpp>
#include <cstdint>
#include <forward_list>
#include <optional>

#include "interpreter.hpp"

namespace colligo::python {

enum class Access : std::uint8_t { read, write };

/// What keeps one array's memory in place.
struct Export {
  Py_buffer view{};
  nb::object capsule;  // Left unconsumed, so that its own destructor calls the producer's deleter.
  nb::object stream;   // The producer's own, or None if it cannot be asked for one.

  ~Export() { PyBuffer_Release(&view); }
};

/// The memory that one call has borrowed, which stays where it is until the loan ends or is dropped on any thread.
class BufferViews {
 public:
  BufferViews() = default;
  BufferViews(const BufferViews&) = delete;
  ~BufferViews();

  /// Throws InvalidArgument, naming `argument`, for whatever the library would misread or must not write.
  Buffer borrow(nb::handle array, Access access, const char* argument);

  /// One array of equal blocks, one that `counts` divides, or a list of arrays.
  template <class Void>
  BasicBlocks<Void> borrow_blocks(nb::handle arrays, nb::handle counts, const char* argument);

  /// Gives the memory back now, so that a bytearray can grow as soon as its call has returned. Needs the GIL.
  void end() { std::exchange(exports_, {}).clear(); }

  bool on_device() const { return on_device_; }
  /// Whether the later work of some array's producer would not follow the call's stream.
  bool unordered() const { return unordered_; }
  /// What keeps the call's stream alive.
  const std::optional<SharedObject>& stream() const { return stream_; }

 private:
  std::forward_list<Export> exports_;
  std::optional<SharedObject> stream_;
  bool on_device_ = false;
  bool unordered_ = false;
};

}  // namespace colligo::python
