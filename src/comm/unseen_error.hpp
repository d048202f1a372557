#pragma once

#include <colligo/error.hpp>
#include <exception>
#include <memory>

namespace colligo::comm {

/// The error of a message that was cancelled, or of a recv that is still unmatched when its group shuts down. It is
/// never printed, because a program may drop such a call on purpose.
class Cancelled : public Aborted {
 public:
  using Aborted::Aborted;
};

/// Whether `error`, which may be null, is a `Cancelled`.
bool is_cancellation(const std::exception_ptr& error);

/// The error of an asynchronous call or of a callback. Unless the program has retrieved it, which `see` records, it is
/// printed when this is destroyed, or else when the process exits. Thread-safe.
class UnseenError {
 public:
  explicit UnseenError(const std::exception_ptr& error);
  UnseenError(const UnseenError&) = delete;
  ~UnseenError();

  void see() const;
};

}  // namespace colligo::comm
