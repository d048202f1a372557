// How the adapter waits, and how errors cross into torch.
#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <chrono>
#include <colligo/error.hpp>
#include <exception>
#include <string>
#include <thread>

namespace colligo::adapter {

using Clock = std::chrono::steady_clock;

/// How often a waiting thread looks for Ctrl-C.
inline constexpr Duration tick = std::chrono::milliseconds(20);

/// Hooks through which waits release the GIL and handle signals. A C++ program keeps these defaults, which do nothing.
struct Interpreter {
  /// Releases the GIL if this thread holds it, and returns what `reacquire` needs.
  void* (*release)() = []() -> void* { return nullptr; };
  void (*reacquire)(void*) = [](void*) {};
  /// Runs pending signal handlers. If one raises, keeps its exception for `rethrow_interrupt` and returns true.
  bool (*interrupted)() = [] { return false; };
  void (*rethrow_interrupt)() = [] {};
  /// Whether torch's synchronization of a device goes through `adapter::synchronize`.
  bool extends_synchronize = false;
};

inline Interpreter interpreter;

/// Releases the GIL for a scope. Every wait needs one, because the threads that it waits for take the GIL to run
/// callbacks and to release tensors, and torch does not always release it before calling the backend.
class GilRelease {
 public:
  GilRelease() : saved_(interpreter.release()) {}
  GilRelease(const GilRelease&) = delete;
  ~GilRelease() { interpreter.reacquire(saved_); }

 private:
  void* saved_;
};

inline void check_interrupt() {
  if (interpreter.interrupted()) interpreter.rethrow_interrupt();
}

/// Converts with saturation, because torch's timeouts can exceed the range of `Duration`.
inline Duration to_duration(std::chrono::milliseconds timeout) {
  return timeout >= std::chrono::floor<std::chrono::milliseconds>(Duration::max()) ? Duration::max() : timeout;
}

class TimeLimit {
 public:
  explicit TimeLimit(Duration limit) : limit_(limit) {}

  bool endless() const { return limit_ == Duration::max(); }
  Duration left() const { return endless() ? limit_ : std::max(Duration::zero(), limit_ - (Clock::now() - start_)); }

 private:
  Duration limit_;
  Clock::time_point start_ = Clock::now();
};

/// Polls `ready` at growing intervals, up to `longest_pause`. Returns false if `limit` runs out first.
template <class Ready>
bool poll_until(const TimeLimit& limit, Duration longest_pause, Ready ready) {
  for (Duration pause = std::chrono::microseconds(10); !ready(); pause = std::min(2 * pause, longest_pause)) {
    if (limit.left() == Duration::zero()) return false;
    std::this_thread::sleep_for(std::min(pause, limit.left()));
  }
  return true;
}

inline c10::DistBackendError backend_error(std::string text) {
  return {{__func__, __FILE__, __LINE__}, std::move(text)};
}

inline std::string text_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

/// The error of a call that timed out. It has its own type because torch has a separate result code for timeouts.
class TimedOut : public c10::DistBackendError {
 public:
  explicit TimedOut(const Timeout& error) : c10::DistBackendError(backend_error(error.what())) {}
};

/// Runs `step`, and returns what it throws as a DistBackendError.
template <class Step>
std::exception_ptr failure_of(Step&& step) {
  try {
    step();
    return nullptr;
  } catch (const Timeout& error) {
    return std::make_exception_ptr(TimedOut(error));
  } catch (const std::exception& error) {
    return std::make_exception_ptr(backend_error(text_of(error)));
  }
}

/// Converts `failure` to a value of torch's `ErrorType` or `WorkResult`.
template <class Verdict>
Verdict status_for(const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
    return Verdict::SUCCESS;
  } catch (const Timeout&) {
    return Verdict::TIMEOUT;
  } catch (const TimedOut&) {
    return Verdict::TIMEOUT;
  } catch (const std::exception&) {
    return Verdict::COMM_ERROR;
  }
}

/// Throws `failure` if it is set. A pending KeyboardInterrupt, which will have caused it, is thrown in its place.
inline void raise_if(const std::exception_ptr& failure) {
  if (!failure) return;
  interpreter.rethrow_interrupt();
  std::rethrow_exception(failure);
}

}  // namespace colligo::adapter
