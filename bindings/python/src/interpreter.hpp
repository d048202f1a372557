// How the library's threads use the interpreter: the GIL, signals and finalisation.
//
// The rule that prevents deadlock: whatever may block or join a thread runs without the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <pthread.h>

#include <colligo/error.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace colligo::python {

namespace nb = nanobind;

/// State whose destructor needs the GIL, but whose last owner may be any thread.
struct GilOwned {
  virtual ~GilOwned() = default;
  GilOwned* next = nullptr;
};

/// Leaves the deletion to a Python thread. Taking the GIL instead would stall a group's queue while Python computes.
struct DeleteLater {
  void operator()(GilOwned* owned) const noexcept;
};

/// A reference that any thread may copy and drop. Using the object needs the GIL.
class SharedObject {
 public:
  explicit SharedObject(nb::handle object);
  nb::handle operator*() const { return object_; }

 private:
  nb::handle object_;
  std::shared_ptr<GilOwned> reference_;
};

/// Carries a Python exception through the library, so that the same object can be raised again.
class Raised : public Error {
 public:
  explicit Raised(nb::handle value) : Error(nb::repr(value).c_str()), exception_(value) {}

  /// Makes it the interpreter's current exception.
  void restore() const { PyErr_SetObject((*exception_).type().ptr(), (*exception_).ptr()); }

 private:
  SharedObject exception_;
};

/// Runs `body` on any thread. Throws Raised for a Python exception, and Aborted once the interpreter is exiting.
void with_gil(const std::function<void()>& body);

namespace detail {
void run_unlocked(const std::function<void()>& body);
bool exiting();
}  // namespace detail

/// Runs `body` with the GIL released. If a signal handler raised meanwhile, throws that exception instead of returning.
template <class Body>
auto without_gil(Body body) {
  if constexpr (std::is_void_v<std::invoke_result_t<Body>>) {
    detail::run_unlocked(std::ref(body));
  } else {
    std::optional<std::invoke_result_t<Body>> result;
    detail::run_unlocked([&] { result.emplace(body()); });
    return std::move(*result);
  }
}

/// For `Options::interrupted`: runs Python's signal handlers, and tells whether one raised.
bool interrupted();

/// For `set_thread_lister`: the threads that are running Python code. Native pools and torch's idle autograd threads
/// are not among them.
std::vector<pthread_t> python_threads();

/// Makes `with_gil` throw on all other threads from now on, and waits for those that are already inside it.
void prepare_for_exit();

/// Holds a library handle in a Python object, and destroys it without the GIL: dropping the last handle may drain a
/// queue and join threads.
template <class T>
class Handle {
 public:
  explicit Handle(T value) : value_(std::make_unique<T>(std::move(value))) {}
  Handle(Handle&&) noexcept = default;

  ~Handle() {
    // At exit, leak the handle. Either the groups have been drained already, or the program has failed and must not
    // wait for its peers.
    if (detail::exiting()) std::ignore = value_.release();
    if (!value_) return;
    const nb::error_scope pending;
    try {
      without_gil([this] { value_.reset(); });
    } catch (const Raised& signal) {
      signal.restore();
      PyErr_WriteUnraisable(nullptr);
    }
  }

  const T& operator*() const { return *value_; }
  const T* operator->() const { return value_.get(); }

 private:
  std::unique_ptr<T> value_;
};

}  // namespace colligo::python
