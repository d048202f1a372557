// The half of `Protocol` that reads packets and matches them with receives.
#include <fmt/core.h>

#include "p2p/protocol.hpp"

namespace colligo::p2p {
namespace {

/// The usual case, which needs no `why_it_does_not_fit`.
bool is_trivially_compatible(const Request& recv, const Packet& message) {
  return !message.described && message.dtype == recv.buffer.dtype && (message.bytes <= recv.bytes || recv.lenient);
}

void fill_envelope(const Transfer& recv, const Packet& message, std::uint32_t ticket) {
  if (recv.envelope != nullptr) *recv.envelope = {ticket, message.signature};
}

Rts read_rts(Peer& peer, ConstBytes payload) {
  Rts rts{peer.rts_received++};
  if (payload.empty()) return rts;
  check_wire(payload.size() == sizeof(shm::RemoteBuffer) && peer.connection.is_local());
  std::memcpy(&rts.remote_buffer.emplace(), payload.data(), payload.size());
  return rts;
}

/// Removes the send with that RTS from `awaiting_cts`. It is too late to cancel it now.
Request& take_answered(Peer& peer, std::uint64_t rts) {
  Request& send = *peer.awaiting_cts.extract(rts).mapped();
  if (std::exchange(send.error, nullptr)) --peer.revoking;
  return send;
}

}  // namespace

void Protocol::post_recv(Request& recv) {
  Matcher& matcher = recv.context->matcher_;
  Unexpected* const message =
      recv.ticket != 0 ? matcher.find_reserved(recv.ticket) : matcher.find_unexpected(recv.peer, recv.tag);
  if (message == nullptr && recv.ticket == 0) return matcher.post(recv);
  take_unexpected(recv, message);
}

/// `message` is null if none has the ticket of `recv`.
void Protocol::take_unexpected(Request& recv, Unexpected* message) {
  if (message == nullptr) return end(recv, recv.context->refusal(recv, "no message has its ticket"));
  Matcher& matcher = recv.context->matcher_;
  if (recv.reserves) recv.ticket = matcher.reserve(*message);
  Peer& peer = peer_of(*recv.context, message->packet.source);
  if (!match(recv, peer, message->packet, message->description.get(), message->rts)) return;
  if (message->packet.type == Packet::Type::eager && !fill(recv, message->data().first(message->filled), true)) {
    peer.eager_unexpected = nullptr;
    peer.eager_recv = &recv;
  }
  matcher.erase(*message);
  if (has_output(peer)) flush(peer);
}

std::optional<Received> Protocol::peek(Context& context, int source, std::int64_t tag) {
  const Unexpected* const message = context.matcher_.find_unexpected(source, tag);
  if (message == nullptr) return std::nullopt;
  return Received{message->packet.source, message->packet.bytes, message->packet.tag};
}

std::optional<Received> Protocol::try_probe(Context& context, const Transfer& probe) {
  Unexpected* const message = context.matcher_.find_unexpected(probe.peer, probe.tag);
  if (message == nullptr) return std::nullopt;
  fill_envelope(probe, message->packet, probe.reserves ? context.matcher_.reserve(*message) : 0);
  return Received{message->packet.source, message->packet.bytes, message->packet.tag};
}

/// Reads what a local peer has written, and returns whether there was anything. It stops once the last request has
/// ended: a later message is cheaper to read from the ring when its recv has been posted.
bool Protocol::drain(Connection& connection) {
  shm::RingPair& rings = connection.rings();
  std::size_t packets = 0;
  for (; packets < ring_cells_ && (has_pending() || ended_.empty()) && rings.has_packet(); ++packets) {
    const Packet packet = Packet::decode(rings.header());
    const ConstBytes payload = rings.read();
    dispatch(connection, packet, payload);
    if (payload.size() >= tuning_.least_owned) shm::take_line_ownership(payload);
    if (rings.free_read_packet()) connection.notify();
  }
  return packets > 0;
}

/// Gives a packet to its context, or drops it if that has failed or closed.
void Protocol::dispatch(Connection& connection, const Packet& packet, ConstBytes payload) {
  Context* const found =
      recent_ != nullptr && recent_->id_ == packet.context ? recent_ : find_context(connection, packet);
  if (found == nullptr || found->failed_) return;
  Context& context = *found;
  serve(context, [&] {
    check_wire(packet.source < context.peers_.size());
    Peer& peer = peer_of(context, packet.source);
    check_wire(&peer.connection == &connection);
    const bool begins_message = packet.type == Packet::Type::eager || packet.type == Packet::Type::rts;
    begins_message ? receive_message(peer, packet, payload) : receive_other(peer, packet, payload);
    return true;
  });
}

/// Returns the packet's context, or null if that has closed. Passes a packet with context 0 to `connection`, and
/// returns null.
Context* Protocol::find_context(Connection& connection, const Packet& packet) {
  if (packet.context == 0) return connection.receive(packet), nullptr;
  const auto found = contexts_.find(packet.context);
  return found != contexts_.end() ? recent_ = found->second : nullptr;
}

void Protocol::receive_other(Peer& peer, const Packet& packet, ConstBytes payload) {
  const std::string_view text(reinterpret_cast<const char*>(payload.data()), payload.size());
  Request* const filling = peer.receiving_data.front();
  switch (packet.type) {
    case Packet::Type::fragment: return receive_fragment(peer, payload);
    case Packet::Type::credit:
      check_wire(packet.bytes <= peer.credit_used);
      peer.credit_used -= packet.bytes;
      return;
    case Packet::Type::cts:
    case Packet::Type::revoked: {
      const auto rts = peer.awaiting_cts.find(packet.bytes);
      check_wire(rts != peer.awaiting_cts.end() && (packet.type == Packet::Type::cts || rts->second->error));
      const std::exception_ptr cancellation = rts->second->error;
      Request& send = take_answered(peer, packet.bytes);
      if (packet.type == Packet::Type::revoked) return end(send, cancellation);
      send.moved = 0;  // The receiver may have read a part itself, and then given up.
      send.stage = Request::Stage::other;
      send.invitation = text;
      return peer.sending_data.push_back(send.in_queue);
    }
    case Packet::Type::read_progress: {
      const auto rts = peer.awaiting_cts.find(packet.bytes);
      check_wire(rts != peer.awaiting_cts.end() && rts->second->exposure.is_active());
      Request& send = *rts->second;
      send.moved = static_cast<std::size_t>(packet.tag);  // Shows the `RequestMonitor` that the receiver is at work.
      if (send.moved == send.bytes) end(take_answered(peer, packet.bytes));
      return;
    }
    case Packet::Type::revoke: return revoke(peer, packet);
    case Packet::Type::data:
      check_wire(filling != nullptr);
      fill(*filling, payload, false);
      return;
    case Packet::Type::propose: {
      check_wire(filling != nullptr && filling->device && filling->moved == 0);
      const bool accepted = filling->device->accept(peer.rank, filling->bytes, text);
      peer.control.emplace_back(Packet{.type = Packet::Type::answer, .bytes = accepted ? 1U : 0U}, "");
      if (accepted) leave_to_device(*filling);
      return;
    }
    case Packet::Type::answer: {
      Request* const send = peer.sending_data.front();
      check_wire(send != nullptr && std::exchange(send->proposed, false));
      send->device->answered(packet.bytes != 0);
      if (packet.bytes != 0) leave_to_device(*send);
      return;
    }
    case Packet::Type::describe: peer.description_received = Description::decode(text); return;
    case Packet::Type::eager:
    case Packet::Type::rts:
    case Packet::Type::ping:
    case Packet::Type::pong: break;
  }
  check_wire(false);
}

/// For the first packet of a message, eager or RTS.
void Protocol::receive_message(Peer& peer, const Packet& packet, ConstBytes payload) {
  const bool eager = packet.type == Packet::Type::eager;
  check_wire(packet.tag != any_tag && packet.dtype <= Dtype::complex128);
  check_wire(peer.eager_recv == nullptr && peer.eager_unexpected == nullptr);
  check_wire(!eager || packet.bytes <= peer.connection.max_payload());
  check_wire(!packet.described || peer.description_received != nullptr);
  const Description* const description = packet.described ? peer.description_received.get() : nullptr;
  const Rts rts = eager ? Rts() : read_rts(peer, payload);
  Matcher& matcher = peer.context.matcher_;
  Request* recv = nullptr;
  while ((recv = matcher.take_posted(peer.rank, packet.tag)) != nullptr && !recv->reserves) {
    if (!match(*recv, peer, packet, description, rts)) continue;
    if (eager && !fill(*recv, payload, true)) peer.eager_recv = recv;
    return;
  }
  keep_unexpected(peer, packet, payload, rts, recv);
}

/// Adds the message to the unexpected queue. If `probe` is not null, reserves the message for it.
void Protocol::keep_unexpected(Peer& peer, const Packet& packet, ConstBytes payload, const Rts& rts, Request* probe) {
  Matcher& matcher = peer.context.matcher_;
  Unexpected& message = matcher.add_unexpected(packet, rts);
  if (packet.described) message.description = peer.description_received;
  if (probe != nullptr) {
    probe->ticket = matcher.reserve(message);
    match(*probe, peer, packet, message.description.get(), rts);
  }
  if (packet.type != Packet::Type::eager) return;
  peer.eager_unexpected = &message;
  receive_fragment(peer, payload);
}

void Protocol::revoke(Peer& peer, const Packet& packet) {
  Unexpected* const message = peer.context.matcher_.find_announced(peer.rank, packet.tag, packet.bytes);
  if (message == nullptr) return;
  peer.context.matcher_.erase(*message);
  peer.control.emplace_back(Packet{.type = Packet::Type::revoked, .bytes = packet.bytes}, "");
  active_.push_back(peer.in_active);
}

void Protocol::receive_fragment(Peer& peer, ConstBytes payload) {
  if (peer.eager_recv != nullptr) {
    if (fill(*peer.eager_recv, payload, true)) peer.eager_recv = nullptr;
    return;
  }
  Unexpected* const message = peer.eager_unexpected;
  check_wire(message != nullptr && payload.size() <= message->packet.bytes - message->filled);
  put(message->data().data() + message->filled, payload);
  message->filled += payload.size();
  if (message->filled == message->packet.bytes) peer.eager_unexpected = nullptr;
}

/// Gives the message that begins with `packet` to `recv`. Returns false if the message stays for the next recv: `recv`
/// is a probe or cannot hold it, and has ended.
bool Protocol::match(Request& recv, Peer& peer, const Packet& packet, const Description* description, const Rts& rts) {
  const bool probe = recv.operation == Operation::probe;
  if (!probe && !is_trivially_compatible(recv, packet) && reject_if_incompatible(recv, peer, packet, description))
    return false;
  recv.peer = peer.rank;
  recv.tag = packet.tag;
  recv.bytes = packet.bytes;
  fill_envelope(recv, packet, recv.ticket);
  if (probe) {
    end(recv);
  } else if (packet.type == Packet::Type::rts) {
    recv.rts = rts.number;
    recv.remote_buffer = rts.remote_buffer;
    peer.cts_to_send.push_back(recv.in_queue);
  } else {
    peer.credit_to_return += cost_of(packet.bytes);
  }
  if (!peer.cts_to_send.empty() || is_credit_due(peer)) active_.push_back(peer.in_active);
  return !probe;
}

/// Ends `recv` and returns true, if its buffer cannot take the message that begins with `packet`.
bool Protocol::reject_if_incompatible(Request& recv, const Peer& peer, const Packet& packet,
                                      const Description* description) {
  Packet stored = packet;
  if (recv.lenient) stored.bytes = std::min<std::uint64_t>(packet.bytes, recv.bytes);
  const std::string why = why_it_does_not_fit(recv.buffer, stored, description);
  if (!why.empty()) end(recv, peer.context.refusal(recv, fmt::format("the message from rank {} {}", peer.rank, why)));
  return !why.empty();
}

/// Writes the next bytes of its message to `recv`, and returns whether those were the last.
bool Protocol::fill(Request& recv, ConstBytes next, bool eager) {
  check_wire(next.size() <= recv.bytes - recv.moved);
  if (!recv.device) {
    const Bytes room = window(bytes_of(recv.buffer), recv.moved, next.size());  // Less, if a lenient recv truncates.
    put(room.data(), next.first(room.size()));
  } else {
    eager ? recv.device->write_when_ready(next) : recv.device->write(next);
  }
  recv.moved += next.size();
  if (recv.moved < recv.bytes) return false;
  recv.device ? leave_to_device(recv) : end(recv);
  return true;
}

}  // namespace colligo::p2p
