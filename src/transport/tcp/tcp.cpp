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

constexpr std::size_t ahead_bytes = 4096;
constexpr std::size_t length_bytes = sizeof(std::uint32_t);

// The kernel copies with `rep movsb`, which on AMD's Zen 3 is ten times slower when the destination lies 1 to 31 bytes
// further into its page than the source. Large buffers and the kernel's both start near the top of a page, so a long
// message is preceded by padding that keeps them apart.
constexpr std::size_t padded_head_bytes = 320;
constexpr std::size_t head_bytes(std::uint32_t length) {
  return length < (32 << 10) ? length_bytes : padded_head_bytes;
}

// An epoll event's data is `accept_queue_event`, or `peer << 2` with a bit for each direction that the socket carries.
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

void TcpTransport::need_link(int peer, Peer& state, bool sending) {
  const bool dials = mode_ == Mode::paired ? rank_ < ranks_[peer] : sending;
  if (dials && !std::exchange(state.dialled, true))
    connections_->dial(ranks_[peer], key_, accept_queue_, mode_ == Mode::heartbeats);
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

  const std::uint64_t directions = mode_ == Mode::paired ? outbound | inbound : arrival.dialled ? outbound : inbound;
  const auto socket = std::make_shared<control::Socket>(std::move(arrival.socket));
  if ((directions & outbound) != 0) peer.out = socket;
  if ((directions & inbound) != 0) peer.in = socket;
  peer.linked = peer.linked || peer.in;
  epoll_event event{EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, {.u64 = index << 2 | directions}};
  checked(epoll_ctl(poller_.get(), EPOLL_CTL_ADD, socket->get(), &event), "watch a connection");
}

void TcpTransport::send(int peer, std::span<const std::byte> message, Request& request) {
  Peer& state = peers_[peer];
  need_link(peer, state, true);
  state.sends.push_back({static_cast<std::uint32_t>(message.size()), message.data(), &request});
  write(state);
}

void TcpTransport::recv(int peer, std::span<std::byte> buffer, Request& request) {
  Peer& state = peers_[peer];
  need_link(peer, state, false);
  state.recvs.push_back({buffer, &request});
  read(state);
}

int TcpTransport::probe() {
  // Round-robin, so that a busy peer does not starve the others.
  auto next = peers_.upper_bound(probed_);
  for (std::size_t looked = 0; looked < peers_.size(); ++looked, ++next) {
    if (next == peers_.end()) next = peers_.begin();
    Peer& peer = next->second;
    if (peer.recvs.empty() && (!peer.unread.empty() || read_ahead(peer))) return probed_ = next->first;
  }
  return -1;
}

bool TcpTransport::hears(int peer) {
  Peer& state = peers_[peer];
  if (state.recvs.empty() && state.unread.empty()) read_ahead(state);
  if (mode_ == Mode::paired && state.dialled && !state.linked) return state.out_ended.empty();
  // A connection counts only once it has delivered data. Before that, it may be sitting in the accept queue of a rank
  // that will never use it.
  return (state.has_spoken && state.in_ended.empty()) || !state.unread.empty();
}

bool TcpTransport::is_ending(int peer) {
  using namespace std::chrono_literals;
  const auto& socket = peers_[peer].in;
  return socket && socket->has_missed_probes() && socket->silence() > connections_->host_timeout() - 2500ms;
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
      peer.readable = true;
      peer.hung_up = peer.hung_up || ended;
    } else if (ended && peer.out_ended.empty()) {
      int error = 0;
      socklen_t size = sizeof error;
      getsockopt(peer.out->get(), SOL_SOCKET, SO_ERROR, &error, &size);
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
  const bool was_silent = reset && mode_ == Mode::heartbeats && peer.in && peer.in->has_missed_probes();
  const bool answered = error == 0 || (reset && !was_silent);
  peer.peer_state = answered ? PeerState::died : PeerState::cut_off;
  return answered ? "has closed its connection" : "is cut off: " + std::generic_category().message(error);
}

bool TcpTransport::write(Peer& peer) {
  bool moved = false;
  while (!peer.sends.empty() && peer.writable && peer.out_ended.empty()) {
    Send& send = peer.sends.front();
    std::array<std::byte, padded_head_bytes> head{};
    std::memcpy(head.data(), &send.length, length_bytes);
    const std::size_t in_head = std::min(peer.sent, head_bytes(send.length));
    const std::size_t in_data = peer.sent - in_head;
    std::array<iovec, 2> parts{{{head.data() + in_head, head_bytes(send.length) - in_head},
                                {const_cast<std::byte*>(send.data) + in_data, send.length - in_data}}};
    const msghdr header{nullptr, 0, parts.data(), parts.size(), nullptr, 0, 0};
    const ssize_t count = sendmsg(peer.out->get(), &header, MSG_NOSIGNAL);
    if (count < 0) {
      if (errno != EAGAIN) peer.out_ended = note_end(peer, errno);
      peer.writable = false;
      break;
    }
    moved = true;
    peer.sent += count;
    if (peer.sent < head_bytes(send.length) + send.length) continue;
    send.request->state = Request::State::done;
    peer.sends.pop_front();
    peer.sent = 0;
  }
  if (!peer.out_ended.empty()) peer.out.reset();
  return (!peer.out_ended.empty() && break_all(peer.sends, peer.out_ended)) || moved;
}

std::size_t TcpTransport::read_some(Peer& peer, std::span<std::byte> into) {
  if (!peer.readable || !peer.in_ended.empty()) return 0;
  const ssize_t count = ::recv(peer.in->get(), into.data(), into.size(), 0);
  if (count == 0 || (count < 0 && errno != EAGAIN)) peer.in_ended = note_end(peer, count == 0 ? 0 : errno);
  if (count > 0) peer.has_spoken = true;
  // A short read has drained the socket, and new data will raise another edge-triggered event. A hang-up that was
  // already reported will not, so in that case keep reading until end of file.
  if (count < std::ssize(into) && !peer.hung_up) peer.readable = false;
  return std::max<ssize_t>(count, 0);
}

bool TcpTransport::read_ahead(Peer& peer) {
  if (!peer.readable) return false;
  peer.ahead.resize(ahead_bytes);
  const std::size_t kept = peer.unread.size();
  if (kept > 0) std::memmove(peer.ahead.data(), peer.unread.data(), kept);
  peer.unread = std::span(peer.ahead).first(kept + read_some(peer, std::span(peer.ahead).subspan(kept)));
  return peer.unread.size() > kept;
}

/// Reads the available part of the message for the first posted recv. Returns whether it made progress.
bool TcpTransport::take_message(Peer& peer) {
  const Recv& recv = peer.recvs.front();
  if (!peer.length) {
    if (peer.unread.size() < length_bytes) return read_ahead(peer);
    std::uint32_t length = 0;
    std::memcpy(&length, peer.unread.data(), length_bytes);
    if (length > recv.buffer.size()) {
      peer.in_ended = "has sent a message that is too long";
      peer.unread = {};
      return false;
    }
    if (peer.unread.size() < head_bytes(length)) return read_ahead(peer);
    peer.unread = peer.unread.subspan(head_bytes(length));
    peer.length = length;
  }

  const std::span<std::byte> rest = recv.buffer.first(*peer.length).subspan(peer.received);
  std::size_t count = std::min(rest.size(), peer.unread.size());
  std::ranges::copy(peer.unread.first(count), rest.begin());
  peer.unread = peer.unread.subspan(count);
  if (count < rest.size()) count += read_some(peer, rest.subspan(count));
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
  if (!peer.in_ended.empty()) peer.in.reset();
  if (ended.empty() || peer.recvs.empty()) return moved;
  // The peer may have connected, sent and closed before its connection was admitted here. `progress` admits it first.
  if (!peer.linked && connections_->has_arrivals(*accept_queue_)) return moved;
  break_all(peer.recvs, ended);
  peer.unread = {};  // Drop the truncated message.
  return true;
}

}  // namespace colligo::transport
