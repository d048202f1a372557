#pragma once

#include <colligo/error.hpp>
#include <exception>
#include <memory>

namespace colligo::comm {

/// Ends the receives that have no message when their group shuts down. A program may count on that, and drop them.
class Cancelled : public Aborted {
 public:
  using Aborted::Aborted;
};

/// The error of an asynchronous call or of a callback. Unless the program has `see`n it, it is printed when this is
/// destroyed, or else when the process exits. Thread-safe.
class UnseenError {
 public:
  explicit UnseenError(const std::exception_ptr& error);
  UnseenError(const UnseenError&) = delete;
  ~UnseenError();

  void see() const;
};

}  // namespace colligo::comm
