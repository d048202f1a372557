// The life of a request, and the progress loop. send.cpp writes packets, and receive.cpp reads them.
#include "p2p/protocol.hpp"

#include <algorithm>
#include <cstring>

namespace colligo::p2p {

Protocol::Protocol(Setup setup)
    : setup_(std::move(setup)), credit_limit_(std::min(512 << 10, (2 << 20) / setup_.size)), by_rank_(setup_.size) {
  const auto own = static_cast<int>(std::ranges::find(setup_.locals, setup_.rank) - setup_.locals.begin());
  for (int local_rank = 0; local_rank < std::ssize(setup_.locals); ++local_rank) {
    const int rank = setup_.locals[local_rank];
    by_rank_[rank] = peers_.emplace_back(new Peer{rank, {setup_.layout, own, local_rank}}).get();
  }
}

Protocol::Peer& Protocol::peer_of(int rank) {
  Peer*& peer = by_rank_[rank];
  if (peer == nullptr) peer = peers_.emplace_back(new Peer{rank, {network_, rank}}).get();
  return *peer;
}

void Protocol::add(Request& request) {
  request.serial = next_serial_++;
  pending_.push_back(request.in_pending);
}

void Protocol::start(Request& request) {
  if (!request.sending()) return post_recv(request);
  peer_of(request.peer).unsent.push_back(request.in_queue);
  progress();  // Not only this send's: credit, room or a CTS may have come that earlier sends are waiting for.
}

void Protocol::end(Request& request, std::exception_ptr error) {
  request.error = std::move(error);
  request.in_pending.unlink();
  ended_.push_back(request.in_queue);
}

bool Protocol::progress() {
  awaits_device_ = false;
  bool moved = network_ && network_->progress([this](int source, ConstBytes bytes) {
    Packet packet;
    check_wire(bytes.size() >= sizeof packet);
    std::memcpy(&packet, bytes.data(), sizeof packet);
    if (!failed_) receive(peer_of(source), packet, bytes.subspan(sizeof packet));
  });
  if (failed_) return moved;

  const std::size_t locals = setup_.locals.size();
  for (std::size_t step = 0, index = first_polled_; step < locals; ++step) {
    Peer& peer = *peers_[index];
    index = index + 1 < locals ? index + 1 : 0;
    if (!peer.connection.reader().has_packet() || !drain(peer)) continue;
    moved = true;
    first_polled_ = index;
  }
  for (const auto& peer : peers_) {
    if (has_output(*peer) && flush(*peer)) moved = true;
  }
  if (!on_device_.empty() && end_device_transfers()) moved = true;
  return moved;
}

void Protocol::ask_peers_for_progress() {
  for (const auto& peer : peers_) {
    if (!peer->unsent.empty() || !peer->awaiting_cts.empty() || !peer->sending_data.empty() ||
        !peer->receiving_data.empty()) {
      peer->connection.ask_for_progress();
    }
  }
}

/// Returns `done`, an answer of a `DeviceBuffer`. If that is no, notes that it must be asked again soon.
bool Protocol::note_device_answer(bool done) {
  awaits_device_ = awaits_device_ || !done;
  return done;
}

void Protocol::leave_to_device(Request& request) {
  request.on_device = true;
  on_device_.push_back(request.in_queue);
  awaits_device_ = true;
}

bool Protocol::end_device_transfers() {
  bool any = false;
  for (auto next = on_device_.begin(); next != on_device_.end();) {
    Request& request = *next;
    ++next;
    if (!note_device_answer(request.device->finished())) continue;
    end(request);
    any = true;
  }
  return any;
}

void Protocol::cancel_unmatched(const std::exception_ptr& error) {
  Queue unmatched;
  matcher_.take_all_posted(unmatched);
  while (Request* recv = unmatched.front()) end(*recv, error);
}

void Protocol::fail(const std::exception_ptr& error) {
  failed_ = true;
  while (Request* request = pending_.front()) end(*request, error);
}

}  // namespace colligo::p2p
