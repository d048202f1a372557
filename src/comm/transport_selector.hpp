#pragma once

#include <map>
#include <memory>
#include <optional>

#include "coll/hier/hierarchy.hpp"
#include "comm/context.hpp"

namespace colligo::comm {

/// A group's ways between hosts: a `Hierarchy` over each transport that has been asked for.
/// Used only by the running collective.
class TransportSelector {
 public:
  /// `key` is the group's.
  TransportSelector(const Context& context, coll::OpMonitor& op_monitor, coll::Collectives& local, std::uint64_t key);

  /// Where the members first meet: each shows all the others `own`. It works even if they number each other
  /// differently.
  void introduce(ConstBuffer own, Buffer all);

  /// Then, all alike: settles on the group's own transport. Returns the transport for sends and receives.
  std::unique_ptr<transport::Transport> settle(Backend transport, bool required, const shm::Tuning& tuning);

  /// The group's own way, on which every call is first compared.
  coll::Hierarchy& default_route() { return *default_route_->hierarchy; }
  Backend default_transport() const { return default_transport_; }

  /// The way for `call`, if it names another transport. A collective. If a rank lacks that transport, all get null
  /// and the same `refusal`.
  coll::Hierarchy* route_for(const Call& call, std::string& refusal);

  /// Lets transports do what they owe their peers while this rank waits for something else.
  void progress();

  /// Ends every transfer, for good.
  void close();

 private:
  struct Route {
    Route(std::unique_ptr<transport::Transport> instance, coll::NetPrimitives::WaitPolicy wait_policy)
        : net(std::move(instance), std::move(wait_policy)) {}

    std::optional<coll::Hierarchy> hierarchy;
    coll::NetPrimitives net;  // Last, so that its transfers end before their buffers go.
  };

  Route& add_route(Backend transport, std::unique_ptr<transport::Transport> instance);
  coll::Hierarchy& build_hierarchy(Route& route);
  std::unique_ptr<transport::Transport> open_tcp(int purpose, bool paired) const;
  std::unique_ptr<transport::Transport> open_fabric(Backend transport);
  Duration time_left(transport::Transport& instance, const coll::NetPrimitives::Batch& batch, bool moved);

  const Context& context_;
  coll::OpMonitor& op_monitor_;
  coll::Collectives& local_;
  std::uint64_t key_;
  shm::Tuning tuning_;
  std::map<Backend, Route> routes_;
  Route* default_route_;
  Backend default_transport_ = Backend::tcp;
  std::optional<Clock::time_point> grace_;  // Since when a peer has looked lost.
};

}  // namespace colligo::comm
