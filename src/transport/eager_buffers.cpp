#include "transport/eager_buffers.hpp"

namespace colligo::transport {

std::uint64_t EagerBuffers::post(int peer, std::size_t length, const std::function<void(std::byte*)>& fill) {
  EagerBuffer fresh(length);
  fill(fresh.data.get());
  Peer& state = peers_[peer];
  EagerBuffer& message_buffer = state.outgoing.emplace_back(std::move(fresh));
  outgoing_bytes_ += length + sizeof message_buffer;
  transport_->send(peer, {message_buffer.data.get(), length}, message_buffer.request);
  reap(state);
  return ++state.posted;
}

bool EagerBuffers::reap(Peer& peer) {
  bool any = false;
  for (; !peer.outgoing.empty() && peer.outgoing.front().request.state != Request::State::pending; any = true) {
    const EagerBuffer& message_buffer = peer.outgoing.front();
    if (message_buffer.request.state == Request::State::broken) peer.send_error = message_buffer.request.reason;
    if (peer.send_error.empty()) ++peer.dispatched;
    outgoing_bytes_ -= message_buffer.length + sizeof message_buffer;
    peer.outgoing.pop_front();
  }
  return any;
}

bool EagerBuffers::reconnect(int peer) {
  Peer& state = peers_[peer];
  reap(state);
  if (!state.outgoing.empty() || !transport_->reconnect(peer)) return false;
  state.send_error.clear();
  state.dispatched = state.posted;
  return true;
}

void EagerBuffers::expect(int index, Peer& peer) {
  peer.incoming = std::make_unique<EagerBuffer>(max_length_);
  transport_->recv(index, {peer.incoming->data.get(), max_length_}, peer.incoming->request);
}

bool EagerBuffers::progress(const Reader& read) {
  bool moved = transport_->progress();
  for (int index = transport_->probe(); index >= 0 && !peers_[index].incoming; index = transport_->probe()) {
    expect(index, peers_[index]);
    moved = true;
  }
  for (auto& [index, peer] : peers_) {
    if (reap(peer)) moved = true;
    if (peer.watched && !peer.incoming && peer.recv_error.empty()) expect(index, peer);
    if (!peer.incoming || peer.incoming->request.state == Request::State::pending) continue;
    const std::unique_ptr<EagerBuffer> message_buffer = std::move(peer.incoming);
    if (message_buffer->request.state == Request::State::done) {
      read(index, {message_buffer->data.get(), message_buffer->request.bytes});
      moved = true;
    } else if (peer.recv_error.empty()) {
      peer.recv_error = message_buffer->request.reason;
      moved = true;
    }
  }
  return moved;
}

}  // namespace colligo::transport
