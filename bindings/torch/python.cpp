// The adapter as a Python extension. It uses pybind11, in which torch's own types are bound.
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "backend.hpp"
#include "synchronize.hpp"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace colligo::adapter {
namespace {

namespace py = pybind11;

std::atomic<bool> exiting = false;
thread_local std::exception_ptr pending_interrupt;

/// Python runs signal handlers only on the main thread. This test also holds in a forked child.
bool on_main_thread() { return syscall(SYS_gettid) == getpid(); }

void* release_gil() { return Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr; }

void reacquire_gil(void* state) {
  // At exit, park daemon threads for good. Python unwinds one that asks for the GIL during finalisation by force, which
  // would end the process.
  while (exiting && !on_main_thread() && !WorkQueue::in_worker_or_callback()) pause();
  if (state != nullptr) PyEval_RestoreThread(static_cast<PyThreadState*>(state));
}

bool interrupted() {
  if (pending_interrupt) return true;
  if (!on_main_thread() || !Py_IsInitialized()) return false;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) pending_interrupt = std::make_exception_ptr(py::error_already_set());
  return static_cast<bool>(pending_interrupt);
}

void rethrow_interrupt() {
  if (pending_interrupt) std::rethrow_exception(std::exchange(pending_interrupt, nullptr));
}

/// Runs `step`, and raises a DistBackendError as torch's Python class. Only torch's own bindings translate it
/// otherwise.
template <class Step>
auto raising_torchs_errors(Step step) {
  try {
    return step();
  } catch (const c10::DistBackendError& error) {
    py::set_error(py::module_::import("torch.distributed").attr("DistBackendError"), error.what_without_backtrace());
    throw py::error_already_set();
  }
}

/// Creates a backend. `members` is empty for the default group. If `deferred`, the rendezvous waits until
/// `reconfigure`.
c10::intrusive_ptr<Adapter> create(const c10::intrusive_ptr<c10d::PrefixStore>& store, const std::vector<int>& members,
                                   int rank, int size, std::chrono::milliseconds timeout, std::string name,
                                   bool placement_invariant, bool deferred) {
  const Options options{.rank = rank,
                        .size = size,
                        .store = std::make_shared<PrefixedStore>(std::make_shared<TorchStore>(store), members),
                        .timeout = to_duration(timeout),
                        .name = std::move(name),
                        .placement_invariant = placement_invariant};
  const auto root_store = std::make_shared<TorchStore>(store->getUnderlyingNonPrefixStore());
  return raising_torchs_errors([&] {
    return c10::make_intrusive<Adapter>(deferred ? Adapter::CreationArgs{options, std::nullopt, root_store}
                                                 : Adapter::CreationArgs::meet(options, root_store));
  });
}

/// Creates the backend of a group whose `members` are ranks of `world`. It needs no store.
c10::intrusive_ptr<Adapter> create_within(const Adapter& world, const std::vector<int>& members,
                                          std::chrono::milliseconds timeout, std::string name,
                                          bool placement_invariant) {
  const GroupOptions options{std::move(name), to_duration(timeout), placement_invariant};
  return raising_torchs_errors([&] { return c10::make_intrusive<Adapter>(world.part(members, options)); });
}

}  // namespace

PYBIND11_MODULE(colligo_torch_adapter, module) {
  interpreter = {release_gil, reacquire_gil, interrupted, rethrow_interrupt, true};

  py::class_<Adapter, c10d::Backend, c10::intrusive_ptr<Adapter>>(module, "Backend")
      .def_property_readonly("_local_rank", [](const Adapter& adapter) { return adapter.local_rank(); })
      .def_property_readonly("_has_members", [](const Adapter& adapter) { return adapter.has_members(); })
      .def_property_readonly("_timeout", [](Adapter& adapter) { return adapter.getBackendOptions()->timeout; })
      .def("get_error", &Adapter::getError)  // Older versions of torch bind this only for NCCL.
      // With a `device_id`, torch calls this on the ranks that a new group leaves out. Colligo needs nothing from them.
      .def("perform_nocolor_split", [](const Adapter&, const py::object& /*device*/) {});

  module.def("create", create);
  module.def("create_within", create_within);
  // Takes the storage's address, because converting a tensor would need torch's Python headers and library.
  module.def("adopt", [](std::uintptr_t storage) {
    SharedAllocator::instance().adopt(*reinterpret_cast<c10::StorageImpl*>(storage));
  });
  module.def("override_route", [](const py::object& name) {
    overriding_route = name.is_none() ? std::nullopt : std::optional(backend_named(name.cast<std::string>()));
  });
  module.def("synchronize", [](int device, const py::function& of_device) {
    raising_torchs_errors([&] { synchronize(static_cast<c10::DeviceIndex>(device), [&] { of_device(); }); });
  });
  module.def("close_all", [](const std::string& abort_reason) {
    exiting = true;
    WorkQueue::close_all(abort_reason);
  });
}

}  // namespace colligo::adapter
