#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <colligo/group.hpp>
#include <colligo/scan.hpp>
#include <functional>

#include "bindings.hpp"
#include "call.hpp"
#include "values.hpp"
#include "work.hpp"

namespace colligo::python {
namespace {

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

/// Whether a group or an override has asked for oneCCL, which may go on using host arrays after a call has failed.
/// Guarded by the GIL.
bool may_use_ccl = false;

Backend ask_for_backend(const std::string& text) {
  const Backend backend = backend_named(text);
  may_use_ccl = may_use_ccl || backend == Backend::ccl;
  return backend;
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

/// Copies a collective's strided inputs when its turn comes, because the group's earlier collectives may write them.
void pack_in_turn(const Group& group, const std::shared_ptr<BufferViews>& views) {
  if (!views->strided()) return;
  std::ignore = group.error();  // Throws in a forked child.
  group.enqueue([views] { views->pack(); }, true);
}

/// Makes a blocking collective by `run(owner)`.
template <class Run>
void run_collective(const Group& group, BufferViews& views, Run run) {
  if (!views.on_device() && !views.strided() && !may_use_ccl) {
    without_gil([&] { run(nullptr); });
    return views.end();
  }
  const auto owner = std::make_shared<BufferViews>(std::move(views));
  without_gil([&] {
    pack_in_turn(group, owner);
    run(owner);
    owner->unpack();
  });
  // Leave the release to the library, because a vendor's library may still be moving data after the call is complete.
  if (!owner->on_device()) owner->end();
}

/// Starts a collective by `start(owner)`.
template <class Start>
PyWork start_collective(const Group& group, BufferViews& views, Start start) {
  const auto owner = std::make_shared<BufferViews>(std::move(views));
  Work transfer;
  Handle<Work> work = without_gil([&] {
    pack_in_turn(group, owner);
    const Work started = start(owner);
    if (!owner->strided()) return Handle(started);
    transfer = started;
    // The callback holds the call's place, so the group's later collectives see the result.
    return Handle(started.then([owner] { owner->unpack(); }));
  });
  owner->begin(*work);
  return {std::move(work), owner->stream(), owner->on_device() ? nullptr : owner, true, std::move(transfer)};
}

template <Mode mode>
auto collective(const PyGroup& group, int kind, nb::handle output, nb::handle input, nb::handle op, nb::handle root,
                nb::handle timeout, nb::handle output_counts, nb::handle input_counts) {
  const Arguments arguments{static_cast<Kind>(kind), output, input, op, root, timeout, output_counts, input_counts};
  BufferViews views(&group);
  Call call = or_refuse(*group, arguments.kind, mode, [&] {
    Call made = make_call(arguments, *group, views);
    made.backend = backend_for(views);
    return made;
  });
  if constexpr (mode == Mode::blocking) {
    run_collective(*group, views, [&](std::shared_ptr<const void> owner) {
      call.owner = std::move(owner);
      group->run(call);
    });
  } else {
    return start_collective(*group, views, [&](std::shared_ptr<const void> owner) {
      call.owner = std::move(owner);
      return group->start(std::move(call));
    });
  }
}

/// Returns false, and makes no call, for a scalar without `out`.
bool all_reduce(const PyGroup& group, nb::handle data, nb::handle op, nb::handle out, nb::handle timeout) {
  if (out.is_none() && is_scalar(data)) return false;
  const nb::handle none = Py_None;
  collective<Mode::blocking>(group, static_cast<int>(Kind::all_reduce), out, data, op, none, timeout, none, none);
  return true;
}

/// A blocking one returns false, and makes no call, for a scalar without `out`.
template <Mode mode>
auto scan(const PyGroup& group, nb::handle data, nb::handle op, nb::handle out, bool exclusive, nb::handle timeout) {
  if constexpr (mode == Mode::blocking) {
    if (out.is_none() && is_scalar(data)) return false;
  }
  BufferViews views(&group);
  const Call call = or_refuse(*group, Kind::all_reduce, mode, [&] { return make_scan(data, op, out, timeout, views); });
  ScanOptions options{exclusive, call.timeout, backend_override};
  if constexpr (mode == Mode::blocking) {
    run_collective(*group, views, [&](const std::shared_ptr<const void>&) {
      colligo::scan(*group, call.output.flat, call.input.flat, call.reduction, options);
    });
    return true;
  } else {
    return start_collective(*group, views, [&](std::shared_ptr<const void> owner) {
      options.owner = std::move(owner);
      return scan_async(*group, call.output.flat, call.input.flat, call.reduction, std::move(options));
    });
  }
}

template <Mode mode>
auto all_reduce_coalesced(const PyGroup& group, nb::handle arrays, nb::handle op, nb::handle timeout) {
  BufferViews views(&group);
  auto calls = or_refuse(*group, Kind::all_reduce, mode, [&] { return make_all_reduces(arrays, op, timeout, views); });
  for (Call& call : calls) call.backend = backend_override;
  if constexpr (mode == Mode::blocking) {
    run_collective(*group, views, [&](const std::shared_ptr<const void>&) { group->run_coalesced(calls); });
  } else {
    return start_collective(*group, views, [&](const std::shared_ptr<const void>& owner) {
      for (Call& call : calls) call.owner = owner;
      return group->start_coalesced(std::move(calls));
    });
  }
}

/// A collective that ORs the ranks' `numbers`. It matches only an exchange of the same `name`.
std::vector<std::int64_t> exchange(const PyGroup& group, std::string name, std::vector<std::int64_t> numbers,
                                   nb::handle timeout) {
  const auto limit = or_refuse(*group, Kind::all_reduce, Mode::blocking, [&] { return to_timeout(timeout); });
  const Reduction merge = Reduction::custom<std::int64_t>(std::bit_or(), std::move(name));
  const Call call{Kind::all_reduce, numbers, numbers, merge, 0, limit, backend_override};
  without_gil([&] { group->run(call); });
  return numbers;
}

using PyWorks = std::vector<const PyWork*>;

std::vector<Work> handles_of(const PyWorks& works) {
  std::vector<Work> handles;
  handles.reserve(works.size());
  for (const PyWork* work : works) handles.push_back(*work->work);
  return handles;
}

std::size_t wait_for_any(const PyWorks& works) {
  const std::size_t first = without_gil([&] { return wait_any(handles_of(works)); });
  works[first]->test();  // Releases its arrays.
  return first;
}

void wait_for_all(const PyWorks& works) {
  const auto release_arrays = [&] { std::ranges::for_each(works, &PyWork::test); };
  try {
    without_gil([&] {
      std::ranges::for_each(works, &PyWork::wait_for_transfer);
      wait_all(handles_of(works));
    });
  } catch (const Error&) {
    release_arrays();
    throw;
  }
  release_arrays();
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
                        .backend = ask_for_backend(backend),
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
        const Received received = without_gil([&] {
          self.wait_for_transfer();
          return self.work->received();
        });
        self.test();
        return to_python(received);
      });
  module.def("wait_any", wait_for_any);
  module.def("wait_all", wait_for_all);

  nb::class_<PyGroup> group(module, "Group");
  bind_messages(module, group);
  group.def("run", collective<Mode::blocking>, any, any, any, any, any, any, any, any)
      .def("start", collective<Mode::asynchronous>, any, any, any, any, any, any, any, any)
      .def("all_reduce_coalesced", all_reduce_coalesced<Mode::blocking>, any, any, any)
      .def("all_reduce_coalesced_async", all_reduce_coalesced<Mode::asynchronous>, any, any, any)
      .def("all_reduce", all_reduce, any, any, any, any)
      .def("scan", scan<Mode::blocking>, any, any, any, any, any)
      .def("scan_async", scan<Mode::asynchronous>, any, any, any, any, any)
      .def("exchange", exchange, any, any, any)
      .def("refuse",
           [](const PyGroup& self, std::string reason) {
             without_gil([&] { self->run({.kind = Kind::all_reduce, .refusal = std::move(reason)}); });
           })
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
        backend_override = name ? std::optional(ask_for_backend(*name)) : std::nullopt;
      },
      any);
}

}  // namespace colligo::python
