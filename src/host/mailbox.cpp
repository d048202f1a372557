#include "host/mailbox.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <cstring>

namespace colligo::host {
namespace {

void copy(const Transfer& transfer, void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  if (transfer.copier) return transfer.copier->copy(to, from, bytes);
  std::memcpy(to, from, bytes);
}

std::byte* data_of(const Transfer& transfer) { return static_cast<std::byte*>(transfer.buffer.data); }

bool listens_to(const Transfer& recv, int source) { return recv.peer == any_source || recv.peer == source; }

std::string subject_of(const Transfer& transfer, int self) {
  const std::string peer = transfer.peer == any_source ? "any source" : std::to_string(transfer.peer);
  return transfer.sending ? fmt::format("send from {} to {} with tag {}", self, peer, transfer.tag)
                          : fmt::format("recv on {} from {} with tag {}", self, peer, transfer.tag);
}

/// Why `buffer` cannot take the message, or nothing.
std::string misfit(const Buffer& buffer, const Frame& frame, int source) {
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

Mailbox::Mailbox(Link& link) : link_(link) {
  peers_.reserve(link.size());
  for (int rank = 0; rank < link.size(); ++rank) peers_.emplace_back(link.layout(), link.rank(), rank);
}

template <class Visit>
void Mailbox::for_each_list(Visit visit) {
  for (Peer& peer : peers_) {
    for (List* list : {&peer.unsent, &peer.offered, &peer.granted, &peer.matched, &peer.filling}) visit(*list);
  }
  for (auto& entry : posted_) visit(entry.second);
}

/// Runs `action` under the lock, then tells the owners of the transfers that ended, outside it.
template <class Action>
void Mailbox::locked(Action action) {
  List ended;
  {
    const std::lock_guard lock(mutex_);
    // Asked before the action, so that what peers sent before the failure still arrives.
    bool failed = link_.failed();
    try {
      action();
    } catch (const std::exception& error) {
      link_.abort(error.what());
      failed = true;
    }
    if (failed) {
      closed_ = link_.error();
      for_each_list([&](List& list) {
        while (!list.empty()) end(list, list.begin(), closed_);
      });
      posted_.clear();
      offers_.clear();
      peers_.clear();
    }
    ended.swap(ended_);
  }
  if (ended.empty()) return;
  // First, because `on_end` may release the group's last handle, whose shutdown waits for these to reach zero.
  for (Pending& transfer : ended) {
    transfer.copier.reset();
    --(transfer.sending ? sends_ : receives_);
  }
  for (const Pending& transfer : ended) transfer.on_end({transfer.peer, transfer.bytes}, transfer.error);
  bell().ring();
}

void Mailbox::end(List& list, List::iterator transfer, std::exception_ptr error) {
  transfer->error = std::move(error);
  ended_.splice(ended_.end(), list, transfer);
}

void Mailbox::submit(Transfer transfer) {
  List fresh;
  Pending& pending = fresh.emplace_back(std::move(transfer));
  ++(pending.sending ? sends_ : receives_);
  locked([&] {
    // A short message would otherwise vanish into the ring of a rank that will never read it.
    if (pending.sending && !closed_ && link_.gone(pending.peer)) {
      link_.report(link_.lost(subject_of(pending, link_.rank()), {pending.peer}));
    }
    if (closed_ || link_.failed()) return end(fresh, fresh.begin(), closed_ ? closed_ : link_.error());
    if (pending.sending) {
      List& unsent = peers_[pending.peer].unsent;
      unsent.splice(unsent.end(), fresh);
    } else {
      post_recv(fresh);
    }
    exchange();
  });
}

bool Mailbox::progress() {
  bool moved = false;
  locked([&] {
    moved = exchange();
    if (next_inspection_.passed()) inspect();
  });
  return moved;
}

bool Mailbox::exchange() {
  bool moved = false;
  for (int rank = 0; rank < static_cast<int>(peers_.size()); ++rank) {
    const bool drained =
        peers_[rank].in.drain([&](const Frame& frame, const std::byte* payload) { accept(rank, frame, payload); });
    if (push(peers_[rank]) || drained) {
      link_.layout().member(rank).mail.ring();
      moved = true;
    }
  }
  return moved;
}

/// Writes frames for `peer` while there is room: grants, then envelopes, then payloads. Returns whether it wrote any.
bool Mailbox::push(Peer& peer) {
  bool wrote = false;
  const auto write = [&](Pending& transfer, Frame::Type type, std::size_t length) {
    const Frame frame{type,         transfer.buffer.dtype, static_cast<std::uint32_t>(length),
                      transfer.tag, transfer.bytes,        transfer.id};
    const auto fill = [&](std::byte* to) { copy(transfer, to, data_of(transfer) + transfer.moved, length); };
    if (!peer.out.push(frame, fill)) return false;
    transfer.moved += length;
    return wrote = true;
  };

  while (!peer.matched.empty() && write(peer.matched.front(), Frame::Type::grant, 0)) {
    peer.filling.splice(peer.filling.end(), peer.matched, peer.matched.begin());
  }
  while (!peer.unsent.empty()) {
    const auto send = peer.unsent.begin();
    if (send->bytes <= peer.out.max_length() && peer.out.has_credit(send->bytes)) {
      if (!write(*send, Frame::Type::message, send->bytes)) break;
      peer.out.borrow(send->bytes);
      end(peer.unsent, send);
    } else {
      send->id = next_id_++;
      if (!write(*send, Frame::Type::offer, 0)) break;
      offers_.emplace(send->id, send);
      peer.offered.splice(peer.offered.end(), peer.unsent, send);
    }
  }
  // No more than one lap of the ring, so that one long message does not starve the other peers.
  for (int frames = 0; frames < Ring::frames_per_lap && !peer.granted.empty(); ++frames) {
    const auto send = peer.granted.begin();
    if (!write(*send, Frame::Type::data, std::min(send->bytes - send->moved, peer.out.max_length()))) break;
    if (send->moved == send->bytes) end(peer.granted, send);
  }
  return wrote;
}

void Mailbox::accept(int source, const Frame& frame, const std::byte* payload) {
  Peer& peer = peers_[source];
  if (frame.type == Frame::Type::grant) {
    peer.granted.splice(peer.granted.end(), peer.offered, offers_.extract(frame.id).mapped());
    return;
  }
  if (frame.type == Frame::Type::data) {
    Pending& recv = peer.filling.front();
    copy(recv, data_of(recv) + recv.moved, payload, frame.length);
    recv.moved += frame.length;
    if (recv.moved == recv.bytes) end(peer.filling, peer.filling.begin());
    return;
  }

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
bool Mailbox::deliver(List& list, List::iterator recv, int source, const Frame& frame, const std::byte* payload) {
  if (const std::string why = misfit(recv->buffer, frame, source); !why.empty()) {
    end(list, recv, std::make_exception_ptr(InvalidArgument(link_.headline(subject_of(*recv, link_.rank()), why))));
    return false;
  }
  Peer& peer = peers_[source];
  recv->peer = source;
  recv->bytes = frame.bytes;
  recv->id = frame.id;
  if (frame.type == Frame::Type::offer) {
    peer.matched.splice(peer.matched.end(), list, recv);
  } else {
    copy(*recv, data_of(*recv), payload, frame.length);
    peer.in.repay(frame.length);
    end(list, recv);
  }
  return true;
}

void Mailbox::post_recv(List& fresh) {
  // On a list of the mailbox's from here on, so that it is ended even if its copier throws.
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

/// The ranks of which `transfer` needs one.
std::vector<int> Mailbox::awaited(const Pending& transfer) const {
  if (transfer.peer != any_source) return {transfer.peer};
  std::vector<int> others;
  for (int rank = 0; rank < link_.size(); ++rank) {
    if (rank != link_.rank() || link_.size() == 1) others.push_back(rank);
  }
  return others;
}

void Mailbox::inspect() {
  next_inspection_ = Deadline(tick);
  // Look for the departed first and at the rings second: what a rank sent before it went still counts.
  std::vector<bool> deaf(link_.size());
  std::vector<bool> mute(link_.size());
  for (int rank = 0; rank < link_.size(); ++rank) {
    deaf[rank] = link_.gone(rank, Stage::closing);
    mute[rank] = deaf[rank] && link_.gone(rank, Stage::left);
  }
  exchange();

  const auto now = Clock::now();
  for_each_list([&](const List& list) {
    for (const Pending& transfer : list) {
      if (link_.failed()) return;
      const auto is_gone = [&](int rank) -> bool { return (transfer.sending ? deaf : mute)[rank]; };
      const std::vector<int> ranks = awaited(transfer);
      if (std::ranges::all_of(ranks, is_gone)) {
        link_.report(link_.lost(subject_of(transfer, link_.rank()), ranks));
      } else if (now >= transfer.deadline.at()) {
        link_.report(link_.late(subject_of(transfer, link_.rank()), ranks, transfer.timeout));
      }
    }
  });
}

void Mailbox::close(const std::exception_ptr& error) {
  locked([&] {
    exchange();
    if (!closed_) closed_ = error;
    for (auto& [tag, list] : posted_) {
      while (!list.empty()) end(list, list.begin(), error);
    }
    posted_.clear();
  });
}

}  // namespace colligo::host
