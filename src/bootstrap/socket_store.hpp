// Stores that one process holds in memory and others reach through a socket.
#pragma once

#include <colligo/store.hpp>
#include <functional>
#include <memory>

#include "bootstrap/store_address.hpp"

namespace colligo::bootstrap {

/// A store for this process alone.
std::shared_ptr<Store> private_store();

/// Serves a store on `listener`, and on `unix_listener` if there is one. If `ranks` is positive, stops listening once
/// ranks 1 to `ranks - 1` have connected.
std::shared_ptr<Store> serve(const StoreAddress& store_address, Descriptor listener, int ranks,
                             Descriptor unix_listener = {});

/// Serves the store of a `colligo run` on one host: on a free port of loopback, and at `launchers_unix_socket`.
std::shared_ptr<Store> serve_local_job(const std::string& token);

/// Connects, as `rank` or with -1 as no rank, to a server that is known to have started. Throws PeerLost if it is gone.
std::shared_ptr<Store> join(const StoreAddress& store_address, int rank, Duration timeout,
                            const std::function<bool()>& interrupted);

/// Connects to a server that may not have started yet, and retries until `timeout`.
std::shared_ptr<Store> wait_for(const StoreAddress& store_address, int rank, Duration timeout,
                                const std::function<bool()>& interrupted);

/// Returns the store for one init: rank 0 serves it, and the other ranks connect. A duplicate rank 0 connects to the
/// first.
std::shared_ptr<Store> meet(const StoreAddress& store_address, int rank, int size, Duration timeout,
                            const std::function<bool()>& interrupted);

}  // namespace colligo::bootstrap
