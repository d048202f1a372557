// The half of `Protocol` that reads packets and matches them with receives.
#include <fmt/core.h>

#include "p2p/protocol.hpp"

namespace colligo::p2p {
namespace {

bool same_type(const Buffer& buffer, const Packet& message) {
  return message.dtype == buffer.dtype || message.dtype == Dtype::bytes || buffer.dtype == Dtype::bytes;
}

[[gnu::cold]] std::string why_it_does_not_fit(const Buffer& buffer, const Packet& message, int source) {
  if (!same_type(buffer, message)) {
    return fmt::format("the message from rank {} is {}, but the buffer is {}", source, name(message.dtype),
                       name(buffer.dtype));
  }
  return fmt::format("the message from rank {} is longer than the buffer: {} bytes for {}", source, message.bytes,
                     buffer.size_bytes());
}

}  // namespace

void Protocol::post_recv(Request& recv) {
  Unexpected* const message = matcher_.find_unexpected(recv.peer, recv.tag);
  if (message == nullptr) return matcher_.post(recv);
  Peer& peer = peer_of(message->source);
  if (!match(recv, peer, message->packet)) return;
  if (message->packet.type == Packet::Type::eager && !fill(recv, message->data().first(message->filled), true)) {
    peer.eager_unexpected = nullptr;
    peer.eager_recv = &recv;
  }
  matcher_.erase(*message);
  if (has_output(peer)) flush(peer);
}

std::optional<Received> Protocol::peek(int source, std::int64_t tag) {
  const Unexpected* const message = matcher_.find_unexpected(source, tag);
  if (message == nullptr) return std::nullopt;
  return Received{message->source, message->packet.bytes, message->packet.tag};
}

/// Reads what a local peer has written, and returns whether there was anything. It stops once the last request has
/// ended: a later message is cheaper to read from the ring when its recv has been posted.
bool Protocol::drain(Peer& peer) {
  shm::RingReader& ring = peer.connection.reader();
  std::size_t packets = 0;
  for (; packets < setup_.layout.ring_cells() && (!pending_.empty() || ended_.empty()) && ring.has_packet();
       ++packets) {
    Packet packet;
    const ConstBytes payload = ring.read(packet);
    receive(peer, packet, payload);
    if (payload.size() >= least_owned_) shm::take_line_ownership(payload);
    if (ring.free_read_packets()) peer.connection.notify();
  }
  return packets > 0;
}

void Protocol::receive(Peer& peer, const Packet& packet, ConstBytes payload) {
  const std::string_view text(reinterpret_cast<const char*>(payload.data()), payload.size());
  Request* const filling = peer.receiving_data.front();
  switch (packet.type) {
    case Packet::Type::eager:
    case Packet::Type::rts: return receive_message(peer, packet, payload);
    case Packet::Type::fragment: return receive_fragment(peer, payload);
    case Packet::Type::credit:
      check_wire(packet.bytes <= peer.credit_used);
      peer.credit_used -= packet.bytes;
      return;
    case Packet::Type::cts: {
      const auto rts = sends_by_id_.extract(packet.id);
      check_wire(!rts.empty() && rts.mapped()->peer == peer.rank);
      rts.mapped()->invitation = text;
      return peer.sending_data.push_back(rts.mapped()->in_queue);
    }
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
  }
  check_wire(false);
}

/// For the first packet of a message, eager or RTS.
void Protocol::receive_message(Peer& peer, const Packet& packet, ConstBytes payload) {
  const bool eager = packet.type == Packet::Type::eager;
  check_wire(packet.tag != any_tag && packet.dtype <= Dtype::complex128);
  check_wire(peer.eager_recv == nullptr && peer.eager_unexpected == nullptr);
  check_wire(!eager || packet.bytes <= peer.connection.max_payload());
  for (;;) {
    Request* const recv = matcher_.take_posted(peer.rank, packet.tag);
    if (recv == nullptr) break;
    if (!match(*recv, peer, packet)) continue;
    if (eager && !fill(*recv, payload, true)) peer.eager_recv = recv;
    return;
  }
  Unexpected& message = matcher_.add_unexpected(peer.rank, packet);
  if (!eager) return;
  peer.eager_unexpected = &message;
  receive_fragment(peer, payload);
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
bool Protocol::match(Request& recv, Peer& peer, const Packet& packet) {
  const bool probe = recv.operation == Operation::probe;
  if (!probe && (!same_type(recv.buffer, packet) || packet.bytes > recv.bytes)) {
    end(recv, setup_.refusal(recv, why_it_does_not_fit(recv.buffer, packet, peer.rank)));
    return false;
  }
  recv.peer = peer.rank;
  recv.tag = packet.tag;
  recv.bytes = packet.bytes;
  recv.id = packet.id;
  if (probe) {
    end(recv);
  } else if (packet.type == Packet::Type::rts) {
    peer.cts_to_send.push_back(recv.in_queue);
  } else {
    peer.credit_to_return += cost_of(packet.bytes);
  }
  return !probe;
}

/// Writes the next bytes of its message to `recv`, and returns whether those were the last.
bool Protocol::fill(Request& recv, ConstBytes next, bool eager) {
  check_wire(next.size() <= recv.bytes - recv.moved);
  if (!recv.device) {
    put(bytes_of(recv.buffer).data() + recv.moved, next);
  } else {
    eager ? recv.device->write_when_ready(next) : recv.device->write(next);
  }
  recv.moved += next.size();
  if (recv.moved < recv.bytes) return false;
  recv.device ? leave_to_device(recv) : end(recv);
  return true;
}

}  // namespace colligo::p2p
