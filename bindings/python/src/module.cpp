#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <colligo/call.hpp>
#include <colligo/device.hpp>
#include <colligo/program.hpp>
#include <colligo/threads.hpp>

#include "bindings.hpp"
#include "values.hpp"

namespace colligo::python {
namespace {

const char* class_name(const Error& error) {
  if (dynamic_cast<const WrongType*>(&error) != nullptr) return "WrongType";
  if (dynamic_cast<const InvalidArgument*>(&error) != nullptr) return "InvalidArgument";
  if (dynamic_cast<const Mismatch*>(&error) != nullptr) return "Mismatch";
  if (dynamic_cast<const Unresponsive*>(&error) != nullptr) return "Unresponsive";
  if (dynamic_cast<const PeerLost*>(&error) != nullptr) return "PeerLost";
  if (dynamic_cast<const Timeout*>(&error) != nullptr) return "Timeout";
  if (dynamic_cast<const Aborted*>(&error) != nullptr) return "Aborted";
  return "Error";
}

void translate(const std::exception_ptr& thrown, void* errors) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Raised& raised) {
    raised.restore();
  } catch (const Error& error) {
    // A message may quote another rank's text, which need not be UTF-8.
    const nb::object message = nb::bytes(error.what()).attr("decode")("utf-8", "backslashreplace");
    const nb::object type = nb::handle(static_cast<PyObject*>(errors)).attr(class_name(error));
    PyErr_SetObject(type.ptr(), type(message, error.culprits()).ptr());
  }
}

void bind_devices(nb::module_& module) {
  module.def("available_backends", [] {
    std::vector<std::string_view> names;
    for (const Backend backend : without_gil(available_backends)) names.push_back(name(backend));
    return names;
  });
  module.def("check_backend", [](std::string_view wanted) { without_gil([&] { backend_named(wanted); }); });
  module.def("device_count", [](std::string_view wanted) {
    for (const DeviceType type : {DeviceType::cuda, DeviceType::hip, DeviceType::xpu}) {
      if (name(type) == wanted) return without_gil([&] { return device_count(type); });
    }
    return 0;
  });
}

}  // namespace
}  // namespace colligo::python

NB_MODULE(_core, module) {
  using namespace colligo;
  using namespace colligo::python;

  nb::set_leak_warnings(false);  // What is in flight at exit is left alive on purpose.
  nb::register_exception_translator(translate, nb::module_::import_("colligo._errors").release().ptr());

  set_thread_lister(python_threads);

  module.attr("version") = version();
  for (int kind = 0; kind <= static_cast<int>(Kind::all_to_all); ++kind) {
    module.attr(nb::cast(name(static_cast<Kind>(kind))).attr("upper")()) = kind;
  }
  module.def("prepare_for_exit", prepare_for_exit);
  module.def("set_program", [](const nb::bytes& script, const nb::bytes& source) {
    set_program({script.c_str(), script.size()}, {source.c_str(), source.size()});
  });
  bind_devices(module);
  bind_store(module);
  bind_group(module);
}
