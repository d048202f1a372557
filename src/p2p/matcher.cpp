#include "p2p/matcher.hpp"

namespace colligo::p2p {

template <class Item>
IntrusiveList<Item>& Matcher::Queues<Item>::find_or_create(const Pattern& pattern) {
  const Recent& last = recent_for(pattern);
  return last.queue != nullptr && last.pattern == pattern ? *last.queue : look_up_or_create(pattern);
}

template <class Item>
IntrusiveList<Item>& Matcher::Queues<Item>::look_up_or_create(Pattern pattern) {
  if (by_pattern.size() >= next_sweep) {
    recent = {};
    std::erase_if(by_pattern, [](const auto& entry) { return entry.second.empty(); });
    next_sweep = 2 * by_pattern.size() + 256;
  }
  IntrusiveList<Item>& queue = by_pattern[pattern];
  recent_for(pattern) = {pattern, &queue};
  return queue;
}

template <class Item>
Item* Matcher::Queues<Item>::front(const Pattern& pattern) {
  const Recent& last = recent_for(pattern);
  return last.queue != nullptr && last.pattern == pattern ? last.queue->front() : look_up_front(pattern);
}

template <class Item>
Item* Matcher::Queues<Item>::look_up_front(Pattern pattern) {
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
  if (pattern.wildcards() != 0) ++posted_with_wildcards_;
  recv.stage = Request::Stage::posted;
}

void Matcher::remove(Request& recv) {
  recv.in_queue.unlink();
  if (Pattern{recv.peer, recv.tag}.wildcards() != 0) --posted_with_wildcards_;
  recv.stage = Request::Stage::other;
}

Request* Matcher::take_posted(int source, std::int64_t tag) {
  Request* const recv = posted_with_wildcards_ == 0 ? posted_.front({source, tag}) : earliest_posted({source, tag});
  if (recv != nullptr) remove(*recv);
  return recv;
}

Request* Matcher::earliest_posted(const Pattern& message) {
  Request* earliest = nullptr;
  for (int wildcards = 0; wildcards < 4; ++wildcards) {
    Request* const recv = posted_.front(message.with(wildcards));
    if (recv != nullptr && (earliest == nullptr || recv->serial < earliest->serial)) earliest = recv;
  }
  return earliest;
}

void Matcher::take_all_posted(IntrusiveList<Request>& out) {
  for (auto& [pattern, queue] : posted_.by_pattern) {
    while (Request* recv = queue.front()) out.push_back(recv->in_queue);
  }
  posted_with_wildcards_ = 0;
}

Unexpected& Matcher::add_unexpected(const Packet& packet, const Rts& rts) {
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
    if (message.packet.type == Packet::Type::rts && message.rts.number == rts) return &message;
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
