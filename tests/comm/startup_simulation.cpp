#include <gtest/gtest.h>

#include <algorithm>
#include <colligo/batch_store.hpp>
#include <map>
#include <queue>
#include <random>
#include <unordered_map>

#include "comm/control_simulation.hpp"
#include "comm/fibers.hpp"
#include "comm/rendezvous.hpp"

namespace colligo::test {
namespace {

using comm::PeerRecord;

/// Ends the rendezvous of a rank that is not checked.
struct HasTheList {};

/// The store, and the clock that orders the ranks' fibers.
class Cluster {
 public:
  Cluster(int ranks, const std::function<void(int)>& body) : fibers_(ranks, body), requests_(ranks) {}

  StartupCost run() {
    std::mt19937 random(1);
    for (int rank = 0; rank < std::ssize(requests_); ++rank)
      due_.emplace(1e-6 * static_cast<double>(random() % 100'000), rank);
    while (!due_.empty()) {
      const auto [time, rank] = due_.top();
      due_.pop();
      now_ = time;
      fibers_.resume(rank);
    }
    EXPECT_EQ(fibers_.unfinished(), 0) << "ranks wait for keys that nobody sets";
    cost.most_requests = std::ranges::max(requests_);
    cost.seconds = now_;
    return cost;
  }

  void sleep(int rank, double seconds) {
    due_.emplace(now_ + seconds, rank);
    fibers_.suspend(rank);
  }

  /// Queues `seconds` of work for the store, and returns how long it takes until that is done.
  double occupy_store(double seconds) { return (store_idle_at_ = std::max(store_idle_at_, now_) + seconds) - now_; }

  /// Counts a request, and returns how long it takes until the store has read it.
  double request(int rank, std::size_t bytes) {
    ++requests_[rank];
    ++cost.requests;
    cost.bytes_in += bytes;
    return model::latency + transfer(bytes);
  }

  void reply(int rank, std::size_t bytes) {
    cost.bytes_out += bytes;
    sleep(rank, transfer(bytes) + model::latency);
  }

  void put(const std::string& key, std::string value) {
    cost.longest_value = std::max(cost.longest_value, value.size());
    data[key] = std::move(value);
    for (const int rank : std::exchange(waiters_[key], {})) due_.emplace(now_, rank);
  }

  const std::string& await(int rank, const std::string& key) {
    if (!data.contains(key)) {
      waiters_[key].push_back(rank);
      fibers_.suspend(rank);
    }
    return data.at(key);
  }

  StartupCost cost;
  std::unordered_map<std::string, std::string> data;
  /// The lists that were relayed, by round. Each is kept once, because all hosts must relay the same.
  std::map<std::int64_t, std::string> lists;
  std::map<std::pair<int, std::int64_t>, bool> relayed;  ///< By receiving rank and round.

 private:
  double transfer(std::size_t bytes) {
    return occupy_store(model::per_message + model::per_byte * static_cast<double>(bytes));
  }

  Fibers fibers_;
  std::vector<int> requests_;
  std::priority_queue<std::pair<double, int>, std::vector<std::pair<double, int>>, std::greater<>> due_;
  std::unordered_map<std::string, std::vector<int>> waiters_;
  double now_ = 0;
  double store_idle_at_ = 0;
};

/// One rank's view of the store and of its host.
class SimulatedRank final : public BatchStore, public comm::ListRelay {
 public:
  SimulatedRank(Cluster& cluster, int rank, bool checked) : cluster_(cluster), rank_(rank), checked_(checked) {
    cluster_.sleep(rank_, 6 * model::latency + cluster_.occupy_store(model::per_handshake));
  }

  void set(const std::string& key, const std::string& value, Duration) override {
    const double delay = cluster_.request(rank_, key.size() + value.size());
    // This is the last request of a host's reader. It must not sleep, or a thousand readers would each hold a list.
    if (std::exchange(has_sent_, false) && !checked_) {
      cluster_.put(key, value);
      throw HasTheList();
    }
    cluster_.sleep(rank_, delay);
    cluster_.put(key, value);
    cluster_.reply(rank_, 0);
  }

  std::int64_t add(const std::string& key, std::int64_t amount, Duration) override {
    ask(key.size());
    const std::int64_t sum = amount + (cluster_.data.contains(key) ? std::stoll(cluster_.data.at(key)) : 0);
    cluster_.put(key, std::to_string(sum));
    cluster_.reply(rank_, 0);
    return sum;
  }

  std::string get(const std::string& key, Duration) override {
    ask(key.size());
    cluster_.reply(rank_, cluster_.await(rank_, key).size());
    if (key.ends_with("/cards")) ++cluster_.cost.list_reads;
    return cluster_.data.at(key);
  }

  bool wait(const std::string& key, Duration timeout) override {
    ask(key.size());
    if (timeout > Duration::zero()) cluster_.await(rank_, key);
    cluster_.reply(rank_, 0);
    return cluster_.data.contains(key);
  }

  StoreValues get_all(const std::vector<std::string>& keys, Duration) override {
    std::size_t bytes = 0;
    for (const std::string& key : keys) bytes += key.size();
    ask(std::exchange(bytes, 0));
    StoreValues values;
    for (const std::string& key : keys) bytes += values.emplace_back(cluster_.await(rank_, key))->size();
    cluster_.occupy_store(model::per_record * static_cast<double>(keys.size()));
    cluster_.reply(rank_, bytes);
    cluster_.sleep(rank_, model::per_record * static_cast<double>(keys.size()));
    return values;
  }

  void send(const std::vector<PeerRecord>& receivers, std::int64_t round, const std::string& list) override {
    EXPECT_TRUE(cluster_.lists.try_emplace(round, list).first->second == list);
    for (const PeerRecord& receiver : receivers) cluster_.relayed[{receiver.rank, round}] = true;
    has_sent_ = true;
  }

  std::optional<std::string> receive(std::int64_t round) override {
    if (!cluster_.relayed[{rank_, round}]) return std::nullopt;
    if (!checked_) throw HasTheList();
    return cluster_.lists.at(round);
  }

 private:
  void ask(std::size_t bytes) { cluster_.sleep(rank_, cluster_.request(rank_, bytes)); }

  Cluster& cluster_;
  int rank_;
  bool checked_;
  bool has_sent_ = false;
};

PeerRecord without_addresses(PeerRecord record) {
  record.port = 0;
  record.addresses.clear();
  return record;
}

auto all_fields(const PeerRecord& record) {
  return std::tie(record.version, record.rank, record.size, record.machine, record.user, record.nonce,
                  record.peer_info.host, record.peer_info.pid, record.peer_info.fd_exchange, record.survivor,
                  record.port, record.addresses, record.group, record.program);
}

}  // namespace

StartupCost simulate_startup(const std::vector<PeerRecord>& records, const std::vector<int>& checked) {
  const int size = static_cast<int>(records.size());
  std::vector<PeerRecord> first(size);
  std::ranges::transform(records, first.begin(), without_addresses);
  Cluster cluster(size, [&](int rank) {
    SimulatedRank self(cluster, rank, std::ranges::count(checked, rank) > 0);
    for (const bool second : {false, true}) {
      const std::vector<PeerRecord>& all = second ? records : first;
      try {
        const auto got =
            comm::rendezvous(self, all[rank], {.timeout = std::chrono::hours(1), .fresh = second, .relay = &self});
        EXPECT_TRUE(std::ranges::equal(got, all, {}, all_fields, all_fields)) << "rank " << rank;
      } catch (const HasTheList&) {
        // It would now parse the list.
      }
      cluster.sleep(rank, model::per_record * size);
    }
  });
  return cluster.run();
}

}  // namespace colligo::test
