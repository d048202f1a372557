// Sends, receives and probes.
#include <limits>

#include "values.hpp"
#include "work.hpp"

namespace colligo::python {
namespace {

/// `colligo.NO_RANK`. Chosen so that an off-by-one error in a rank does not produce it.
constexpr int no_rank = std::numeric_limits<int>::min();
constexpr Received nothing{.source = no_rank};

int to_peer(nb::handle peer, const char* argument) {
  const int rank = to_int(peer, argument);
  return rank >= 0 || rank == no_rank ? rank : to_int(peer, argument, 0);
}

int to_source(nb::handle source) { return source.is_none() ? any_source : to_peer(source, "source"); }

/// The options of a call on `views`, without an owner. If `access` is not `read`, a tag of None means any.
MessageOptions to_options(nb::handle tag, nb::handle timeout, const BufferViews& views, Access access) {
  // The two ends of a message need not agree on its route, so an array whose stream is unknown can always be staged.
  return {.tag = access != Access::read && tag.is_none() ? any_tag : to_integer(tag, "tag", any_tag + 1, INT64_MAX),
          .timeout = to_timeout(timeout),
          .backend = views.unordered() ? Backend::shm : backend_override};
}

/// Makes a blocking call by `run()`, which uses `options` and returns what it has received.
template <class Run>
Received run_message(BufferViews& views, MessageOptions& options, Run run) {
  // Only a device's memory may still be in use after the call has failed.
  const auto owner = views.on_device() ? std::make_shared<BufferViews>(std::move(views)) : nullptr;
  BufferViews& held = owner ? *owner : views;  // NOLINT(bugprone-use-after-move): only if it has not been moved
  options.owner = owner;
  const Received received = without_gil([&] {
    if (held.strided()) held.pack();
    const Received result = run();
    if (held.strided()) held.unpack(result.bytes);
    return result;
  });
  held.end();
  return received;
}

/// Either peer may be `no_rank`, and its array is then ignored. `access` is `read` if the tag is also that of a send.
Received transfer(const Group& group, nb::handle output, int source, nb::handle input, int destination, nb::handle tag,
                  nb::handle timeout, Access access) {
  const bool receives = source != no_rank;
  const bool sends = destination != no_rank;
  const bool one_array = output.is(input);
  BufferViews views(nullptr);
  const Buffer into = receives ? views.borrow(output, Access::write, one_array ? "data" : "output") : Buffer();
  const Buffer from = sends ? views.borrow(input, Access::read, one_array ? "data" : "input") : Buffer();
  MessageOptions options = to_options(tag, timeout, views, access);
  return run_message(views, options, [&] {
    if (receives)
      return sends ? group.sendrecv(from, destination, into, source, options) : group.recv(into, source, options);
    if (sends) group.send(from, destination, options);
    return nothing;
  });
}

void send(const PyGroup& group, nb::handle data, nb::handle destination, nb::handle tag, nb::handle timeout) {
  transfer(*group, data, no_rank, data, to_peer(destination, "destination"), tag, timeout, Access::read);
}

nb::object recv(const PyGroup& group, nb::handle data, nb::handle source, nb::handle tag, nb::handle timeout) {
  return to_python(transfer(*group, data, to_source(source), data, no_rank, tag, timeout, Access::write));
}

nb::object sendrecv(const PyGroup& group, nb::handle output, nb::handle source, nb::handle input,
                    nb::handle destination, nb::handle tag, nb::handle timeout) {
  const int from = to_source(source);
  return to_python(
      transfer(*group, output, from, input, to_peer(destination, "destination"), tag, timeout, Access::read));
}

/// Starts a send if `access` is `read`, and otherwise a recv.
template <Access access>
PyWork start(const PyGroup& group, nb::handle data, nb::handle peer, nb::handle tag, nb::handle timeout) {
  const int rank = access == Access::read ? to_peer(peer, "destination") : to_source(peer);
  const auto views = std::make_shared<BufferViews>(nullptr);
  const Buffer buffer = rank != no_rank ? views->borrow(data, access, "data") : Buffer();
  MessageOptions options = to_options(tag, timeout, *views, access);
  if (rank == no_rank) return {Handle(Work())};
  options.owner = views;
  Work unfinished;
  Handle<Work> work = without_gil([&] {
    views->pack();
    if (access == Access::read) return Handle(group->send_async(buffer, rank, std::move(options)));
    const Work started = group->recv_async(buffer, rank, std::move(options));
    if (!views->strided()) return Handle(started);
    unfinished = started;
    return Handle(started.then_unordered([views](const Work& done) { views->unpack(done.received().bytes); }));
  });
  views->begin(*work);
  return {std::move(work), views->stream(), views, false, std::move(unfinished)};
}

nb::object probe(const PyGroup& group, nb::handle source, nb::handle tag, nb::handle timeout) {
  const int rank = to_source(source);
  const MessageOptions options = to_options(tag, timeout, BufferViews(nullptr), Access::write);
  return to_python(rank == no_rank ? nothing : without_gil([&] { return group->probe(rank, options); }));
}

nb::object try_probe(const PyGroup& group, nb::handle source, nb::handle tag) {
  const int rank = to_source(source);
  const MessageOptions options = to_options(tag, nb::none(), BufferViews(nullptr), Access::write);
  const auto found = rank == no_rank ? nothing : without_gil([&] { return group->try_probe(rank, options); });
  return found ? to_python(*found) : nb::none();
}

/// Skips the class's `__new__`, which is slow, and its `__setattr__`, which refuses.
nb::object make_received(const Received& received) {
  static PyObject* type = nullptr;  // Guarded by the GIL, and kept for ever.
  if (type == nullptr) type = nb::object(nb::module_::import_("colligo._work").attr("Received")).release().ptr();
  const int source = received.source == any_source ? no_rank : received.source;  // The call received nothing.
  const nb::tuple arguments = nb::make_tuple(nb::make_tuple(source, received.bytes));
  nb::object result = nb::steal(PyTuple_Type.tp_new(reinterpret_cast<PyTypeObject*>(type), arguments.ptr(), nullptr));
  const auto set_tag = [&] {
    return PyObject_GenericSetAttr(result.ptr(), nb::str("tag").ptr(), nb::int_(received.tag).ptr());
  };
  if (!result || (received.tag != 0 && set_tag() != 0)) throw nb::python_error();
  return result;
}

}  // namespace

nb::object to_python(const Received& received) {
  // Making one takes longer than a short recv. They are immutable, so the last is kept, under the GIL, and used again.
  static PyObject* last = nullptr;
  static Received last_value;
  if (last == nullptr || received.source != last_value.source || received.bytes != last_value.bytes ||
      received.tag != last_value.tag) {
    nb::object made = make_received(received);
    last_value = received;
    Py_XDECREF(std::exchange(last, nb::object(made).release().ptr()));
    return made;
  }
  return nb::borrow(last);
}

void bind_messages(nb::module_& module, nb::class_<PyGroup>& group) {
  const auto any = nb::arg().none();
  module.attr("NO_RANK") = no_rank;
  group.def("send", send, any, any, any, any)
      .def("send_async", start<Access::read>, any, any, any, any)
      .def("recv", recv, any, any, any, any)
      .def("recv_async", start<Access::write>, any, any, any, any)
      .def("sendrecv", sendrecv, any, any, any, any, any, any)
      .def("probe", probe, any, any, any)
      .def("try_probe", try_probe, any, any);
}

}  // namespace colligo::python
