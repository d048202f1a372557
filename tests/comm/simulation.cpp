#include "comm/simulation.hpp"

#include <list>
#include <random>
#include <stdexcept>
#include <unordered_map>

#include "comm/fibers.hpp"

namespace colligo::test {
namespace {

struct RankState {
  bool has_news = false;
  bool blocked = false;
  std::vector<bool> linked;
  Cost cost;
};

struct Posted {
  Bytes buffer;
  transport::Request* request;
  int round;
};

struct Wire {
  std::list<Posted> sends, recvs;
};

class World {
 public:
  World(int ranks, std::uint64_t seed) : ranks_(ranks), random_(seed) {}

  Cost run(const std::function<void(int)>& body) {
    Fibers& fibers = fibers_.emplace(static_cast<int>(ranks_.size()), body);
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      ranks_[rank].linked.resize(ranks_.size());
      events_.emplace_back(rank, -1);
    }

    while (!events_.empty()) {
      std::swap(events_[random_() % events_.size()], events_.back());
      const auto [from, to] = events_.back();
      events_.pop_back();
      to < 0 ? fibers.resume(from) : deliver(from, to);
    }
    if (fibers.unfinished() > 0)
      throw std::runtime_error("deadlock of " + std::to_string(fibers.unfinished()) + " ranks");

    Cost most;
    for (const RankState& state : ranks_) {
      most = {std::max(most.rounds, state.cost.rounds), std::max(most.bytes_sent, state.cost.bytes_sent),
              std::max<std::size_t>(most.links, std::ranges::count(state.linked, true))};
    }
    return most;
  }

  void post(int from, int to, bool sending, Bytes buffer, transport::Request& request) {
    Wire& wire = wires_[key(from, to)];
    auto& own = sending ? wire.sends : wire.recvs;
    own.push_back({buffer, &request, ranks_[from].cost.rounds + 1});
    if (own.size() <= (sending ? wire.recvs : wire.sends).size()) events_.emplace_back(from, to);
  }

  void await_news(int rank) {
    RankState& state = ranks_[rank];
    state.blocked = !state.has_news;
    if (state.blocked) fibers_->suspend(rank);
    state.has_news = false;
  }

 private:
  std::size_t key(int from, int to) const { return from * ranks_.size() + to; }

  void deliver(int from, int to) {
    const auto wire = wires_.find(key(from, to));
    auto& [sends, recvs] = wire->second;
    const Posted send = sends.front();
    const Posted recv = recvs.front();
    sends.pop_front();
    recvs.pop_front();
    if (sends.empty() && recvs.empty()) wires_.erase(wire);
    if (send.buffer.size() > recv.buffer.size()) throw std::runtime_error("a message is longer than its buffer");

    put(recv.buffer.data(), send.buffer);
    *send.request = *recv.request = {transport::Request::State::done, send.buffer.size(), {}};
    ranks_[from].cost.bytes_sent += send.buffer.size();
    ranks_[to].cost.rounds = std::max(ranks_[to].cost.rounds, send.round);
    ranks_[from].linked[to] = ranks_[to].linked[from] = true;
    for (const int rank : {from, to}) {
      ranks_[rank].has_news = true;
      if (std::exchange(ranks_[rank].blocked, false)) events_.emplace_back(rank, -1);
    }
  }

  std::vector<RankState> ranks_;
  std::optional<Fibers> fibers_;
  std::mt19937_64 random_;
  std::unordered_map<std::size_t, Wire> wires_;
  std::vector<std::pair<int, int>> events_;  // A message that can move, or with -1, a fiber that can run.
};

class SimulatedTransport final : public transport::Transport {
 public:
  SimulatedTransport(World& world, int rank, bool paced) : world_(world), rank_(rank), paced_(paced) {}

  std::string address() override { return {}; }
  void connect(const std::vector<std::string>&, int) override {}
  void send(int peer, ConstBytes message, transport::Request& request) override {
    world_.post(rank_, peer, true, {const_cast<std::byte*>(message.data()), message.size()}, request);
  }
  void recv(int peer, Bytes buffer, transport::Request& request) override {
    world_.post(peer, rank_, false, buffer, request);
  }
  int probe() override { return -1; }
  bool progress() override {
    world_.await_news(rank_);
    return true;
  }
  int arm() override { return unsettled; }
  std::optional<Duration> round_trip(int) override { return paced_ ? std::optional(Duration()) : std::nullopt; }

 private:
  World& world_;
  int rank_;
  bool paced_;
};

}  // namespace

Cost simulate(int ranks, Schedule schedule, const std::function<void(coll::Hierarchy&, int rank)>& body) {
  World world(ranks, schedule.seed);
  std::vector<std::vector<int>> hosts(ranks);
  for (int rank = 0; rank < ranks; ++rank) hosts[rank] = {rank};
  return world.run([&](int rank) {
    // The ranks have measured different rates, and so vote for different lengths.
    coll::Pacer pacer(Duration::zero());
    if (schedule.paced) pacer.record(rank == 1 ? 100'000'000 : 1000, std::chrono::seconds(1), {});
    coll::NetPrimitives net(std::make_unique<SimulatedTransport>(world, rank, schedule.paced && rank % 3 != 2),
                            {[] { return SpinPolicy(); }, [](auto&&...) { return Duration::max(); }}, pacer);
    coll::Hierarchy hierarchy({hosts, rank}, net, nullptr, shm::Tuning::choose(1, {}));
    body(hierarchy, rank);
  });
}

}  // namespace colligo::test
