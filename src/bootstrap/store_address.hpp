// Where a store is served, and the token and job id that its clients must present.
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
  /// Checked in the handshake, to tell this store from other servers at the addresses tried. Empty if the user chose
  /// the address.
  std::string job{};
  std::vector<std::string> hosts{};  ///< Names and addresses of the server's host. It listens on all of its interfaces,
  std::vector<int> ports{};          ///< at the first of these that is free.
  std::string tcp_address{};         ///< For `Store::address`, if the endpoint is a Unix socket that stands in for it.

  control::HandshakeConfig handshake_config() const {
    return {"store " + job, token,
            job.empty() ? control::HandshakeConfig::Binding::none : control::HandshakeConfig::Binding::port};
  }
};

/// A store at exactly `address` and `port`. Throws InvalidArgument if `address` does not resolve or `port` is out of
/// range. Only `serving` allows port 0.
StoreAddress tcp_store_address(const std::string& address, int port, std::string token, bool serving = false);

/// The store of `colligo run` at `address`, which is "ADDRESS:PORT". Throws InvalidArgument if it is not.
StoreAddress launchers_tcp_address(const std::string& address, const std::string& token);

/// The Unix socket at which a `colligo run` on one host also serves the store that it has at the TCP `address`. It
/// needs no TLS, whose set-up would take a rank longer than the rest of `init`.
control::Endpoint launchers_unix_socket(const std::string& address);

/// Where `colligo run` serves, given the value of COLLIGO_STORE. That is its Unix socket, if this user listens there.
StoreAddress launchers_store_address(const std::string& address, const std::string& token);

/// A store on this host, at an abstract Unix socket named after `job`. It needs no port, which the launcher or torch
/// may hold, and leaves no file.
StoreAddress local_store_address(const std::string& job, std::string token);

/// A store at `port` on the host that has these `names`. A name may resolve differently on each host, or not at all.
StoreAddress host_store_address(const std::vector<std::string>& names, int port, std::string token);

/// Like `host_store_address`, at ports derived from a hash of `job`, for ranks that cannot tell each other a port.
StoreAddress job_store_address(const std::vector<std::string>& names, const std::string& job, std::string token);

/// Returns an invitation: the text "1,JOB,PORT,ADDRESS,...", which tells other hosts how to reach `listener`. It has no
/// spaces and holds no secret. `job` must have no spaces or commas.
std::string invitation_to(const Descriptor& listener, const std::string& job);

/// Parses the result of `invitation_to`. Throws InvalidArgument if `invitation` is malformed.
StoreAddress invited_store_address(const std::string& invitation, std::string name, std::string token);

}  // namespace colligo::bootstrap
