// What every plugin needs: its entry point, and the vendor's library opened at run time.
#pragma once

#include <dlfcn.h>

#include <colligo/error.hpp>
#include <initializer_list>
#include <optional>
#include <string>
#include <type_traits>

/// Returns the plugin's one object, which lives as long as the process, or throws Error.
extern "C" COLLIGO_API void* COLLIGO_PLUGIN_ENTRY();

namespace colligo::plugin {

/// A shared library. It is never closed: drivers do not survive that.
class Library {
 public:
  /// Opens the first of `names` that the process has loaded already, or else the first that loads.
  Library(std::initializer_list<const char*> names) {
    std::string reason;
    for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
      for (const char* name : names) {
        handle_ = dlopen(name, RTLD_LAZY | RTLD_LOCAL | only_if_loaded);
        if (handle_ != nullptr) return;
        const char* error = dlerror();
        if (only_if_loaded == 0 && reason.empty()) reason = error;
      }
    }
    throw Error(reason);
  }

  /// Why the loader cannot find `name`, or nothing if it can. Runs none of the library's code.
  static std::optional<std::string> why_absent(const char* name) {
    dlerror();
    const char* error = dlopen(name, RTLD_LAZY | RTLD_NOLOAD) == nullptr ? dlerror() : nullptr;
    return error != nullptr ? std::optional<std::string>(error) : std::nullopt;
  }

  /// Null if the library and those that it needs have no such symbol.
  void* find(const char* symbol) const { return dlsym(handle_, symbol); }

  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(find(symbol));
    if (function == nullptr) throw Error(std::string("the library is too old: ") + dlerror());
  }

 private:
  void* handle_ = nullptr;
};

}  // namespace colligo::plugin

// A function table is a macro that applies its argument to each (member, symbol[, signature]). The same table declares
// the members and binds them, and tests/device/tables compares it with the vendor's header.
#define COLLIGO_DECLARE(member, symbol, ...) std::add_pointer_t<__VA_ARGS__> member = nullptr;
#define COLLIGO_BIND(member, symbol, ...) library.bind(this->member, #symbol);
