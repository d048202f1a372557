// Loads plugins, once each, from the folder `colligo` beside the library.
#pragma once

#include <atomic>
#include <mutex>
#include <string_view>

namespace colligo {

/// The plugin's one object. Throws InvalidArgument, with the reason, if it or its library cannot be loaded.
void* open_plugin(std::string_view name);

/// A failure is not remembered: the process may yet load the library, as `import torch` does.
template <class Interface>
class Plugin {
 public:
  Interface& load(std::string_view name) {
    if (Interface* known = loaded()) return *known;
    // The object is a static of the plugin's, whose constructor may throw. Under GCC 12's thread sanitizer a thread
    // that waits for such a constructor is then never woken, so threads wait here instead.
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
