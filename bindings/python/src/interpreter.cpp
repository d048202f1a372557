#include "interpreter.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace colligo::python {
namespace {

// `closer` is the thread that has called `prepare_for_exit`, and `visitors` counts live `FinalizationGuard`s. A guard
// increments `visitors` and then reads `closer`; `prepare_for_exit` writes `closer` and then reads `visitors`. All four
// accesses are sequentially consistent, so at least one side sees the other.
std::atomic<std::thread::id> closer;
std::atomic<int> visitors;
thread_local int visits_of_this_thread = 0;

/// Delays the interpreter's finalisation while it exists. If `admitted()` is false, the exit has already begun, and
/// this thread must not use the interpreter.
class FinalizationGuard {
 public:
  FinalizationGuard() {
    ++visitors;
    ++visits_of_this_thread;
  }
  FinalizationGuard(const FinalizationGuard&) = delete;
  ~FinalizationGuard() {
    --visits_of_this_thread;
    --visitors;
  }

  bool admitted() const { return !detail::exiting() || closer.load() == std::this_thread::get_id(); }
};

// A forked child has only the forking thread, so it counts only that thread's guards.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { visitors = visits_of_this_thread; });

std::atomic<GilOwned*> garbage;    // DeleteLater's push pairs with collect's exchange.
std::atomic<bool> collect_is_due;  // Set while a pending call to `collect` is scheduled; cleared just before it runs.

// Where this thread's innermost `without_gil` keeps a signal handler's exception.
thread_local std::exception_ptr* pending_signal = nullptr;

void collect() {
  if (garbage.load() == nullptr) return;
  for (GilOwned* owned = garbage.exchange(nullptr); owned != nullptr;) delete std::exchange(owned, owned->next);
}

// Before 3.14, Python ends a daemon thread that wants the GIL during finalisation with pthread_exit, whose unwinding
// would run destructors without the GIL and abort at the first noexcept frame. Stop it here, as newer versions do.
[[gnu::noinline]] void take_gil(PyThreadState* state) {
  struct Trap {
    bool armed = true;
    ~Trap() {
      while (armed) pause();  // NOLINT(bugprone-infinite-loop): until the process ends
    }
  } trap;
  PyEval_RestoreThread(state);
  trap.armed = false;
}

struct GilOwnedObject : GilOwned {
  explicit GilOwnedObject(nb::handle borrowed) : object(nb::borrow(borrowed)) {}
  nb::object object;
};

}  // namespace

void DeleteLater::operator()(GilOwned* owned) const noexcept {
  owned->next = garbage.load();
  while (!garbage.compare_exchange_weak(owned->next, owned)) {
  }
  // Schedule `collect`, in case the program makes no more calls. Otherwise each `without_gil` collects as it returns.
  const FinalizationGuard guard;
  if (detail::exiting() || collect_is_due.exchange(true)) return;
  const auto run = [](void*) {
    collect_is_due = false;
    collect();
    return 0;
  };
  if (Py_AddPendingCall(run, nullptr) != 0) collect_is_due = false;
}

SharedObject::SharedObject(nb::handle object)
    : object_(object), reference_(new GilOwnedObject(object), DeleteLater{}) {}

void with_gil(const std::function<void()>& body) {
  const FinalizationGuard guard;
  if (!guard.admitted()) throw Aborted("the Python interpreter is exiting");
  const nb::gil_scoped_acquire gil;
  try {
    body();
  } catch (const nb::python_error& error) {
    throw Raised(error.value());
  }
}

void detail::run_unlocked(const std::function<void()>& body) {
  std::exception_ptr signal;
  std::exception_ptr error;
  std::exception_ptr* const outer = std::exchange(pending_signal, &signal);
  PyThreadState* const state = PyEval_SaveThread();
  try {
    body();
  } catch (...) {
    error = std::current_exception();
  }
  take_gil(state);
  pending_signal = outer;
  collect();
  if (signal) std::rethrow_exception(signal);
  if (error) std::rethrow_exception(error);
}

bool detail::exiting() { return closer.load() != std::thread::id(); }

bool interrupted() {
  if (pending_signal == nullptr) return false;
  if (*pending_signal) return true;
  try {
    with_gil([] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    });
    return false;
  } catch (const Raised&) {
    *pending_signal = std::current_exception();
    return true;
  } catch (const Aborted&) {
    // The interpreter is exiting. Interrupt a wait inside a callback, which the exit waits for, but let a daemon thread
    // sleep on.
    return visits_of_this_thread > 0;
  }
}

std::vector<pthread_t> python_threads() {
  if (Py_IsInitialized() == 0) throw Aborted("the Python interpreter has exited");
  std::vector<pthread_t> threads;
  with_gil([&] {
    const nb::object frames = nb::module_::import_("sys").attr("_current_frames")();
    for (const nb::handle ident : frames) threads.push_back(nb::cast<pthread_t>(ident));
  });
  return threads;
}

void prepare_for_exit() {
  closer = std::this_thread::get_id();
  without_gil([] {
    while (visitors > 0 && !interrupted()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  });
}

}  // namespace colligo::python
