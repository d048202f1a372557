// Refuses a call whose array would race with that of an asynchronous call, where one of the two is strided. The library
// does this for contiguous arrays, but sees only the copy of a strided one. Everything here needs the GIL.
#pragma once

#include <colligo/work.hpp>

#include "layout.hpp"

namespace colligo::python {

/// One call's use of one host array.
class ArrayUse {
 public:
  ArrayUse() = default;
  ArrayUse(const ArrayUse&) = delete;
  ~ArrayUse() { unlink(); }

  static bool any_strided() { return strided_ != nullptr; }
  /// Whether it races with a use that is in flight.
  bool races() const;
  /// Counts as in flight until `work` is complete.
  void begin(const Work& work);

  Layout layout;
  bool writes = false;
  const void* order = nullptr;  ///< The group of a collective, or null for a message. One group's run in order.

 private:
  void unlink();
  static void forget_all();

  // The heads of two lists, of the contiguous and of the strided uses.
  static inline ArrayUse* contiguous_ = nullptr;
  static inline ArrayUse* strided_ = nullptr;

  Work work_;
  ArrayUse* next_ = nullptr;
  ArrayUse** link_ = nullptr;  // The pointer to this one, or null if it is in no list.
};

}  // namespace colligo::python
