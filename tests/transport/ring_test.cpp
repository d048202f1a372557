#include "transport/shm/ring.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <random>

#include "transport/shm/segment.hpp"

namespace colligo::shm {
namespace {

/// Sends packets of random lengths between ranks 0 and `other`, and compares them with a queue for each direction. The
/// traffic leans now one way and now the other, so that each rank at times owns all blocks, and at times none.
void check_random_traffic(int ranks, int other) {
  const Segment memory = map_memory(create_memory(RingLayout(nullptr, ranks).bytes()));
  const RingLayout layout(memory.get(), ranks);
  std::vector<RingPair> ends{{layout, 0, other}};
  if (other != 0) ends.emplace_back(layout, other, 0);
  std::vector<std::deque<std::pair<RingPair::Header, std::vector<std::byte>>>> unread(ends.size());
  const std::array<std::size_t, 5> limits{34, 2000, layout.block_size() + 2, ends[0].max_payload(), 64};
  std::mt19937 random(ranks + other);
  int delivered = 0;

  for (std::uint64_t step = 0; step < 4000; ++step) {
    const std::size_t from = (random() % 8 == 0 ? step : step / 200) % ends.size();
    if (random() % 2 == 0) {
      std::vector<std::byte> payload(std::min(random() % (limits[random() % 5] + 1), ends[from].max_payload()));
      std::ranges::generate(payload, [next = random()]() mutable { return static_cast<std::byte>(next++ % 251); });
      if (!ends[from].has_room(payload.size(), SIZE_MAX)) continue;
      ends[from].write({step, ~step, from}, payload);
      unread[from].emplace_back(RingPair::Header{step, ~step, from}, std::move(payload));
      continue;
    }
    RingPair& reader = ends[ends.size() - 1 - from];
    ASSERT_EQ(reader.has_packet(), !unread[from].empty());
    if (unread[from].empty()) continue;
    ASSERT_EQ(reader.header(), unread[from].front().first);
    ASSERT_TRUE(std::ranges::equal(reader.read(), unread[from].front().second)) << "step " << step;
    reader.free_read_packet();
    unread[from].pop_front();
    ++delivered;
  }
  EXPECT_GT(delivered, 1000);
}

TEST(Rings, DeliverEveryPayloadWhoeverOwnsTheBlocks) {
  for (const int ranks : {2, 9, 100}) check_random_traffic(ranks, ranks - 1);
}

TEST(Rings, DeliverToTheRankItself) { check_random_traffic(2, 0); }

}  // namespace
}  // namespace colligo::shm
