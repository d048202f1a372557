#include "p2p/matcher.hpp"

namespace colligo::p2p {

template <class Item>
IntrusiveList<Item>& Matcher::Queues<Item>::find_or_create(const Pattern& pattern) {
  Recent& last = recent_for(pattern);
  if (last.queue != nullptr && last.pattern == pattern) return *last.queue;
  if (by_pattern.size() >= next_sweep) {
    recent = {};
    std::erase_if(by_pattern, [](const auto& entry) { return entry.second.empty(); });
    next_sweep = 2 * by_pattern.size() + 256;
  }
  last = {pattern, &by_pattern[pattern]};
  return *last.queue;
}

template <class Item>
Item* Matcher::Queues<Item>::front(const Pattern& pattern) {
  if (const Recent& last = recent_for(pattern); last.queue != nullptr && last.pattern == pattern)
    return last.queue->front();
  const auto found = by_pattern.find(pattern);
  return found != by_pattern.end() ? found->second.front() : nullptr;
}

Matcher::~Matcher() {
  while (Unexpected* message = find_unexpected(any_source, any_tag)) erase(*message);
  while (Unexpected* message = find_unexpected(reserved, any_tag)) erase(*message);
}

void Matcher::post(Request& recv) {
  const Pattern pattern{recv.peer, recv.tag};
  posted_.find_or_create(pattern).push_back(recv.in_queue);
  ++posted_count_[pattern.wildcards()];
  recv.stage = Request::Stage::posted;
}

void Matcher::remove(Request& recv) {
  recv.in_queue.unlink();
  --posted_count_[Pattern{recv.peer, recv.tag}.wildcards()];
  recv.stage = Request::Stage::other;
}

Request* Matcher::take_posted(int source, std::int64_t tag) {
  Request* earliest = nullptr;
  for (int wildcards = 0; wildcards < 4; ++wildcards) {
    if (posted_count_[wildcards] == 0) continue;
    Request* const recv = posted_.front(Pattern{source, tag}.with(wildcards));
    if (recv != nullptr && (earliest == nullptr || recv->serial < earliest->serial)) earliest = recv;
  }
  if (earliest != nullptr) remove(*earliest);
  return earliest;
}

void Matcher::take_all_posted(IntrusiveList<Request>& out) {
  for (auto& [pattern, queue] : posted_.by_pattern) {
    while (Request* recv = queue.front()) out.push_back(recv->in_queue);
  }
  posted_count_ = {};
}

Unexpected& Matcher::add_unexpected(const Packet& packet, std::uint64_t rts) {
  auto* const message = new (allocate_block(sizeof(Unexpected) + Unexpected::capacity(packet))) Unexpected(packet, rts);
  ++unexpected_count_;
  // The queue of all messages comes first, so that the destructor finds this one even if a later step throws.
  for (int wildcards = 3; wildcards >= 0; --wildcards) {
    unexpected_.find_or_create(Pattern{packet.source, packet.tag}.with(wildcards)).push_back(message->links[wildcards]);
  }
  return *message;
}

Unexpected* Matcher::find_unexpected(int source, std::int64_t tag) {
  return unexpected_count_ > 0 ? unexpected_.front({source, tag}) : nullptr;
}

std::uint32_t Matcher::reserve(Unexpected& message) {
  if (++last_ticket_ == 0) ++last_ticket_;
  // As in `add_unexpected`, the destructor finds the message whichever step throws.
  unexpected_.find_or_create({reserved, any_tag}).push_back(message.links[3]);
  for (int wildcards = 0; wildcards < 3; ++wildcards) message.links[wildcards].unlink();
  unexpected_.find_or_create({reserved, last_ticket_}).push_back(message.links[0]);
  return last_ticket_;
}

Unexpected* Matcher::find_announced(int source, std::int64_t tag, std::uint64_t rts) {
  for (Unexpected& message : unexpected_.find_or_create({source, tag})) {
    if (message.packet.type == Packet::Type::rts && message.rts == rts) return &message;
  }
  return nullptr;
}

void Matcher::erase(Unexpected& message) {
  for (ListLink<Unexpected>& link : message.links) link.unlink();
  --unexpected_count_;
  const std::size_t size = sizeof(Unexpected) + Unexpected::capacity(message.packet);
  std::destroy_at(&message);
  free_block(&message, size);
}

}  // namespace colligo::p2p
