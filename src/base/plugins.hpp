// Loads plugins, once each, from the folder `colligo` beside the library.
#pragma once

#include <atomic>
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
    // A plugin makes its object once, so threads that race here get the same one.
    auto* made = static_cast<Interface*>(open_plugin(name));
    object_.store(made, std::memory_order_release);
    return *made;
  }

  Interface* loaded() const { return object_.load(std::memory_order_acquire); }  // Pairs with the store in `load`.

 private:
  std::atomic<Interface*> object_ = nullptr;
};

}  // namespace colligo
