#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <colligo/group.hpp>
#include <limits>

#include "bindings.hpp"
#include "call.hpp"
#include "values.hpp"

namespace colligo::python {
namespace {

using PyGroup = Handle<Group>;

std::optional<Backend> backend_override;  // Guarded by the GIL.

struct PyWork {
  Handle<Work> work;
  std::optional<SharedObject> stream{};          // Keeps the stream alive, as `wait`, `test` and `then` use it.
  mutable std::shared_ptr<BufferViews> views{};  // Null if only the library knows when to release the arrays.
  bool may_be_abandoned = false;  // After a failure oneCCL may still use the arrays, and the library holds them.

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

enum class Mode : std::uint8_t { blocking, asynchronous };

/// Returns `convert()`. If that throws, makes a refused call and then rethrows. The refused call uses up a sequence
/// number, so that this rank's next collective cannot match the one that the other ranks are making now.
template <class Convert>
auto or_refuse(const Group& group, Kind kind, Mode mode, Convert convert) {
  std::exception_ptr error;
  Call refused{.kind = kind};
  try {
    return convert();
  } catch (const std::exception& caught) {
    error = std::current_exception();
    refused.refusal = caught.what();
  }
  try {
    without_gil([&] { mode == Mode::blocking ? group.run(refused) : void(group.start(refused)); });
  } catch (const InvalidArgument&) {  // Rethrow the original error instead, which may be a TypeError.
  }
  std::rethrow_exception(error);
}

/// Chooses a call's backend. Arrays whose stream is unknown must be staged, because a vendor's library only enqueues
/// its work, and their producer would not wait for it.
std::optional<Backend> backend_for(const BufferViews& views) {
  if (!views.unordered()) return backend_override;
  const Backend asked = backend_override.value_or(Backend::automatic);
  if (asked == Backend::nccl || asked == Backend::rccl || asked == Backend::ccl) {
    throw InvalidArgument("the backend \"" + std::string(name(asked)) +
                          "\" takes only device arrays of torch, CuPy and dpctl, whose streams are known");
  }
  return asked == Backend::automatic ? Backend::shm : asked;
}

template <Mode mode>
auto collective(const PyGroup& group, int kind, nb::handle output, nb::handle input, nb::handle op, nb::handle root,
                nb::handle timeout, nb::handle output_counts, nb::handle input_counts) {
  const Arguments arguments{static_cast<Kind>(kind), output, input, op, root, timeout, output_counts, input_counts};
  auto views = std::make_shared<BufferViews>();
  Call call = or_refuse(*group, arguments.kind, mode, [&] {
    Call made = make_call(arguments, *group, *views);
    made.backend = backend_for(*views);
    return made;
  });
  const auto stream = views->stream();
  call.owner = views;
  // Leave the release to `call.owner`, because a vendor's library may still be moving data after the call is complete.
  if (views->on_device()) views.reset();
  if constexpr (mode == Mode::blocking) {
    without_gil([&] { group->run(call); });
    if (views) views->end();
  } else {
    return without_gil([&] { return PyWork{Handle(group->start(std::move(call))), stream, std::move(views), true}; });
  }
}

template <Mode mode>
auto all_reduce_coalesced(const PyGroup& group, nb::handle arrays, nb::handle op, nb::handle timeout) {
  auto views = std::make_shared<BufferViews>();
  auto calls = or_refuse(*group, Kind::all_reduce, mode, [&] { return make_all_reduces(arrays, op, timeout, *views); });
  for (Call& call : calls) {
    call.backend = backend_override;
    call.owner = views;
  }
  if constexpr (mode == Mode::blocking) {
    without_gil([&] { group->run_coalesced(calls); });
    views->end();
  } else {
    return without_gil([&] { return PyWork{Handle(group->start_coalesced(std::move(calls))), {}, std::move(views)}; });
  }
}

/// Converts the arguments of a send or recv, and passes them to `method`.
template <auto method, Access access>
auto message(const PyGroup& group, nb::handle data, nb::handle peer, nb::handle tag, nb::handle timeout) {
  using Limits = std::numeric_limits<std::int64_t>;
  constexpr bool receives = access == Access::write;
  auto views = std::make_shared<BufferViews>();
  const Buffer buffer = views->borrow(data, access, "data");
  const int rank = receives && peer.is_none() ? any_source : to_int(peer, receives ? "source" : "destination", 0);
  // The two ends of a message need not agree on its route, so an array whose stream is unknown can always be staged.
  const MessageOptions options{.tag = to_integer(tag, "tag", any_tag + 1, Limits::max()),
                               .timeout = to_timeout(timeout),
                               .owner = views,
                               .backend = views->unordered() ? Backend::shm : backend_override};
  const auto call = [&] { return std::invoke(method, *group, buffer, rank, options); };
  if constexpr (std::is_same_v<decltype(call()), Work>) {
    return without_gil([&] { return PyWork{Handle(call()), views->stream(), views}; });
  } else if constexpr (receives) {
    const Received received = without_gil(call);
    views->end();
    return std::pair(received.source, received.bytes);
  } else {
    without_gil(call);
    views->end();
  }
}

std::optional<PyGroup> split(const PyGroup& group, nb::handle colour, nb::handle key) {
  const auto numbers = or_refuse(*group, Kind::barrier, Mode::blocking, [&] {
    return std::pair(colour.is_none() ? -1 : to_int(colour, "colour"), to_int(key, "key"));
  });
  return without_gil([&] { return std::optional<PyGroup>(group->split(numbers.first, numbers.second)); });
}

std::optional<PyGroup> regrow(const PyGroup& group, nb::handle patience) {
  const Duration limit =
      or_refuse(*group, Kind::barrier, Mode::blocking, [&] { return to_duration(patience, "patience"); });
  return without_gil([&] { return std::optional<PyGroup>(group->regrow(limit)); });
}

nb::ndarray<nb::numpy, std::uint8_t> allocate(const PyGroup& group, std::size_t size) {
  using Bytes = Array<std::uint8_t>;
  auto bytes = std::make_unique<Bytes>(group->allocate<std::uint8_t>(size));
  const nb::capsule owner(bytes.get(), [](void* held) noexcept { delete static_cast<Bytes*>(held); });
  const Bytes& owned = *bytes.release();
  return {owned.data(), {owned.size()}, owner};
}

PyGroup init_group(std::optional<int> rank, std::optional<int> size, std::string address, std::optional<int> port,
                   nb::handle store, nb::handle timeout, std::string name, const std::string& backend,
                   bool placement_invariant) {
  const Options options{.rank = rank,
                        .size = size,
                        .address = std::move(address),
                        .port = port,
                        .store = store.is_none() ? nullptr : to_store(store),
                        .timeout = to_timeout(timeout),
                        .name = std::move(name),
                        .backend = backend_named(backend),
                        .placement_invariant = placement_invariant,
                        .interrupted = interrupted};
  return without_gil([&] { return PyGroup(init(options)); });
}

void raise_if(const std::exception_ptr& error) {
  if (error) std::rethrow_exception(error);
}

}  // namespace

void bind_group(nb::module_& module) {
  const auto any = nb::arg().none();

  nb::class_<PreparedReduction>(module, "Reduction")
      .def("__init__",
           [](PreparedReduction* self, double factor) { new (self) PreparedReduction{Reduction::premul_sum(factor)}; })
      .def("__init__",
           [](PreparedReduction* self, nb::handle combine, std::size_t size, std::string dtype, std::string name) {
             new (self) PreparedReduction(PreparedReduction::custom(combine, size, std::move(dtype), std::move(name)));
           });

  nb::class_<PyWork>(module, "Work")
      .def("wait", &PyWork::wait, any)
      .def("test", &PyWork::test)
      .def("then", &PyWork::then)
      .def("check", [](const PyWork& self) { raise_if(self.work->error()); })
      .def("received", [](const PyWork& self) {
        const Received received = without_gil([&] { return self.work->received(); });
        self.test();
        return std::pair(received.source, received.bytes);
      });

  nb::class_<PyGroup>(module, "Group")
      .def("run", collective<Mode::blocking>, any, any, any, any, any, any, any, any)
      .def("start", collective<Mode::asynchronous>, any, any, any, any, any, any, any, any)
      .def("all_reduce_coalesced", all_reduce_coalesced<Mode::blocking>, any, any, any)
      .def("all_reduce_coalesced_async", all_reduce_coalesced<Mode::asynchronous>, any, any, any)
      .def("send", message<&Group::send, Access::read>, any, any, any, any)
      .def("send_async", message<&Group::send_async, Access::read>, any, any, any, any)
      .def("recv", message<&Group::recv, Access::write>, any, any, any, any)
      .def("recv_async", message<&Group::recv_async, Access::write>, any, any, any, any)
      .def("allocate", allocate)
      .def("split", split, any, any)
      .def("subgroup",
           [](const PyGroup& self, const std::vector<int>& ranks) {
             return without_gil([&] { return PyGroup(self->subgroup(ranks)); });
           })
      .def("shrink", [](const PyGroup& self) { return without_gil([&] { return PyGroup(self->shrink()); }); })
      .def("regrow", regrow, any)
      .def("shutdown", [](const PyGroup& self) { without_gil([&] { self->shutdown(); }); })
      .def("abort", [](const PyGroup& self, const std::string& reason) { without_gil([&] { self->abort(reason); }); })
      .def("check", [](const PyGroup& self) { raise_if(self->error()); })
      .def_prop_ro("rank", [](const PyGroup& self) { return self->rank(); })
      .def_prop_ro("size", [](const PyGroup& self) { return self->size(); })
      .def_prop_ro("members", [](const PyGroup& self) { return self->members(); })
      .def_prop_ro("completed_calls", [](const PyGroup& self) { return self->completed_calls(); })
      .def_prop_ro("newcomers", [](const PyGroup& self) { return self->newcomers(); })
      .def_prop_ro("local_rank", [](const PyGroup& self) { return self->local_rank(); })
      .def_prop_ro("on_one_host", [](const PyGroup& self) { return self->on_one_host(); })
      .def_prop_ro("name", [](const PyGroup& self) { return self->name(); })
      .def_prop_ro("store", [](const PyGroup& self) { return PyStore(self->store()); });

  module.def("init", init_group, any, any, any, any, any, any, any, any, any);
  module.def(
      "override_backend",
      [](const std::optional<std::string>& name) {
        backend_override = name ? std::optional(backend_named(*name)) : std::nullopt;
      },
      any);
}

}  // namespace colligo::python
