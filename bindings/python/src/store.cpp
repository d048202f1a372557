#include <nanobind/stl/string.h>

#include <chrono>
#include <cstdint>
#include <limits>

#include "bindings.hpp"
#include "values.hpp"

namespace colligo::python {
namespace {

nb::bytes to_bytes(const std::string& value) { return nb::bytes(value.data(), value.size()); }

std::int64_t to_int64(nb::handle value, const char* argument) {
  using Limits = std::numeric_limits<std::int64_t>;
  return to_integer(value, argument, Limits::min(), Limits::max());
}

/// A subclass of `colligo.Store`, as the library sees it.
class StoreInPython : public Store {
 public:
  explicit StoreInPython(nb::handle store) : store_(store) {}

  void set(const std::string& key, const std::string& value, Duration timeout) override {
    use([&](nb::handle store) { store.attr("set")(key, to_bytes(value), seconds(timeout)); });
  }

  std::string get(const std::string& key, Duration timeout) override {
    std::string value;
    use([&](nb::handle store) {
      value = to_string(store.attr("get")(key, seconds(timeout)), "what Store.get returns");
    });
    return value;
  }

  std::int64_t add(const std::string& key, std::int64_t amount, Duration timeout) override {
    std::int64_t sum = 0;
    use([&](nb::handle store) {
      sum = to_int64(store.attr("add")(key, amount, seconds(timeout)), "what Store.add returns");
    });
    return sum;
  }

  bool wait(const std::string& key, Duration timeout) override {
    bool is_set = false;
    use([&](nb::handle store) { is_set = static_cast<bool>(nb::bool_(store.attr("wait")(key, seconds(timeout)))); });
    return is_set;
  }

  std::string address() const override {
    std::string text;
    use([&](nb::handle store) { text = to_string(store.attr("address"), "Store.address"); });
    return text;
  }

 private:
  /// Converts `timeout` to seconds, capped at what Python's `threading` accepts.
  static double seconds(Duration timeout) { return std::min(std::chrono::duration<double>(timeout).count(), 1e9); }

  void use(const std::function<void(nb::handle)>& body) const {
    with_gil([&] {
      try {
        body(*store_);
      } catch (const nb::python_error& error) {
        if (error.matches(PyExc_TimeoutError)) throw Timeout(nb::str(error.value()).c_str());
        throw;
      }
    });
  }

  SharedObject store_;
};

/// Calls one of the store's methods, all of which take a key first and a timeout last.
template <class Method, class... Between>
auto call(const PyStore& store, Method method, nb::handle key, nb::handle timeout, const Between&... between) {
  const std::string text = to_string(key, "key");
  const Duration duration = to_duration(timeout);
  return without_gil([&] { return std::invoke(method, **store, text, between..., duration); });
}

}  // namespace

std::shared_ptr<Store> to_store(nb::handle store) {
  if (nb::isinstance<PyStore>(store)) return *nb::cast<const PyStore&>(store);
  return std::make_shared<StoreInPython>(store);
}

void bind_store(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<PyStore>(module, "Store")
      .def(
          "set",
          [](const PyStore& self, nb::handle key, nb::handle value, nb::handle timeout) {
            call(self, &Store::set, key, timeout, to_string(value, "value"));
          },
          any, any, any)
      .def(
          "get",
          [](const PyStore& self, nb::handle key, nb::handle timeout) {
            return to_bytes(call(self, &Store::get, key, timeout));
          },
          any, any)
      .def(
          "add",
          [](const PyStore& self, nb::handle key, nb::handle amount, nb::handle timeout) {
            return call(self, &Store::add, key, timeout, to_int64(amount, "amount"));
          },
          any, any, any)
      .def(
          "wait",
          [](const PyStore& self, nb::handle key, nb::handle timeout) {
            return call(self, &Store::wait, key, timeout);
          },
          any, any)
      .def_prop_ro("address", [](const PyStore& self) { return (*self)->address(); });

  module.def("tcp_store", [](std::string address, int port, bool serve, std::string token, nb::handle timeout) {
    const TcpStoreOptions options{std::move(address), port, serve, std::move(token), to_duration(timeout)};
    return without_gil([&] { return PyStore(tcp_store(options)); });
  });
  module.def("file_store", [](nb::handle path) {
    const std::string text = to_string(path, "path");
    return without_gil([&] { return PyStore(file_store(text)); });
  });
}

}  // namespace colligo::python
