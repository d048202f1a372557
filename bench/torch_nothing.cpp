// A backend whose calls return at once. What it costs is torch's own share of every call.
#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace {

using Handle = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<at::Tensor>;
using Splits = std::vector<std::int64_t>;

struct Done : c10d::Work {
  bool wait(std::chrono::milliseconds) override { return true; }
};

struct Nothing : c10d::Backend {
  using Backend::Backend;

  const std::string getBackendName() const override { return "nothing"; }  // NOLINT(readability-const-return-type)

  Handle allreduce(Tensors&, const c10d::AllreduceOptions&) override { return done(); }
  Handle broadcast(Tensors&, const c10d::BroadcastOptions&) override { return done(); }
  Handle _allgather_base(at::Tensor&, at::Tensor&, const c10d::AllgatherOptions&) override { return done(); }
  Handle _reduce_scatter_base(at::Tensor&, at::Tensor&, const c10d::ReduceScatterOptions&) override { return done(); }
  Handle alltoall_base(at::Tensor&, at::Tensor&, Splits&, Splits&, const c10d::AllToAllOptions&) override {
    return done();
  }

  static Handle done() { return c10::make_intrusive<Done>(); }
};

}  // namespace

PYBIND11_MODULE(torch_nothing, module) {
  const pybind11::class_<Nothing, c10d::Backend, c10::intrusive_ptr<Nothing>> type(module, "Nothing");
  module.def("create", [](const pybind11::object& /*store*/, int rank, int size, const pybind11::object& /*timeout*/) {
    return c10::make_intrusive<Nothing>(rank, size);
  });
}
