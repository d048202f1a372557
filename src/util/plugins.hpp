// Loads plugins, once each, from the folder `colligo` beside the library.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <string_view>

namespace colligo {

/// Where the file `name` would be in the plugins' folder.
std::string plugin_path(std::string_view name);

/// Loads the plugin `name`, and returns the one object that it exports. Throws InvalidArgument, with the reason, if the
/// plugin or a library that it needs cannot be loaded.
void* open_plugin(std::string_view name);

/// Loads a plugin on first use and caches its object. A failed load is retried on the next call, because the process
/// may have loaded the missing library by then, as `import torch` does.
template <class Interface>
class Plugin {
 public:
  Interface& load(std::string_view name) {
    if (Interface* known = loaded()) return *known;
    // Lets one thread at a time into the plugin. Its object is a static whose constructor may throw, and under GCC 12's
    // thread sanitizer a thread that waits for such a constructor is never woken.
    const std::lock_guard lock(loading_);
    auto* made = static_cast<Interface*>(open_plugin(name));
    object_.store(made, std::memory_order_release);
    return *made;
  }

  Interface* loaded() const { return object_.load(std::memory_order_acquire); }  // Pairs with the store in `load`.

 private:
  std::mutex loading_;
  std::atomic<Interface*> object_ = nullptr;
};

}  // namespace colligo
