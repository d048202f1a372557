// Stores that one process holds in memory and others reach through a socket.
#pragma once

#include <colligo/store.hpp>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "rendezvous/endpoint.hpp"

namespace colligo::rendezvous {

/// Where a store is served, and what it asks of clients.
struct Venue {
  std::vector<Endpoint> endpoints;
  std::string name;  ///< What errors call it, such as "the store at node7:29500".
  std::string token;
};

/// Throws InvalidArgument for an address that does not resolve or a port out of range. Only `serving` allows port 0.
Venue tcp_venue(const std::string& address, int port, std::string token, bool serving = false);

/// Where `colligo run` serves, given the value of COLLIGO_STORE.
Venue launchers_venue(const std::string& address, const std::string& token);

/// A store for this process alone.
std::shared_ptr<Store> private_store();

/// Connects to a server that is known to have been listening.
std::shared_ptr<Store> join(const Venue& venue, Duration timeout, const std::function<bool()>& interrupted);

/// The store of one init, which rank 0 serves and the others wait for. A second rank 0 joins the first.
std::shared_ptr<Store> meet(const Venue& venue, int rank, int size, Duration timeout,
                            const std::function<bool()>& interrupted);

}  // namespace colligo::rendezvous
