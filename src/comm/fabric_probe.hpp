#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "coll/hier/topology.hpp"
#include "transport/transport.hpp"
#include "util/deadline.hpp"

namespace colligo::comm {

/// Tests whether a connected transport carries messages between hosts. Each rank sends one byte to a rank of the next
/// host, and the last host to the first, so a split anywhere among the hosts shows.
class FabricProbe {
 public:
  /// Posts this rank's send and receives. `topology` has at least two hosts.
  FabricProbe(std::unique_ptr<transport::Transport> transport, const coll::Topology& topology);

  /// Whether all of them complete within `limit`, and before `give_up` returns true.
  bool run(Duration limit, const std::function<bool()>& give_up);

  /// Returns the transport. Only after `run` has succeeded.
  std::unique_ptr<transport::Transport> release() { return std::move(transport_); }

 private:
  struct Transfer {
    std::byte payload{};
    transport::Request request{};
  };

  std::deque<Transfer> transfers_;
  std::unique_ptr<transport::Transport> transport_;  // Declared last, so that it is destroyed before the requests.
};

}  // namespace colligo::comm
