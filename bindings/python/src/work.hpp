// What collectives and messages share: `_core.Group`, `_core.Work` and the overriding backend.
#pragma once

#include <colligo/group.hpp>
#include <memory>
#include <optional>

#include "buffer_views.hpp"
#include "values.hpp"

namespace colligo::python {

using PyGroup = Handle<Group>;

inline std::optional<Backend> backend_override;  // Guarded by the GIL.

struct PyWork {
  Handle<Work> work;
  std::optional<SharedObject> stream{};          // Keeps the stream alive, as `wait`, `test` and `then` use it.
  mutable std::shared_ptr<BufferViews> views{};  // Null if only the library knows when to release the arrays.
  bool may_be_abandoned = false;  // After a failure oneCCL may still use the arrays, and the library holds them.
  Work transfer{};  // For a strided array: the library's call, after which `work` copies the result to the array.

  /// Lets this thread move the data, and lets the library see for whom it waits. `work` reports any error. Needs no
  /// GIL.
  void wait_for_transfer() const {
    try {
      transfer.wait();
    } catch (const Error&) {
      if (!transfer.error()) throw;  // The wait was interrupted.
    }
  }

  /// Returns whether the call is complete, and if so releases its arrays.
  bool test() const {
    if (!work->test()) return false;
    if (const auto over = std::exchange(views, {}); over && !(may_be_abandoned && work->error())) over->end();
    return true;
  }

  bool wait(nb::handle timeout) const {
    const Duration limit = timeout.is_none() ? Duration::max() : to_duration(timeout);
    const auto wait_unlocked = [&] {
      if (limit < Duration::max()) return work->wait(limit);
      wait_for_transfer();
      work->wait();  // Without a timeout, this thread may run the call itself, which saves waking a worker.
      return true;
    };
    try {
      return without_gil(wait_unlocked) && test();
    } catch (const Error&) {
      test();
      throw;
    }
  }

  PyWork then(nb::handle callback, bool even_after_failure) const {
    const auto run = [function = SharedObject(callback), owned = stream] { with_gil([&] { (*function)(); }); };
    return without_gil([&] {
      return PyWork{Handle(even_after_failure ? work->then([run](const Work&) { run(); }) : work->then(run)), stream};
    });
  }
};

/// Adds sends, receives and probes to `group`.
void bind_messages(nb::module_& module, nb::class_<PyGroup>& group);

/// Returns a `colligo.Received`.
nb::object to_python(const Received& received);

}  // namespace colligo::python
