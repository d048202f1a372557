// Stores that one process holds in memory and others reach through a socket.
#pragma once

#include <colligo/store.hpp>
#include <functional>
#include <memory>

#include "bootstrap/store_address.hpp"

namespace colligo::bootstrap {

/// A store for this process alone.
std::shared_ptr<Store> private_store();

/// Serves on `listener`. If `ranks` is positive, it is closed once ranks 1 to `ranks - 1` have come.
std::shared_ptr<Store> serve(const StoreAddress& store_address, Descriptor listener, int ranks);

/// Connects to a server that is known to have been listening, and claims `rank` unless that is -1.
std::shared_ptr<Store> join(const StoreAddress& store_address, int rank, Duration timeout,
                            const std::function<bool()>& interrupted);

/// Connects to a server that may be yet to start.
std::shared_ptr<Store> wait_for(const StoreAddress& store_address, int rank, Duration timeout,
                                const std::function<bool()>& interrupted);

/// The store of one init, which rank 0 serves and the others wait for. A second rank 0 joins the first.
std::shared_ptr<Store> meet(const StoreAddress& store_address, int rank, int size, Duration timeout,
                            const std::function<bool()>& interrupted);

}  // namespace colligo::bootstrap
