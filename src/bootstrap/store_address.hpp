// Where a store is served, and what it asks of clients.
#pragma once

#include <string>
#include <vector>

#include "control/endpoint.hpp"
#include "control/handshake.hpp"

namespace colligo::bootstrap {

/// Has either `endpoints`, or `hosts` and `ports`.
struct StoreAddress {
  std::vector<control::Endpoint> endpoints;
  std::string name;  ///< What errors call it, such as "the store at node7:29500".
  std::string token;
  /// Tells the store from whatever else is found while trying addresses. Empty where the user chose the place.
  std::string job{};
  std::vector<std::string> hosts{};  ///< Names and addresses of the server's host. It listens on all of its interfaces,
  std::vector<int> ports{};          ///< at the first of these that is free.

  control::HandshakeConfig handshake_config() const {
    return {"store " + job, token,
            job.empty() ? control::HandshakeConfig::Binding::none : control::HandshakeConfig::Binding::port};
  }
};

/// Throws InvalidArgument for an address that does not resolve or a port out of range. Only `serving` allows port 0.
StoreAddress tcp_store_address(const std::string& address, int port, std::string token, bool serving = false);

/// Where `colligo run` serves, given the value of COLLIGO_STORE.
StoreAddress launchers_store_address(const std::string& address, const std::string& token);

/// On this host. It needs no port, which the launcher or torch may hold, and leaves no file.
StoreAddress local_store_address(const std::string& job, std::string token);

/// On the host with these names, which may mean something else there than elsewhere, or nothing.
StoreAddress host_store_address(const std::vector<std::string>& names, int port, std::string token);

/// The same, at ports that follow from the job, for ranks that have no way to tell each other one.
StoreAddress job_store_address(const std::vector<std::string>& names, const std::string& job, std::string token);

/// One word, and no secret, that tells other hosts how to find a listener of this one's. `job` is one word too.
std::string invitation_to(const Descriptor& listener, const std::string& job);

/// Throws InvalidArgument if that is no invitation.
StoreAddress invited_store_address(const std::string& invitation, std::string name, std::string token);

}  // namespace colligo::bootstrap
