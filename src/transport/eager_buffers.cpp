#include "transport/eager_buffers.hpp"

namespace colligo::transport {

std::uint64_t EagerBuffers::post(int peer, std::size_t length, const std::function<void(std::byte*)>& fill) {
  Letter fresh(length);
  fill(fresh.data.get());
  Peer& state = peers_[peer];
  Letter& letter = state.outgoing.emplace_back(std::move(fresh));
  outgoing_bytes_ += length + sizeof letter;
  transport_->send(peer, {letter.data.get(), length}, letter.request);
  reap(state);
  return ++state.posted;
}

bool EagerBuffers::reap(Peer& peer) {
  bool any = false;
  for (; !peer.outgoing.empty() && peer.outgoing.front().request.state != Request::State::pending; any = true) {
    const Letter& letter = peer.outgoing.front();
    if (letter.request.state == Request::State::broken) peer.send_trouble = letter.request.reason;
    if (peer.send_trouble.empty()) ++peer.dispatched;
    outgoing_bytes_ -= letter.length + sizeof letter;
    peer.outgoing.pop_front();
  }
  return any;
}

void EagerBuffers::expect(int index, Peer& peer) {
  peer.incoming = std::make_unique<Letter>(max_length_);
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
    if (peer.watched && !peer.incoming && peer.recv_trouble.empty()) expect(index, peer);
    if (!peer.incoming || peer.incoming->request.state == Request::State::pending) continue;
    const std::unique_ptr<Letter> letter = std::move(peer.incoming);
    if (letter->request.state == Request::State::done) {
      read(index, {letter->data.get(), letter->request.bytes});
      moved = true;
    } else if (peer.recv_trouble.empty()) {
      peer.recv_trouble = letter->request.reason;
      moved = true;
    }
  }
  return moved;
}

}  // namespace colligo::transport
