#pragma once

#include <list>
#include <memory>
#include <vector>

#include "p2p/connection.hpp"
#include "p2p/matcher.hpp"

namespace colligo::p2p {

/// The state of the protocols with one member of one group.
struct Peer {
  using Queue = IntrusiveList<Request>;

  /// Writes `packet`, addressed to the member's context. Needs room. Returns a number for `Connection::is_dispatched`.
  std::uint64_t send(Packet packet, ConstBytes payload = {}) {
    has_sent = true;
    packet.source = source;
    packet.context = remote_context;
    return connection.send(packet, payload);
  }

  Context& context;
  Connection& connection;
  int rank;
  std::uint16_t source;  ///< This process's rank in the group.
  std::uint32_t remote_context = 0;
  bool has_sent = false;
  ListLink<Peer> in_active{this};

  // The stages of a send, in order. An eager one skips the middle two.
  Queue unsent{};
  BlockMap<std::uint64_t, Request*> awaiting_cts{};  ///< By the number of the RTS. Both ends count those.
  Queue sending_data{};
  Queue awaiting_dispatch{};  ///< Until the network has taken the last packet.
  std::size_t credit_used = 0;
  std::uint64_t rts_sent = 0;
  std::size_t revoking = 0;  ///< How many of `awaiting_cts` are to be cancelled.
  std::optional<Description> description_sent{};

  // The stages of a recv that has matched an RTS.
  Queue cts_to_send{};
  Queue receiving_data{};
  Queue reading{};  ///< In place of `receiving_data`: the one recv, if any, that reads the sender's memory.
  bool single_copy_works = true;  ///< False once a read of its memory has failed.
  std::size_t credit_to_return = 0;
  std::uint64_t rts_received = 0;
  std::shared_ptr<const Description> description_received{};

  // While the fragments of an eager message arrive, one of these takes them.
  Request* eager_recv = nullptr;
  Unexpected* eager_unexpected = nullptr;

  std::list<std::pair<Packet, std::string>> control{};  ///< Proposals, revocations and answers that wait for room.
};

/// One group's state in a `Protocol`. As in MPI, messages match only within a context. Each context also has its own
/// credit, so a group whose messages nobody receives takes nothing from the others.
class Context {
 public:
  /// `members` are ranks in the job, and outlive this.
  Context(int rank, const std::vector<int>& members)
      : rank_(rank),
        members_(members),
        credit_limit_(std::min<std::size_t>(512 << 10, (2 << 20) / members.size())),
        peers_(members.size()) {}
  virtual ~Context() = default;

  /// What the other members put in their packets. Set by `Protocol::open`, which never uses an id twice.
  std::uint32_t id() const { return id_; }
  const IntrusiveList<Request>& pending() const { return pending_; }

 private:
  friend class Protocol;

  /// The error for a request that cannot be served, though the group lives on.
  virtual std::exception_ptr refusal(const Request& request, const std::string& why) = 0;
  /// Fails the group, and returns its error.
  virtual std::exception_ptr abort(const std::string& why) = 0;

  int rank_;
  const std::vector<int>& members_;
  std::uint32_t id_ = 0;
  std::vector<std::uint32_t> remote_ids_;     // By rank. Empty until `Protocol::connect`.
  std::size_t credit_limit_;                  // The same for every peer, in each direction.
  std::vector<std::unique_ptr<Peer>> peers_;  // By rank. Null until first used.
  Matcher matcher_;
  IntrusiveList<Request> pending_;
  bool failed_ = false;
};

}  // namespace colligo::p2p
