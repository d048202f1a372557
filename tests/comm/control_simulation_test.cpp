// These tests print the figures of docs/internals/clusters.md.
#include "comm/control_simulation.hpp"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "util/digest.hpp"

namespace colligo::test {
namespace {

using comm::PeerRecord;

constexpr int ranks_per_host = 12;

/// A record with fields as long as real ones, of a host with two addresses.
PeerRecord record_of(int rank, int size, int host) {
  const auto token = [](int number, int salt) {
    return fmt::format("{0:016x}{0:016x}", Digest().add(number).add(salt).value());
  };
  return {.version = "1.0.0",
          .rank = rank,
          .size = size,
          .machine = fmt::format("boot={}----,net=4026531840", token(host, 0)),
          .user = "41000/41000",
          .nonce = token(rank, 1),
          .peer_info = {fmt::format("node{:05}", host), 100'000 + rank, token(rank, 2)},
          .port = 32'768 + rank % 28'000,
          .addresses = {fmt::format("10.1.{}.{}", host / 250, host % 250), fmt::format("fd00:1:2:3::{:x}", host)},
          .group = "world"};
}

TEST(ControlSimulation, StartingCostsARankAFewRequestsAndTheStoreAListForEachHost) {
  for (const int hosts : {4, 64, 1024}) {
    const int size = hosts * ranks_per_host;
    std::vector<PeerRecord> records;
    records.reserve(size);
    // In one job, ranks are dealt to the hosts in turn.
    for (int rank = 0; rank < size; ++rank)
      records.push_back(record_of(rank, size, hosts == 64 ? rank % hosts : rank / ranks_per_host));
    std::vector<int> checked(ranks_per_host);
    std::iota(checked.begin(), checked.end(), size - ranks_per_host);
    const StartupCost cost = simulate_startup(records, checked);

    const auto ranks = static_cast<std::size_t>(size);
    EXPECT_LE(cost.most_requests, 22);
    EXPECT_LE(cost.requests, 15 * ranks);
    EXPECT_EQ(cost.list_reads, 2 * hosts);
    EXPECT_LE(cost.longest_value, 100 * ranks);
    EXPECT_LE(cost.bytes_in, 1200 * ranks);
    EXPECT_LE(cost.bytes_out, cost.list_reads * cost.longest_value + 500 * ranks);
    fmt::print("start of {} ranks: at most {} requests, {} in all; list {} bytes; store in {}, out {}; {:.3f} s\n",
               size, cost.most_requests, cost.requests, cost.longest_value, cost.bytes_in, cost.bytes_out,
               cost.seconds);
  }
}

TEST(ControlSimulation, ALongListIsStoredInParts) {
  constexpr std::size_t part = 4 << 20;
  for (const std::size_t length : {part - 1, part, part + 1, 2 * part + 12'345}) {
    std::vector<PeerRecord> records;
    std::string list;
    for (int rank = 0; rank < 8; ++rank) {
      PeerRecord& record = records.emplace_back(record_of(rank, 8, rank / 2));
      record.addresses.emplace_back(length / 4 - 1000, static_cast<char>('a' + rank / 2));
      list += comm::write_record(record);
    }
    const std::size_t lacking = length - comm::compact_list(list).size();
    for (const int rank : {0, 1}) records[rank].addresses.back().append(lacking, 'z');
    EXPECT_EQ(simulate_startup(records, {0, 1, 2, 3, 4, 5, 6, 7}).longest_value, std::min(length, part));
  }
}

TEST(ControlSimulation, ShrinkingCostsARankAFewShortMessages) {
  for (const int host_count : {4, 64, 1024}) {
    const int size = host_count * ranks_per_host;
    const int victim = size / 3 + 1;
    std::vector<int> hosts(size);
    std::vector<std::int64_t> notes(size);
    for (int rank = 0; rank < size; ++rank) {
      hosts[rank] = rank / ranks_per_host;
      notes[rank] = rank < size / 2 ? 1'000'000 : 1'000'001;  // Half of the ranks have completed one more call.
    }
    const ShrinkCost cost = simulate_shrink(hosts, victim, notes);

    std::vector<int> survivors(size);
    std::iota(survivors.begin(), survivors.end(), 0);
    survivors.erase(survivors.begin() + victim);
    notes.erase(notes.begin() + victim);
    EXPECT_TRUE(cost.decision.ranks() == survivors && cost.decision.notes() == notes);
    EXPECT_LE(cost.most_messages, 20);
    EXPECT_LE(cost.most_bytes, 2000);
    EXPECT_EQ(cost.proposer_requests, 2 * survivors.size());
    EXPECT_LE(cost.proposer_bytes, 100 * survivors.size());
    fmt::print(
        "shrink of {} ranks: at most {} messages, {} bytes; proposer {} requests, {} bytes; {:.4f} s, {:.3f} s\n", size,
        cost.most_messages, cost.most_bytes, cost.proposer_requests, cost.proposer_bytes, cost.seconds_to_notice,
        cost.seconds);
  }
}

}  // namespace
}  // namespace colligo::test
