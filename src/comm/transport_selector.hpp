#pragma once

#include <map>
#include <memory>
#include <optional>

#include "coll/hier/hierarchy.hpp"
#include "comm/runtime.hpp"

namespace colligo::comm {

/// A group's routes between hosts. A route is a transport with a `Hierarchy` on top; there is one for each transport
/// that the group or a call has asked for. Used only by the running collective.
class TransportSelector {
 public:
  /// `key` is the group's context id.
  TransportSelector(const Runtime& runtime, coll::OpMonitor& op_monitor, coll::Collectives& local, std::uint64_t key);

  /// The group's first exchange: all-gathers `own` into `all` over TCP. It works even if the members disagree on their
  /// ranks in the group.
  void introduce(ConstBuffer own, Buffer all);

  /// Makes `transport` the default route. All ranks call this after `introduce`, with the same choice. If a rank lacks
  /// `transport`, throws if `required`, and otherwise keeps TCP. It also keeps TCP if a `transport` that is not
  /// required does not connect the hosts.
  void settle(Backend transport, bool required, const shm::Tuning& tuning);

  /// A collective, after `settle`. Opens another instance of the default transport, for sends and receives.
  std::unique_ptr<transport::Transport> open_for_messages();

  /// The route of the group's own transport. Every call's signature is compared on it first.
  coll::Hierarchy& default_route() { return *default_route_->hierarchy; }
  Backend default_transport() const { return default_transport_; }

  /// Returns the route for `call`, and opens it if the call names a new transport. A collective. If any rank lacks that
  /// transport, all ranks get null and the same `refusal`.
  coll::Hierarchy* route_for(const Call& call, std::string& refusal);

  /// Makes progress on every transport, for peers that depend on it while this rank waits for something else.
  void progress();

  /// Ends all transfers. The routes cannot be used afterwards.
  void close();

 private:
  struct Route {
    Route(std::unique_ptr<transport::Transport> instance, coll::NetPrimitives::WaitPolicy wait_policy)
        : net(std::move(instance), std::move(wait_policy)) {}

    std::optional<coll::Hierarchy> hierarchy;
    coll::NetPrimitives net;  // Declared last, so that its transfers end before the buffers of `hierarchy` are freed.
  };

  Route& add_route(Backend transport, std::unique_ptr<transport::Transport> instance);
  coll::Hierarchy& build_hierarchy(Route& route);
  std::unique_ptr<transport::Transport> open_fabric(Backend transport);
  std::unique_ptr<transport::Transport> open_tested_fabric(Backend transport);
  Duration time_left(transport::Transport& instance, const coll::NetPrimitives::Batch& batch, bool moved);

  const Runtime& runtime_;
  coll::OpMonitor& op_monitor_;
  coll::Collectives& local_;
  std::uint64_t key_;
  shm::Tuning tuning_;
  std::map<Backend, Route> routes_;
  Route* default_route_;
  Backend default_transport_ = Backend::tcp;
  std::optional<Clock::time_point> grace_;  // When a peer first appeared to be lost. See `time_left`.
};

}  // namespace colligo::comm
