#pragma once

#include <map>
#include <memory>
#include <optional>

#include "coll/hier/hierarchy.hpp"
#include "comm/context.hpp"

namespace colligo::group {

/// A group's ways between hosts: a `Hierarchy` over each transport that has been asked for.
/// Used in the group's turns.
class Network {
 public:
  /// `key` is the group's.
  Network(const context::Context& context, host::Turn& turn, host::Collectives& local, std::uint64_t key);

  /// Where the members first meet: each shows all the others `own`. It works even if they number each other
  /// differently.
  void introduce(ConstBuffer own, Buffer all);

  /// Then, all alike: settles on the group's own transport. Returns the channel for sends and receives.
  std::unique_ptr<net::Channel> settle(Backend transport, bool required, const host::Tuning& tuning);

  /// The group's own way, on which every call is first compared.
  Hierarchy& usual() { return *usual_->hierarchy; }

  /// The way for `call`, if it names another transport. A collective. If a rank lacks that transport, all get null
  /// and the same `refusal`.
  Hierarchy* way_for(const Call& call, std::string& refusal);

  /// Lets transports do what they owe their peers while this rank waits for something else.
  void progress();

  /// Ends every transfer, for good.
  void close();

 private:
  struct Way {
    Way(std::unique_ptr<net::Channel> channel, net::Port::Manners manners)
        : port(std::move(channel), std::move(manners)) {}

    std::optional<Hierarchy> hierarchy;
    net::Port port;  // Last, so that its transfers end before their buffers go.
  };

  Way& add_way(Backend transport, std::unique_ptr<net::Channel> channel);
  Hierarchy& furnish(Way& way);
  std::unique_ptr<net::Channel> open_tcp(int purpose, bool paired) const;
  std::unique_ptr<net::Channel> open_fabric(Backend transport);
  Duration patience(net::Channel& channel, const net::Port::Batch& batch, bool moved);

  const context::Context& context_;
  host::Turn& turn_;
  host::Collectives& local_;
  std::uint64_t key_;
  host::Tuning tuning_;
  std::map<Backend, Way> ways_;
  Way* usual_;
  std::optional<Clock::time_point> grace_;  // Since when a peer has looked lost.
};

}  // namespace colligo::group
