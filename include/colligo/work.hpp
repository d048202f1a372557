#pragma once

#include <colligo/call.hpp>
#include <colligo/common.hpp>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <utility>

namespace colligo {

namespace comm {
class Completion;
}

/// An asynchronous call. Copies refer to the same call, any thread may use them, and dropping them cancels nothing.
/// If nobody retrieves the call's error, it is printed when the last copy is gone, or when the process exits.
/// Once it is complete, with or without an error, the library no longer touches its buffers from the host.
class COLLIGO_API Work {
 public:
  /// A call that has already succeeded.
  Work() = default;
  explicit Work(std::shared_ptr<comm::Completion> completion) : completion_(std::move(completion)) {}

  /// Waits until the call is complete, and throws its error if it has one.
  void wait() const;

  /// As `wait()`, but returns false once `timeout` has passed. That fails nothing: the call goes on.
  bool wait(Duration timeout) const;

  /// Whether the call is complete. Never blocks, and does not throw the call's error.
  bool test() const;

  /// The call's error; null while it runs and after it has succeeded.
  std::exception_ptr error() const;

  /// Waits for a recv, and returns the message's source, size and tag.
  Received received() const;

  /// Asks to cancel a message. That succeeds for a recv that has no message yet, and for a send that is waiting for its
  /// recv. The call then completes with the error Aborted, and the group remains usable. Any other call goes on.
  void cancel() const;

  /// Whether the call is complete, and was ended by `cancel` or cancelled by the group's shutdown.
  bool cancelled() const;

  /// Runs `callback` once the call has succeeded. The result completes after that, with the call's error or the
  /// callback's. If the call is already complete, the callback runs at once on this thread; otherwise a group's
  /// callbacks run in order on a thread of their own. A callback may make calls, and may wait for them and for
  /// their callbacks.
  ///
  /// A callback on a collective reserves a place in its group's order: its collectives in that group are ordered as if
  /// they were made now, and the group's later ones wait until it returns.
  Work then(std::function<void()> callback) const;

  /// As above, but also runs when the call has failed. The result has only the callback's error.
  Work then(std::function<void(const Work&)> callback) const;

  /// For bindings: as above, but the callback reserves no place, and may run concurrently with the group's other
  /// callbacks.
  Work then_unordered(std::function<void(const Work&)> callback) const;

 private:
  Work attach(std::function<void(const Work&)> callback, bool ordered) const;
  friend COLLIGO_API std::size_t wait_any(std::span<const Work> works);

  std::shared_ptr<comm::Completion> completion_;
};

/// Waits until all are complete, even if some fail, and then throws the error of the first that has one.
COLLIGO_API void wait_all(std::span<const Work> works);

/// Waits until one is complete, and returns the index of the first that is. Its `wait()` then throws its error, if any.
/// The calls may be of any kinds and groups. Throws InvalidArgument if there are none.
COLLIGO_API std::size_t wait_any(std::span<const Work> works);

}  // namespace colligo
