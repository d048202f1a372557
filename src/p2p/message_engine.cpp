#include "p2p/message_engine.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <cstring>
#include <set>

namespace colligo::p2p {
namespace {

constexpr std::size_t longest_letter = 128 << 10;
constexpr std::size_t max_hang_detectors = 16;

/// A receiver keeps whole messages, with some bookkeeping, until they are asked for. So a sender needs credit.
std::size_t cost_of(std::size_t bytes) { return bytes + 128; }

ConstBytes bytes_in(const std::string& text) { return std::as_bytes(std::span(text)); }

bool listens_to(const Transfer& recv, int source) { return recv.peer == any_source || recv.peer == source; }

std::string subject_of(const Transfer& transfer, int self) {
  const std::string peer = transfer.peer == any_source ? "any source" : std::to_string(transfer.peer);
  return transfer.sending ? fmt::format("send from {} to {} with tag {}", self, peer, transfer.tag)
                          : fmt::format("recv on {} from {} with tag {}", self, peer, transfer.tag);
}

/// Why `buffer` cannot take the message, or nothing.
std::string misfit(const Buffer& buffer, const shm::Frame& frame, int source) {
  if (frame.dtype != buffer.dtype && frame.dtype != Dtype::bytes && buffer.dtype != Dtype::bytes) {
    return fmt::format("the message from rank {} is {}, but the buffer is {}", source, name(frame.dtype),
                       name(buffer.dtype));
  }
  if (frame.bytes > buffer.size_bytes()) {
    return fmt::format("the message from rank {} is longer than the buffer: {} bytes for {}", source, frame.bytes,
                       buffer.size_bytes());
  }
  return {};
}

}  // namespace

MessageEngine::MessageEngine(fault::CommState& comm_state, const std::atomic<int>& waiters)
    : comm_state_(comm_state), waiters_(waiters), credit_(std::min(512 << 10, (2 << 20) / comm_state.size())) {
  const int own = comm_state.local_rank(comm_state.rank());
  for (const int rank : comm_state.locals()) {
    peer_of(rank).out.emplace(comm_state.layout(), own, comm_state.local_rank(rank));
    peer_of(rank).in.emplace(comm_state.layout(), comm_state.local_rank(rank), own);
  }
}

MessageEngine::Peer& MessageEngine::peer_of(int rank) {
  const auto known = peers_.find(rank);
  return known != peers_.end() ? known->second : peers_.emplace(rank, Peer{rank}).first->second;
}

void MessageEngine::tune(const shm::Tuning& tuning) {
  const std::lock_guard lock(mutex_);
  least_claimed_ = tuning.least_claimed;
}

void MessageEngine::connect(std::unique_ptr<transport::Transport> transport) {
  const std::lock_guard lock(mutex_);
  letters_.emplace(std::move(transport), longest_letter);
}

int MessageEngine::arm() {
  const std::lock_guard lock(mutex_);
  return letters_ ? letters_->transport().arm() : transport::Transport::silent;
}

void MessageEngine::disconnect() {
  const std::lock_guard lock(mutex_);
  letters_.reset();
}

template <class Visit>
void MessageEngine::for_each_list(Visit visit) {
  for (auto& entry : peers_) {
    Peer& peer = entry.second;
    for (List* list : {&peer.unsent, &peer.offered, &peer.granted, &peer.leaving, &peer.matched, &peer.filling}) {
      visit(*list);
    }
  }
  for (auto& entry : posted_) visit(entry.second);
}

/// Runs `action` under the lock, then tells the owners of the transfers that ended, outside it.
template <class Action>
void MessageEngine::locked(Action action) {
  List ended;
  {
    const std::lock_guard lock(mutex_);
    // Asked before the action, so that what peers sent before the failure still arrives.
    bool failed = comm_state_.failed();
    try {
      action();
    } catch (const std::exception& error) {
      comm_state_.abort(error.what());
      failed = true;
    }
    if (failed) {
      closed_ = comm_state_.error();
      const auto end_all = [&](List& list) {
        while (!list.empty()) end(list, list.begin(), closed_);
      };
      for_each_list(end_all);
      end_all(on_device_);
      posted_.clear();
      offers_.clear();
      peers_.clear();
    }
    ended.swap(ended_);
  }
  if (ended.empty()) return;
  // First, because `on_end` may release the group's last handle, whose shutdown waits for these to reach zero.
  for (Pending& transfer : ended) {
    transfer.device.reset();
    --(transfer.sending ? sends_ : receives_);
  }
  for (const Pending& transfer : ended) transfer.on_end({transfer.peer, transfer.bytes}, transfer.error);
  wakeup().notify();
}

void MessageEngine::end(List& list, List::iterator transfer, std::exception_ptr error) {
  if (error && comm_state_.failed()) comm_state_.publish_root_cause();
  hang_detectors_.erase(transfer->serial);
  transfer->error = std::move(error);
  ended_.splice(ended_.end(), list, transfer);
}

void MessageEngine::submit(Transfer transfer) {
  List fresh;
  Pending& pending = fresh.emplace_back(std::move(transfer));
  ++(pending.sending ? sends_ : receives_);
  locked([&] {
    pending.begun = stopwatch_.read();
    pending.serial = submitted_++;
    // A short message would otherwise vanish into the ring of a rank that will never read it.
    if (pending.sending && !closed_ && comm_state_.gone(pending.peer)) {
      comm_state_.report(comm_state_.lost(subject_of(pending, comm_state_.rank()), {pending.peer}));
    }
    if (closed_ || comm_state_.failed()) return end(fresh, fresh.begin(), closed_ ? closed_ : comm_state_.error());
    if (pending.sending) {
      List& unsent = peer_of(pending.peer).unsent;
      unsent.splice(unsent.end(), fresh);
    } else {
      post_recv(fresh);
    }
    exchange();
  });
}

bool MessageEngine::progress() {
  bool moved = false;
  locked([&] {
    moved = exchange();
    if (next_inspection_.passed()) inspect();
  });
  return moved;
}

bool MessageEngine::exchange() {
  awaits_device_ = false;
  bool moved = letters_ && letters_->progress([this](int source, ConstBytes letter) {
    shm::Frame frame;
    if (letter.size() >= sizeof frame) std::memcpy(&frame, letter.data(), sizeof frame);
    check_wire(letter.size() == sizeof frame + frame.length);
    if (!peers_.empty()) accept(source, frame, letter.data() + sizeof frame);  // Else the group has failed.
  });
  for (auto& entry : peers_) {
    Peer& peer = entry.second;
    const bool drained = peer.in && peer.in->drain([&](const shm::Frame& frame, const std::byte* payload) {
      accept(peer.rank, frame, payload);
      if (frame.length >= least_claimed_) shm::take_line_ownership({payload, frame.length});
    });
    if (!push(peer) && !drained) continue;
    if (peer.in) comm_state_.layout().member(comm_state_.local_rank(peer.rank)).mail.notify();
    moved = true;
  }
  if (!on_device_.empty()) moved = end_device_transfers() || moved;
  if (awaits_device_ != polling_.load(std::memory_order_relaxed)) {
    polling_ = awaits_device_;
    if (awaits_device_) wakeup().notify();  // Whoever sleeps must now sleep less.
  }
  return moved;
}

/// Passes on the answer of a `DeviceBuffer`. If that is no, it is asked again soon.
bool MessageEngine::await_device(bool done) {
  awaits_device_ = awaits_device_ || !done;
  return done;
}

bool MessageEngine::end_device_transfers() {
  const std::size_t before = on_device_.size();
  for (auto next = on_device_.begin(); next != on_device_.end();) {
    const auto transfer = next++;
    if (await_device(transfer->device->finished())) end(on_device_, transfer);
  }
  return on_device_.size() < before;
}

/// For a recv that has got all of its message.
void MessageEngine::end_recv(List& list, List::iterator recv) {
  recv->device ? on_device_.splice(on_device_.end(), list, recv) : end(list, recv);
}

/// Sends `frame` with that payload, which is a part of `send` if there is one. Returns false if there is no room yet.
bool MessageEngine::write(Peer& peer, shm::Frame frame, ConstBytes payload, Pending* send) {
  frame.length = static_cast<std::uint32_t>(payload.size());
  if (peer.out) return peer.out->push(frame, [&](std::byte* to) { put(to, payload); });
  if (!letters_ || !letters_->has_room(peer.rank)) return false;
  const std::uint64_t letter = letters_->post(peer.rank, sizeof frame + frame.length, [&](std::byte* to) {
    std::memcpy(to, &frame, sizeof frame);
    put(to + sizeof frame, payload);
  });
  if (send != nullptr) send->last_letter = letter;
  return true;
}

/// Up to `limit` of the bytes that have not been sent. There are none while a device is still copying them.
ConstBytes MessageEngine::next_bytes(Pending& send, std::size_t limit) {
  if (!send.device) return window(bytes_of(send.buffer), send.moved, limit);
  const ConstBytes copied = send.device->read(send.moved);
  await_device(!copied.empty());
  return window(copied, 0, limit);
}

/// Whether the payload of a granted send is to go in `data` frames. False while a vendor's library may still take it.
bool MessageEngine::goes_through_host(Peer& peer, Pending& send) {
  if (!send.device || send.invitation.empty()) return true;
  if (send.proposed || !await_device(send.device->ready())) return false;
  const std::optional<std::string> proposal = send.device->propose(peer.rank, send.invitation);
  if (!proposal) send.invitation.clear();
  send.proposed = proposal && await_device(!proposal->empty());
  if (send.proposed) peer.control.emplace_back(shm::Frame{.type = shm::Frame::Type::propose}, *proposal);
  return !proposal;
}

/// Writes frames for `peer` while there is room: credit and grants, then envelopes, then payloads.
/// Returns whether anything happened.
bool MessageEngine::push(Peer& peer) {
  bool wrote = false;
  const std::size_t max_length = peer.out ? peer.out->max_length() : longest_letter - sizeof(shm::Frame);
  const auto advance = [&](Pending& transfer, shm::Frame::Type type, ConstBytes payload) {
    const shm::Frame frame{type, transfer.buffer.dtype, 0, transfer.tag, transfer.bytes, transfer.id};
    if (!write(peer, frame, payload, &transfer)) return false;
    if (transfer.sending) transfer.moved += payload.size();
    return wrote = true;
  };
  const auto write_control = [&] {
    while (!peer.control.empty() && write(peer, peer.control.front().first, bytes_in(peer.control.front().second))) {
      peer.control.pop_front();
      wrote = true;
    }
  };

  if (peer.owed > credit_ / 4 && write(peer, {.type = shm::Frame::Type::credit, .bytes = peer.owed}, {})) {
    peer.owed = 0;
    wrote = true;
  }
  write_control();
  while (!peer.matched.empty()) {
    Pending& recv = peer.matched.front();
    if (recv.device && !await_device(recv.device->ready())) break;
    const std::string invitation = recv.device ? recv.device->invite(recv.bytes) : "";
    if (!advance(recv, shm::Frame::Type::grant, bytes_in(invitation))) break;
    peer.filling.splice(peer.filling.end(), peer.matched, peer.matched.begin());
  }
  while (!peer.unsent.empty()) {
    const auto send = peer.unsent.begin();
    if (send->bytes <= max_length && peer.borrowed + cost_of(send->bytes) <= credit_) {
      const ConstBytes message = next_bytes(*send, max_length);
      if (message.size() < send->bytes || !advance(*send, shm::Frame::Type::message, message)) break;
      peer.borrowed += cost_of(send->bytes);
      peer.leaving.splice(peer.leaving.end(), peer.unsent, send);
    } else {
      send->id = next_id_++;
      if (!advance(*send, shm::Frame::Type::offer, {})) break;
      offers_.emplace(send->id, send);
      peer.offered.splice(peer.offered.end(), peer.unsent, send);
    }
  }
  // No more than one lap of the ring, so that one long message does not starve the other peers.
  for (int frames = 0; frames < shm::Ring::frames_per_lap && !peer.granted.empty(); ++frames) {
    const auto send = peer.granted.begin();
    if (!goes_through_host(peer, *send)) break;
    const ConstBytes next = next_bytes(*send, max_length);
    if ((next.empty() && send->bytes > 0) || !advance(*send, shm::Frame::Type::data, next)) break;
    if (send->moved == send->bytes) peer.leaving.splice(peer.leaving.end(), peer.granted, send);
  }
  write_control();
  // A send is over when its sender may exit: at once in a ring, and otherwise when the transport has taken it.
  while (!peer.leaving.empty() && (peer.out || peer.leaving.front().last_letter <= letters_->dispatched(peer.rank))) {
    end(peer.leaving, peer.leaving.begin());
    wrote = true;
  }
  return wrote;
}

void MessageEngine::accept(int source, const shm::Frame& frame, const std::byte* payload) {
  Peer& peer = peer_of(source);
  const std::string_view text(reinterpret_cast<const char*>(payload), frame.length);
  if (frame.type == shm::Frame::Type::credit) {
    peer.borrowed -= frame.bytes;
    return;
  }
  if (frame.type == shm::Frame::Type::grant) {
    const auto offer = offers_.extract(frame.id);
    check_wire(!offer.empty() && offer.mapped()->peer == source);
    offer.mapped()->invitation = text;
    peer.granted.splice(peer.granted.end(), peer.offered, offer.mapped());
    return;
  }
  if (frame.type == shm::Frame::Type::data) {
    check_wire(!peer.filling.empty() && frame.length <= peer.filling.front().bytes - peer.filling.front().moved);
    Pending& recv = peer.filling.front();
    const ConstBytes next(payload, frame.length);
    recv.device ? recv.device->write(next) : put(bytes_of(recv.buffer).data() + recv.moved, next);
    recv.moved += frame.length;
    if (recv.moved == recv.bytes) end_recv(peer.filling, peer.filling.begin());
    return;
  }
  if (frame.type == shm::Frame::Type::propose) {
    check_wire(!peer.filling.empty() && peer.filling.front().device && peer.filling.front().moved == 0);
    const bool accepted = peer.filling.front().device->accept(source, peer.filling.front().bytes, text);
    peer.control.emplace_back(shm::Frame{.type = shm::Frame::Type::answer, .bytes = accepted ? 1U : 0U}, "");
    if (accepted) on_device_.splice(on_device_.end(), peer.filling, peer.filling.begin());
    return;
  }
  if (frame.type == shm::Frame::Type::answer) {
    check_wire(!peer.granted.empty() && std::exchange(peer.granted.front().proposed, false));
    peer.granted.front().device->answered(frame.bytes != 0);
    if (frame.bytes != 0) on_device_.splice(on_device_.end(), peer.granted, peer.granted.begin());
    return;
  }

  check_wire(frame.length <= frame.bytes);
  bool delivered = false;
  if (const auto posted = posted_.find(frame.tag); posted != posted_.end()) {
    List& list = posted->second;
    for (auto next = list.begin(); !delivered && next != list.end();) {
      const auto recv = next++;
      delivered = listens_to(*recv, source) && deliver(list, recv, source, frame, payload);
    }
    if (list.empty()) posted_.erase(posted);
  }
  if (!delivered) arrived_[frame.tag].push_back({source, frame, {payload, payload + frame.length}});
}

/// Takes `recv` off its list. Returns false, and leaves the message for the next recv, if it does not fit.
bool MessageEngine::deliver(List& list, List::iterator recv, int source, const shm::Frame& frame,
                            const std::byte* payload) {
  if (const std::string why = misfit(recv->buffer, frame, source); !why.empty()) {
    end(list, recv,
        std::make_exception_ptr(InvalidArgument(comm_state_.headline(subject_of(*recv, comm_state_.rank()), why))));
    return false;
  }
  Peer& peer = peer_of(source);
  recv->peer = source;
  recv->bytes = frame.bytes;
  recv->id = frame.id;
  if (frame.type == shm::Frame::Type::offer) {
    peer.matched.splice(peer.matched.end(), list, recv);
  } else {
    const ConstBytes message(payload, frame.length);
    recv->device ? recv->device->write_whole(message) : put(bytes_of(recv->buffer).data(), message);
    peer.owed += cost_of(frame.length);
    end_recv(list, recv);
  }
  return true;
}

void MessageEngine::post_recv(List& fresh) {
  // On a list of the message engine's from here on, so that it is ended even if its device throws.
  const auto recv = fresh.begin();
  const std::int64_t tag = recv->tag;
  List& posted = posted_[tag];
  posted.splice(posted.end(), fresh);

  const auto arrived = arrived_.find(tag);
  if (arrived == arrived_.end()) return;
  auto& envelopes = arrived->second;
  const auto first = std::ranges::find_if(envelopes, [&](const Envelope& e) { return listens_to(*recv, e.source); });
  if (first == envelopes.end()) return;
  if (deliver(posted, recv, first->source, first->frame, first->payload.data())) envelopes.erase(first);
  if (envelopes.empty()) arrived_.erase(arrived);
  if (posted.empty()) posted_.erase(tag);
}

/// Whether there is no point in waiting for `rank` to receive, or to send.
bool MessageEngine::is_lost(int rank, bool as_receiver) {
  const bool afar = comm_state_.local_rank(rank) < 0;
  const bool severed = afar && letters_ && !letters_->send_trouble(rank).empty();
  const bool gone = comm_state_.gone(rank, as_receiver ? shm::Stage::closing : shm::Stage::left);
  if (!severed && !gone) return false;
  if (!afar || !letters_ || comm_state_.cut_off(rank)) return true;
  std::optional<Deadline>& last_word = peer_of(rank).last_word;
  if (!last_word) last_word.emplace(fault::CommState::news_delay);
  // A dial gives up on a silent host a little before the heartbeat does, which alone can say that it is cut off.
  if (!gone && Clock::now() < last_word->at() + 9 * fault::CommState::news_delay) return false;
  return last_word->passed() && (as_receiver || !letters_->transport().hears(rank));
}

void MessageEngine::inspect() {
  next_inspection_ = Deadline(tick);
  // Look for the departed first and for messages second: what a rank sent before it went still counts.
  std::set<std::pair<int, bool>> awaited;
  for_each_list([&](const List& list) {
    for (const Pending& transfer : list) awaited.emplace(transfer.peer, transfer.sending);
  });
  std::vector<int> others;
  for (int rank = 0; awaited.contains({any_source, false}) && rank < comm_state_.size(); ++rank) {
    if (rank != comm_state_.rank()) others.push_back(rank);
  }
  std::erase_if(awaited, [&](const std::pair<int, bool>& need) {
    if (need.first != any_source) return !is_lost(need.first, need.second);
    const auto lost = std::ranges::count_if(others, [&](int rank) { return is_lost(rank, false); });
    return others.empty() || lost < std::ssize(others);
  });
  exchange();

  for_each_list([&](const List& list) {
    for (const Pending& transfer : list) {
      if (!comm_state_.failed() && awaited.contains({transfer.peer, transfer.sending}))
        comm_state_.report(loss_of(transfer, others));
    }
  });
  if (!comm_state_.failed()) inquire(others);
}

/// The peer of `transfer` is lost; for a recv from any source, that is all the `others`.
fault::Failure MessageEngine::loss_of(const Pending& transfer, const std::vector<int>& others) {
  const std::string subject = subject_of(transfer, comm_state_.rank());
  if (transfer.peer != any_source) {
    if (comm_state_.gone(transfer.peer)) return comm_state_.lost(subject, {transfer.peer});
    return comm_state_.severed(subject, transfer.peer, letters_->send_trouble(transfer.peer));
  }
  std::vector<int> dead = others;
  std::erase_if(dead, [&](int rank) { return !comm_state_.died(rank); });
  return comm_state_.lost(subject, dead.empty() ? others : dead);
}

void MessageEngine::inquire(const std::vector<int>& others) {
  const Duration now = stopwatch_.read();
  std::map<int, const Pending*> urgent;
  for_each_list([&](const List& list) {
    for (const Pending& transfer : list) {
      const Pending*& first = urgent[transfer.peer];
      if (first == nullptr || transfer.left(now) < first->left(now)) first = &transfer;
    }
  });

  std::map<std::uint64_t, fault::HangDetector> earlier = std::exchange(hang_detectors_, {});
  std::multimap<Duration, const Pending*> by_urgency;
  for (const auto& entry : urgent) by_urgency.emplace(entry.second->left(now), entry.second);
  for (const auto& entry : by_urgency) {
    const Pending& transfer = *entry.second;
    if (hang_detectors_.size() == max_hang_detectors) break;
    if (now - transfer.begun < std::min(transfer.timeout, fault::HangDetector::threshold)) continue;
    hang_detectors_.insert(earlier.extract(transfer.serial));
    const fault::HangDetector::Config config{comm_state_.rank_map(), fault::Wait::message,
                                             subject_of(transfer, comm_state_.rank()), transfer.timeout};
    fault::HangDetector& hang_detector = hang_detectors_.try_emplace(transfer.serial, config).first->second;

    const bool any = transfer.peer == any_source;
    const std::vector<int> missing = !any             ? std::vector{transfer.peer}
                                     : others.empty() ? std::vector{comm_state_.rank()}
                                                      : others;
    const auto failure =
        hang_detector.poll_once({now - transfer.begun, missing, waiters_ > 0, std::chrono::microseconds(200)});
    if (!failure) continue;
    // A rank that ended without leaving may just have finished, so it is blamed only now that nothing has come.
    const bool deaths = any && std::ranges::any_of(others, [this](int rank) { return comm_state_.died(rank); });
    return comm_state_.report(deaths ? loss_of(transfer, others) : *failure);
  }
}

void MessageEngine::close(const std::exception_ptr& error) {
  locked([&] {
    exchange();
    if (!closed_) closed_ = error;
    for (auto& [tag, list] : posted_) {
      while (!list.empty()) end(list, list.begin(), error);
    }
    posted_.clear();
  });
}

}  // namespace colligo::p2p
