// The parts of `colligo._core`. The package's Python classes give them their signatures and documentation.
#pragma once

#include <colligo/store.hpp>
#include <memory>

#include "interpreter.hpp"

namespace colligo::python {

void bind_store(nb::module_& module);
void bind_group(nb::module_& module);

using PyStore = Handle<std::shared_ptr<Store>>;

/// Unwraps a `_core.Store`. Wraps any other object in a `Store` that calls its Python methods.
std::shared_ptr<Store> to_store(nb::handle store);

}  // namespace colligo::python
