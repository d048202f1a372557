#include "transport/tcp/tcp.hpp"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <colligo/error.hpp>
#include <cstring>
#include <system_error>

namespace colligo::transport {
namespace {

constexpr std::size_t length_bytes = sizeof(std::uint32_t);

// An epoll event's data is `accept_queue_event`, or `peer << 2` with a bit for the direction that the socket carries.
constexpr std::uint64_t outbound = 1;
constexpr std::uint64_t inbound = 2;
constexpr std::uint64_t accept_queue_event = 0;

template <class Queue>
bool break_all(Queue& queue, const std::string& reason) {
  for (const auto& entry : queue) *entry.request = {Request::State::broken, 0, reason};
  const bool any = !queue.empty();
  queue.clear();
  return any;
}

}  // namespace

TcpTransport::TcpTransport(std::shared_ptr<control::ConnectionManager> connections, std::uint64_t key, int rank,
                           Mode mode)
    : connections_(std::move(connections)),
      key_(key),
      rank_(rank),
      mode_(mode),
      accept_queue_(connections_->open(key)),
      poller_(checked(epoll_create1(EPOLL_CLOEXEC), "create a poller")) {
  epoll_event event{EPOLLIN, {.u64 = accept_queue_event}};
  checked(epoll_ctl(poller_.get(), EPOLL_CTL_ADD, accept_queue_->descriptor(), &event), "watch for connections");
}

void TcpTransport::connect(std::vector<int> ranks) { ranks_ = std::move(ranks); }

void TcpTransport::connect(const std::vector<std::string>& addresses, int /*self*/) {
  for (const std::string& address : addresses) ranks_.push_back(std::stoi(address));
}

void TcpTransport::admit(control::ConnectionManager::Arrival arrival) {
  const auto known = std::ranges::find(ranks_, arrival.rank);
  if (known == ranks_.end()) return;
  const auto index = static_cast<std::uint64_t>(known - ranks_.begin());
  Peer& peer = peers_[static_cast<int>(index)];
  if (arrival.own_fault) throw Error("cannot open a socket:" + arrival.failure);
  if (!arrival.socket) {
    peer.out_ended = "cannot be reached:" + arrival.failure;
    peer.dial_error = arrival.error;
    if (!peer.linked) peer.peer_state = PeerState::unreachable;
    return;
  }
  // Only a socket that this end never writes gets the host timeout. On a socket that it writes, the timeout would also
  // fire when the reading process is merely stopped.
  mode_ == Mode::heartbeats && !arrival.dialled ? arrival.socket.expect_answers(connections_->host_timeout())
                                                : arrival.socket.extend_timeout();

  control::Socket& socket = arrival.dialled ? peer.out : peer.in;
  socket = std::move(arrival.socket);
  if (!arrival.dialled && peer.linked) {  // The peer has reconnected. Drop what is left of the old connection.
    peer.reader = {};
    peer.length.reset();
    peer.received = 0;
    peer.in_ended.clear();
  }
  peer.linked = peer.linked || !arrival.dialled;
  epoll_event event{EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET,
                    {.u64 = index << 2 | (arrival.dialled ? outbound : inbound)}};
  checked(epoll_ctl(poller_.get(), EPOLL_CTL_ADD, socket.get(), &event), "watch a connection");
}

void TcpTransport::send(int peer, std::span<const std::byte> message, Request& request) {
  Peer& state = peers_[peer];
  if (!std::exchange(state.dialled, true))
    connections_->dial(ranks_[peer], key_, accept_queue_, mode_ == Mode::heartbeats);
  state.sends.push_back({static_cast<std::uint32_t>(message.size()), message.data(), &request});
  write(state);
}

void TcpTransport::recv(int peer, std::span<std::byte> buffer, Request& request) {
  Peer& state = peers_[peer];
  state.recvs.push_back({buffer, &request});
  read(state);
}

int TcpTransport::probe() {
  // Round-robin, so that a busy peer does not starve the others.
  auto next = peers_.upper_bound(probed_);
  for (std::size_t looked = 0; looked < peers_.size(); ++looked, ++next) {
    if (next == peers_.end()) next = peers_.begin();
    Peer& peer = next->second;
    if (peer.recvs.empty() && (!peer.reader.unread().empty() || read_ahead(peer))) return probed_ = next->first;
  }
  return -1;
}

bool TcpTransport::reconnect(int peer) {
  Peer& state = peers_[peer];
  state.dialled = state.writable = false;
  state.sent = 0;
  state.out_ended.clear();
  return true;
}

bool TcpTransport::hears(int peer) {
  Peer& state = peers_[peer];
  if (state.recvs.empty() && state.reader.unread().empty()) read_ahead(state);
  // A connection counts only once it has delivered data. Before that, it may be sitting in the accept queue of a rank
  // that will never use it.
  return (state.reader.total() > 0 && state.in_ended.empty()) || !state.reader.unread().empty();
}

bool TcpTransport::is_ending(int peer) {
  using namespace std::chrono_literals;
  const auto& socket = peers_[peer].in;
  return socket && socket.has_missed_probes() && socket.silence() > connections_->host_timeout() - 2500ms;
}

bool TcpTransport::progress() {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(poller_.get(), events.data(), events.size(), 0);
  bool moved = false;
  for (int i = 0; i < count; ++i) {
    const std::uint64_t about = events[i].data.u64;
    if (about == accept_queue_event) {
      for (control::ConnectionManager::Arrival& arrival : accept_queue_->take()) admit(std::move(arrival));
      moved = true;
      continue;
    }
    Peer& peer = peers_[static_cast<int>(about >> 2)];
    const bool ended = (events[i].events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
    if ((about & outbound) != 0) peer.writable = true;
    if ((about & inbound) != 0) {
      peer.reader.mark_readable(ended);
    } else if (ended && peer.out_ended.empty()) {
      int error = 0;
      socklen_t size = sizeof error;
      getsockopt(peer.out.get(), SOL_SOCKET, SO_ERROR, &error, &size);
      peer.out_ended = note_end(peer, error);
    }
  }
  for (auto& entry : peers_) {
    if (write(entry.second)) moved = true;
    if (read(entry.second)) moved = true;
  }
  return moved;
}

std::string TcpTransport::note_end(Peer& peer, int error) const {
  // A close or a reset shows that the peer's host is up, so the process has died. The exception is a reset after missed
  // keepalive probes: the peer's kernel dropped the connection during a network partition.
  const bool reset = error == ECONNRESET || error == EPIPE;
  const bool was_silent = reset && mode_ == Mode::heartbeats && peer.in && peer.in.has_missed_probes();
  const bool answered = error == 0 || (reset && !was_silent);
  peer.peer_state = answered ? PeerState::died : PeerState::cut_off;
  return was_silent ? "is cut off: " + std::generic_category().message(error) : describe_end(error);
}

bool TcpTransport::write(Peer& peer) {
  bool moved = false;
  while (!peer.sends.empty() && peer.writable && peer.out_ended.empty()) {
    Send& send = peer.sends.front();
    const std::size_t offset = payload_offset(length_bytes, send.length);
    const ConstBytes rest = ConstBytes(send.data, send.length).subspan(std::max(peer.sent, offset) - offset);
    const ssize_t count = write_frame(peer.out, header_bytes(send.length), offset, peer.sent, rest);
    if (count < 0) {
      if (errno != EAGAIN) peer.out_ended = note_end(peer, errno);
      peer.writable = false;
      break;
    }
    moved = true;
    peer.sent += count;
    if (peer.sent < offset + send.length) continue;
    send.request->state = Request::State::done;
    peer.sends.pop_front();
    peer.sent = 0;
  }
  if (!peer.out_ended.empty()) peer.out = {};
  return (!peer.out_ended.empty() && break_all(peer.sends, peer.out_ended)) || moved;
}

/// Call after reading: records it if the input has ended.
void TcpTransport::check_input(Peer& peer) const {
  if (peer.reader.end() && peer.in_ended.empty()) peer.in_ended = note_end(peer, *peer.reader.end());
}

bool TcpTransport::read_ahead(Peer& peer) {
  const bool moved = peer.reader.read_ahead(peer.in);
  check_input(peer);
  return moved;
}

/// Reads the available part of the message for the first posted recv. Returns whether it made progress.
bool TcpTransport::take_message(Peer& peer) {
  const Recv& recv = peer.recvs.front();
  if (!peer.length) {
    if (peer.reader.unread().size() < length_bytes) return read_ahead(peer);
    std::uint32_t length = 0;
    std::memcpy(&length, peer.reader.unread().data(), length_bytes);
    if (length > recv.buffer.size()) {
      peer.in_ended = "has sent a message that is too long";
      peer.reader.stop();
      return false;
    }
    const std::size_t offset = payload_offset(length_bytes, length);
    if (peer.reader.unread().size() < offset) return read_ahead(peer);
    peer.reader.skip(offset);
    peer.length = length;
  }

  const std::span<std::byte> rest = recv.buffer.first(*peer.length).subspan(peer.received);
  const std::size_t count = peer.reader.read(peer.in, rest);
  check_input(peer);
  peer.received += count;
  if (count < rest.size()) return count > 0;

  *recv.request = {Request::State::done, std::exchange(peer.received, 0), {}};
  peer.length.reset();
  peer.recvs.pop_front();
  return true;
}

bool TcpTransport::read(Peer& peer) {
  bool moved = false;
  while (!peer.recvs.empty() && take_message(peer)) moved = true;
  // Once an inbound connection has opened, only its end fails the recvs: messages may still arrive on it after the
  // outbound connection has ended.
  const std::string& ended = peer.linked ? peer.in_ended : peer.out_ended;
  if (!peer.in_ended.empty()) peer.in = {};
  if (ended.empty() || peer.recvs.empty()) return moved;
  // The peer may have connected, sent and closed before its connection was admitted here. `progress` admits it first.
  if (!peer.linked && connections_->has_arrivals(*accept_queue_)) return moved;
  break_all(peer.recvs, ended);
  peer.reader.skip(peer.reader.unread().size());  // Drop the truncated message.
  return true;
}

}  // namespace colligo::transport
