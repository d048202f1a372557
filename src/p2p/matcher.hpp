#pragma once

#include <array>

#include "p2p/description.hpp"
#include "p2p/packet.hpp"
#include "p2p/request.hpp"
#include "util/block_cache.hpp"

namespace colligo::p2p {

/// What a receiver knows of an RTS besides its header.
struct Rts {
  std::uint64_t number = 0;
  std::optional<shm::RemoteBuffer> remote_buffer{};
};

/// A message that arrived before its recv was posted. An eager one's data follows it in memory.
struct Unexpected {
  Unexpected(const Packet& first, const Rts& its_rts) : packet(first), rts(its_rts) {}

  Bytes data() { return {reinterpret_cast<std::byte*>(this + 1), capacity(packet)}; }
  static std::size_t capacity(const Packet& first) { return first.type == Packet::Type::eager ? first.bytes : 0; }

  Packet packet;
  Rts rts;                                           ///< If `packet` is an RTS.
  std::size_t filled = 0;                            ///< How much of the data has arrived.
  std::shared_ptr<const Description> description{};  ///< If `packet` is described.
  std::array<ListLink<Unexpected>, 4> links{ListLink(this), ListLink(this), ListLink(this), ListLink(this)};
};

/// Matches receives with messages by source and tag, in MPI's order: a message takes the earliest posted recv that
/// fits it, and a recv takes the earliest message. Each step takes constant time, however many are waiting.
///
/// A recv asks for one pattern, and a message fits four: its source or any, with its tag or any. There is a queue for
/// each pattern. A posted recv is in one queue, and an unexpected message is in four.
class Matcher {
 public:
  Matcher() = default;
  Matcher(const Matcher&) = delete;
  ~Matcher();

  void post(Request& recv);
  /// Removes and returns the recv for that message, or null.
  Request* take_posted(int source, std::int64_t tag);
  /// Removes a recv that is posted.
  void remove(Request& recv);
  /// Removes and returns all posted receives, in `out`.
  void take_all_posted(IntrusiveList<Request>& out);

  [[gnu::noinline]] Unexpected& add_unexpected(const Packet& packet, const Rts& rts);
  /// The message for that recv, or null.
  Unexpected* find_unexpected(int source, std::int64_t tag);
  /// The message that RTS number `rts` announced. Null if it has been matched or reserved.
  Unexpected* find_announced(int source, std::int64_t tag, std::uint64_t rts);
  void erase(Unexpected& message);

  /// Hides `message` from `find_unexpected`. Returns its ticket, which is never 0.
  [[gnu::noinline]] std::uint32_t reserve(Unexpected& message);
  /// Null if no message has that ticket.
  Unexpected* find_reserved(std::uint32_t ticket) { return find_unexpected(reserved, ticket); }

 private:
  /// A reserved message is queued as if it came from this source, with its ticket for a tag.
  static constexpr int reserved = -2;

  struct Pattern {
    int source;
    std::int64_t tag;

    bool operator==(const Pattern&) const = default;
    /// Which wildcards it has, as a number from 0 to 3.
    int wildcards() const { return (source == any_source ? 1 : 0) | (tag == any_tag ? 2 : 0); }
    Pattern with(int mask) const { return {(mask & 1) != 0 ? any_source : source, (mask & 2) != 0 ? any_tag : tag}; }
  };

  struct PatternHash {
    std::size_t operator()(const Pattern& pattern) const noexcept {
      return static_cast<std::size_t>(pattern.tag) * 0x9e3779b97f4a7c15 + static_cast<std::size_t>(pattern.source);
    }
  };

  /// Empty queues stay, since programs use the same few patterns again. They are swept when the table has doubled.
  template <class Item>
  struct Queues {
    IntrusiveList<Item>& find_or_create(const Pattern& pattern);
    Item* front(const Pattern& pattern);
    [[gnu::noinline]] IntrusiveList<Item>& look_up_or_create(Pattern pattern);
    [[gnu::noinline]] Item* look_up_front(Pattern pattern);

    BlockMap<Pattern, IntrusiveList<Item>, PatternHash> by_pattern;
    std::size_t next_sweep = 0;

    /// The queues that were found last, which spares most messages the table's division and pointer chasing.
    struct Recent {
      Pattern pattern;
      IntrusiveList<Item>* queue;
    };
    std::array<Recent, 16> recent{};
    Recent& recent_for(const Pattern& pattern) { return recent[PatternHash()(pattern) % recent.size()]; }
  };

  [[gnu::noinline]] Request* earliest_posted(const Pattern& message);

  Queues<Request> posted_;
  std::size_t posted_with_wildcards_ = 0;  // While there is none, a message has only one queue to look in.
  Queues<Unexpected> unexpected_;
  std::size_t unexpected_count_ = 0;
  std::uint32_t last_ticket_ = 0;
};

}  // namespace colligo::p2p
