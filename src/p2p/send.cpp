// The half of `Protocol` that writes packets.
#include "p2p/protocol.hpp"

namespace colligo::p2p {
namespace {

ConstBytes bytes_in(const std::string& text) { return std::as_bytes(std::span(text)); }

/// The first packet of a message.
Packet first_packet(Packet::Type type, const Transfer& send) {
  return {.type = type,
          .dtype = send.buffer.dtype,
          .described = Description::is_needed(send.buffer),
          .tag = send.tag,
          .bytes = send.buffer.size_bytes(),
          .signature = send.label.signature};
}

bool lacks_description(const Peer& peer, const Buffer& buffer) {
  return Description::is_needed(buffer) && !(peer.description_sent && peer.description_sent->describes(buffer));
}

}  // namespace

/// Sends the description of `buffer`, and returns whether there was room.
[[gnu::noinline]] bool Protocol::describe(Peer& peer, const Buffer& buffer) {
  Description description = Description::of(buffer);
  const std::string payload = description.encode();
  if (!peer.connection.has_room(payload.size())) return false;
  peer.send({.type = Packet::Type::describe}, bytes_in(payload));
  peer.description_sent = std::move(description);
  return true;
}

bool Protocol::may_send_eagerly(const Peer& peer, const Transfer& send, std::size_t bytes) {
  // MPI programs rely on short sends that return before their receives are posted, so those get far more credit.
  constexpr std::size_t longest_lenient = 64 << 10;
  constexpr std::size_t lenient_credit = 256 << 20;
  const std::size_t credit = send.lenient && bytes <= longest_lenient ? lenient_credit : peer.context.credit_limit_;
  return bytes <= peer.connection.max_payload() && peer.credit_used + cost_of(bytes) <= credit && !send.synchronous;
}

std::size_t Protocol::fragment_size(const Peer& peer, std::size_t bytes) const {
  return peer.connection.fragment_size(bytes, tuning_.least_fragment);
}

Peer* Protocol::can_send_now(Context& context, const Transfer& send) {
  Peer& peer = peer_of(context, send.peer);
  const std::size_t bytes = send.buffer.size_bytes();
  const bool can = !send.device && peer.connection.is_local() && peer.unsent.empty() &&
                   may_send_eagerly(peer, send, bytes) &&
                   (!lacks_description(peer, send.buffer) || describe(peer, send.buffer)) &&
                   peer.connection.has_room(bytes, fragment_size(peer, bytes));
  return can ? &peer : nullptr;
}

void Protocol::send_now(Peer& peer, const Transfer& send) const {
  send_eagerly(peer, send, bytes_of(send.buffer));
  peer.connection.notify();
  peer.connection.rings().prefetch(send.buffer.size_bytes(), tuning_.most_prefetched);
}

/// Needs credit and room for the whole message. Returns the number of its last packet.
std::uint64_t Protocol::send_eagerly(Peer& peer, const Transfer& send, ConstBytes message) const {
  const std::size_t fragment = fragment_size(peer, message.size());
  std::uint64_t last = peer.send(first_packet(Packet::Type::eager, send), window(message, 0, fragment));
  for (std::size_t at = fragment; at < message.size(); at += fragment) {
    last = peer.send({.type = Packet::Type::fragment}, window(message, at, fragment));
  }
  peer.credit_used += cost_of(message.size());
  return last;
}

/// Whether enough of `peer`'s credit has accumulated to be worth a packet of its own.
bool Protocol::is_credit_due(const Peer& peer) { return peer.credit_to_return > peer.context.credit_limit_ / 4; }

bool Protocol::has_output(const Peer& peer) {
  return !peer.unsent.empty() || !peer.sending_data.empty() || !peer.cts_to_send.empty() || !peer.reading.empty() ||
         !peer.awaiting_dispatch.empty() || !peer.control.empty() || is_credit_due(peer);
}

/// Writes packets for `peer` while there is room, the short and urgent ones first. Returns whether anything happened.
bool Protocol::flush(Peer& peer) {
  constexpr int most_data_packets = 16;  // So that one long message does not starve the other peers.
  bool moved = false;
  while (send_control(peer) || send_cts(peer) || start_send(peer)) moved = true;
  for (int packets = 0; packets < most_data_packets && send_data(peer); ++packets) {
    if (packets == 0) peer.connection.notify();
    moved = true;
  }
  while (send_control(peer)) moved = true;  // `send_data` may have made a proposal.
  if (read_from_sender(peer)) moved = true;
  if (moved) peer.connection.notify();

  // A send is complete only once its data would survive this process's exit.
  for (; !peer.awaiting_dispatch.empty() && peer.connection.is_dispatched(peer.awaiting_dispatch.front()->last_packet);
       moved = true) {
    end(*peer.awaiting_dispatch.front());
  }
  return moved;
}

// Each of the next five takes one step, and returns false if it has nothing to do or cannot do it yet.

bool Protocol::send_control(Peer& peer) {
  if (peer.remote_context == 0) return false;  // A `revoke` has come while this rank is still creating the group.
  if (is_credit_due(peer) && peer.connection.has_room(0)) {
    peer.send({.type = Packet::Type::credit, .bytes = std::exchange(peer.credit_to_return, 0)});
    return true;
  }
  if (peer.control.empty() || !peer.connection.has_room(peer.control.front().second.size())) return false;
  peer.send(peer.control.front().first, bytes_in(peer.control.front().second));
  peer.control.pop_front();
  return true;
}

bool Protocol::send_cts(Peer& peer) {
  Request* const recv = peer.cts_to_send.front();
  if (recv == nullptr || (recv->device && !note_device_answer(recv->device->ready()))) return false;
  if (prefers_single_copy(peer, *recv)) {
    if (peer.reading.empty()) peer.reading.push_back(recv->in_queue);
    return recv == peer.reading.front();
  }
  const std::string invitation = recv->device ? recv->device->invite(recv->bytes) : "";
  if (!peer.connection.has_room(invitation.size())) return false;
  peer.send({.type = Packet::Type::cts, .bytes = recv->rts}, bytes_in(invitation));
  peer.receiving_data.push_back(recv->in_queue);
  return true;
}

bool Protocol::read_from_sender(Peer& peer) {
  constexpr std::size_t slice = 512 << 10;  // Other messages move between two slices.
  Request* const recv = peer.reading.front();
  if (recv == nullptr || !peer.connection.has_room(0)) return false;
  const shm::RemoteBuffer& source = *recv->remote_buffer;
  const Bytes next = window(bytes_of(recv->buffer).first(recv->bytes), recv->moved, slice);
  const bool is_last = recv->moved + next.size() == recv->bytes;
  // Check the key before the first slice, because the pid may name another process. Check it after the last, because
  // the send may have failed and its buffer been reused. On failure, fall back to a CTS.
  if ((recv->moved == 0 && !source.is_exposed()) || !source.read(recv->moved, next) ||
      (is_last && !source.is_exposed())) {
    peer.single_copy_works = false;
    recv->moved = 0;
    peer.cts_to_send.push_back(recv->in_queue);
    return true;
  }
  recv->moved += next.size();
  peer.send({.type = Packet::Type::read_progress, .tag = static_cast<std::int64_t>(recv->moved), .bytes = recv->rts});
  if (is_last) end(*recv);
  return true;
}

bool Protocol::start_send(Peer& peer) {
  Request* const send = peer.unsent.front();
  if (send == nullptr) return false;
  if (lacks_description(peer, send->buffer)) return describe(peer, send->buffer);
  if (may_send_eagerly(peer, *send, send->bytes)) {
    const ConstBytes message = next_bytes(*send, send->bytes);
    if (message.size() < send->bytes) return false;
    if (!peer.connection.has_room(send->bytes, fragment_size(peer, send->bytes))) return false;
    send->last_packet = send_eagerly(peer, *send, message);
    peer.awaiting_dispatch.push_back(send->in_queue);
    send->stage = Request::Stage::other;
    return true;
  }
  if (!peer.connection.has_room(sizeof(shm::RemoteBuffer))) return false;
  send->rts = peer.rts_sent++;
  send->stage = Request::Stage::announced;
  peer.awaiting_cts.emplace(send->rts, send);
  send->in_queue.unlink();
  const bool exposes = send->bytes >= tuning_.least_single_copy && !send->device && peer.connection.is_local();
  const shm::RemoteBuffer source = exposes ? send->exposure.begin(send->buffer.data) : shm::RemoteBuffer();
  peer.send(first_packet(Packet::Type::rts, *send), std::as_bytes(std::span(&source, exposes ? 1 : 0)));
  return true;
}

bool Protocol::send_data(Peer& peer) {
  Request* const send = peer.sending_data.front();
  if (send == nullptr || !negotiate_route(peer, *send)) return false;
  const ConstBytes next = next_bytes(*send, fragment_size(peer, send->bytes));
  if ((next.empty() && send->bytes > 0) || !peer.connection.has_room(next.size())) return false;
  send->last_packet = peer.send({.type = Packet::Type::data}, next);
  send->moved += next.size();
  if (send->moved == send->bytes) peer.awaiting_dispatch.push_back(send->in_queue);
  return true;
}

/// Whether to read the message from the sender's memory. Two copies are faster while both ranks are free to copy, so
/// that is only if the sender is still sending an earlier message, or if this rank has sends pending.
bool Protocol::prefers_single_copy(const Peer& peer, const Request& recv) const {
  if (!recv.remote_buffer || recv.device || recv.bytes > recv.buffer.size_bytes() || !peer.single_copy_works) {
    return false;
  }
  if (!peer.receiving_data.empty()) return true;
  for (const Peer& other : active_) {
    if (!other.unsent.empty() || !other.awaiting_cts.empty() || !other.sending_data.empty()) return true;
  }
  return false;
}

/// Up to `limit` of the bytes that have not been sent. There are none while a device is still copying them.
ConstBytes Protocol::next_bytes(Request& send, std::size_t limit) {
  if (!send.device) return window(bytes_of(send.buffer), send.moved, limit);
  const ConstBytes copied = send.device->read(send.moved);
  note_device_answer(!copied.empty());
  return window(copied, 0, limit);
}

/// For a send that has its CTS: proposes a vendor's library if the receiver invited that. Returns true once the message
/// is to go in `data` packets.
bool Protocol::negotiate_route(Peer& peer, Request& send) {
  if (!send.device || send.invitation.empty()) return true;
  if (send.proposed || !note_device_answer(send.device->ready())) return false;
  const std::optional<std::string> proposal = send.device->propose(peer.rank, send.invitation);
  if (!proposal) send.invitation.clear();
  send.proposed = proposal && note_device_answer(!proposal->empty());
  if (send.proposed) peer.control.emplace_back(Packet{.type = Packet::Type::propose}, *proposal);
  return !proposal;
}

}  // namespace colligo::p2p
