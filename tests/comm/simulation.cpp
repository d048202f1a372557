#include "comm/simulation.hpp"

#include <ucontext.h>

#include <list>
#include <random>
#include <stdexcept>
#include <unordered_map>

namespace colligo::test {
namespace {

struct Fiber {
  static constexpr std::size_t stack_bytes = 128 << 10;

  ucontext_t context{};
  Scratch stack;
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
  World(int ranks, std::uint64_t seed) : fibers_(ranks), random_(seed) {}

  Cost run(const std::function<void(int)>& body) {
    static std::function<void(int)> entry;
    int unfinished = static_cast<int>(fibers_.size());
    entry = [&](int rank) {
      body(rank);
      --unfinished;
    };
    for (int rank = 0; rank < std::ssize(fibers_); ++rank) start(rank, [](int own) { entry(own); });

    while (!events_.empty()) {
      std::swap(events_[random_() % events_.size()], events_.back());
      const auto [from, to] = events_.back();
      events_.pop_back();
      to < 0 ? static_cast<void>(swapcontext(&scheduler_, &fibers_[from].context)) : deliver(from, to);
    }
    if (unfinished > 0) throw std::runtime_error("deadlock of " + std::to_string(unfinished) + " ranks");

    Cost most;
    for (const Fiber& fiber : fibers_) {
      most = {std::max(most.rounds, fiber.cost.rounds), std::max(most.bytes_sent, fiber.cost.bytes_sent),
              std::max<std::size_t>(most.links, std::ranges::count(fiber.linked, true))};
    }
    return most;
  }

  void post(int from, int to, bool sending, Bytes buffer, transport::Request& request) {
    Wire& wire = wires_[key(from, to)];
    auto& own = sending ? wire.sends : wire.recvs;
    own.push_back({buffer, &request, fibers_[from].cost.rounds + 1});
    if (own.size() <= (sending ? wire.recvs : wire.sends).size()) events_.emplace_back(from, to);
  }

  void await_news(int rank) {
    Fiber& fiber = fibers_[rank];
    fiber.blocked = !fiber.has_news;
    if (fiber.blocked) swapcontext(&fiber.context, &scheduler_);
    fiber.has_news = false;
  }

 private:
  std::size_t key(int from, int to) const { return from * fibers_.size() + to; }

  void start(int rank, void (*entry)(int)) {
    Fiber& fiber = fibers_[rank];
    fiber.linked.resize(fibers_.size());
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.take(Fiber::stack_bytes).data(), 0, Fiber::stack_bytes};
    fiber.context.uc_link = &scheduler_;
    makecontext(&fiber.context, reinterpret_cast<void (*)()>(entry), 1, rank);
    events_.emplace_back(rank, -1);
  }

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
    fibers_[from].cost.bytes_sent += send.buffer.size();
    fibers_[to].cost.rounds = std::max(fibers_[to].cost.rounds, send.round);
    fibers_[from].linked[to] = fibers_[to].linked[from] = true;
    for (const int rank : {from, to}) {
      fibers_[rank].has_news = true;
      if (std::exchange(fibers_[rank].blocked, false)) events_.emplace_back(rank, -1);
    }
  }

  std::vector<Fiber> fibers_;
  std::mt19937_64 random_;
  ucontext_t scheduler_{};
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
