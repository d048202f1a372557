// A rank of the chaos run:
//   chaos_rank LOG_DESCRIPTOR SEED HOSTS collectives|messages|groups DAWDLE_MS [kill|stop init|call|shrink CALL
//   DELAY_US]
// It makes checked calls, and after an error shrinks and goes on, until SIGUSR1. It judges nothing but its results:
// all that it sees goes to the log, as lines that chaos_judge.py reads.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <colligo/colligo.hpp>
#include <csignal>
#include <ctime>
#include <deque>
#include <numeric>
#include <random>
#include <sstream>
#include <thread>

#include "support/ranks.hpp"
#include "support/scenario.hpp"
#include "util/shape.hpp"

namespace colligo::test {
namespace {

constexpr int burst = 24;  // Calls in quick succession in each group. Later ones leave the cores to other rounds.
constexpr int gave_up = 3;

std::atomic<bool> told_to_finish = false;  // Guards no other data.

class Rank {
 public:
  Rank(int rank, const std::vector<std::string>& words)
      : rank_(rank),
        log_(std::stoi(words.at(1))),
        seed_(std::stoull(words.at(2))),
        hosts_(words.at(3)),
        workload_(words.at(4)),
        dawdle_(std::stoi(words.at(5))),
        fault_(words.begin() + 6, words.end()) {}

  int run() {
    std::optional<Group> group;
    const auto attempt = [&](std::string_view phase, const auto& step) {
      try {
        step();
        return true;
      } catch (const Error& error) {
        std::vector<int> culprits = error.culprits();
        const std::vector<int> subgroup = subgroup_of(error);
        if (!subgroup.empty()) log("subgroup", {}, subgroup);
        for (int& culprit : culprits)
          culprit = group ? (subgroup.empty() ? group->members() : subgroup).at(culprit) : culprit;
        log("error", fmt::format("{} {}", phase, type_of(error)), culprits, error.what());
        return false;
      }
    };
    if (!attempt("init", [&] { group = form("init", [] { return init(); }); })) return gave_up;
    while (!attempt("call", [&] { work(*group); })) {
      leave_subgroups();
      if (!attempt("shrink", [&] { group = form("shrink", [&] { return group->shrink(); }); })) return gave_up;
    }
    log("done");
    return 0;
  }

 private:
  static std::string_view type_of(const Error& error) {
    if (dynamic_cast<const Unresponsive*>(&error) != nullptr) return "Unresponsive";
    if (dynamic_cast<const PeerLost*>(&error) != nullptr) return "PeerLost";
    if (dynamic_cast<const Timeout*>(&error) != nullptr) return "Timeout";
    return dynamic_cast<const Aborted*>(&error) != nullptr ? "Aborted" : "Error";
  }

  /// The members of the subgroup that has failed, which are its name. Empty if it is not a subgroup.
  static std::vector<int> subgroup_of(const Error& error) {
    const std::string text = error.what();
    std::istringstream name(text.substr(text.find('"') + 1));
    std::vector<int> members;
    for (int member = 0; text.starts_with("colligo: group") && name >> member;) {
      members.push_back(member);
      if (name.get() != ',') break;
    }
    return members;
  }

  /// One write, which a pipe keeps whole.
  void log(std::string_view kind, std::string_view detail = {}, const std::vector<int>& ranks = {},
           std::string text = {}, Duration ahead = {}) const {
    std::ranges::replace(text, '\n', ' ');
    const std::chrono::duration<double> time = std::chrono::steady_clock::now().time_since_epoch() + ahead;
    const std::string line = fmt::format("{:.6f}\t{}\t{}\t{}\t{}\t{:.1000}\n", time.count(), rank_, kind, detail,
                                         fmt::join(ranks, ","), text);
    if (write(log_, line.data(), line.size()) < 0) std::abort();
  }

  /// The kernel sends the signal, since no other process could aim at a step that lasts microseconds.
  void reach(std::string_view phase) {
    if (fault_.empty() || fault_.at(1) != phase || (phase == "call" && calls_ < std::stoi(fault_.at(2)))) return;
    const Duration delay = std::chrono::microseconds(std::stoi(fault_.at(3)));
    log(fault_[0], phase, {}, {}, delay);
    sigevent event{};
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = fault_[0] == "kill" ? SIGKILL : SIGSTOP;
    timer_t timer{};
    const itimerspec once{{}, {delay / 1s, (delay % 1s).count()}};
    if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0 || timer_settime(timer, 0, &once, nullptr) != 0)
      std::abort();
    fault_.clear();
  }

  template <class Make>
  Group form(std::string_view phase, Make make) {
    log(phase);
    std::this_thread::sleep_for(dawdle_);
    reach(phase);
    Group group = make();
    const std::vector<std::int64_t>& completed = group.completed_calls();
    log("group", {}, group.members(), fmt::format("{}", fmt::join(completed, ",")));
    if (phase == "shrink" && completed.at(group.rank()) != completed_) {
      log("wrong", {}, {}, fmt::format("this rank had completed {} calls", completed_));
    }
    completed_ = 0;
    ++generation_;
    return group;
  }

  /// The same on all ranks.
  std::uint64_t seed_of(int turn) const { return (seed_ * 16 + generation_) * 1000 + turn; }

  std::vector<int> hosts_in(const Group& group) const {
    std::vector<int> hosts;
    for (const int member : group.members()) hosts.push_back(hosts_.at(member));
    return hosts;
  }

  void collective(const Group& group, int turn) {
    const std::uint64_t seed = seed_of(turn);
    std::vector<std::size_t> sizes{0, 8, 200, 1000};
    if (turn < burst && turn % 8 == 3) {
      // The reference takes a hundred times as long over 16-bit floats, which leave the small algorithms sooner.
      const Dtype dtype = sample_of(Scenario(seed, group.rank(), group.size(), {64}).call()).dtype;
      sizes = dtype == Dtype::float16 || dtype == Dtype::bfloat16 ? std::vector<std::size_t>{17'000}
                                                                  : std::vector<std::size_t>{40'000, 150'000};
    }
    Scenario scenario(seed, group.rank(), group.size(), sizes, Values::any, hosts_in(group));
    reach("call");
    turn % 5 == 2 ? static_cast<void>(group.start(scenario.call()).wait()) : group.run(scenario.call());
    ++completed_;
    if (const auto decision = scenario.verify(); !decision) log("wrong", {}, {}, decision.message());
  }

  /// Long enough to pass through the network in several chunks.
  void long_sum(const Group& group) {
    std::vector<int> values(400'000);
    for (int i = 0; i < std::ssize(values); ++i) values[i] = i + group.rank();
    reach("call");
    group.all_reduce(values);
    ++completed_;
    const int size = group.size();
    const auto is_right = [&, i = 0](int value) mutable { return value == i++ * size + size * (size - 1) / 2; };
    if (!std::ranges::all_of(values, is_right)) log("wrong", {}, {}, "the long sum");
  }

  void ring(const Group& group, int turn) {
    if (group.size() == 1) return;
    const int previous = (group.rank() + group.size() - 1) % group.size();
    const auto& own = buffers_.emplace_back(pattern(turn < burst / 2 ? 5 : 30'000, group.rank()));
    std::vector<std::int32_t> got(own.size());
    reach("call");
    const Work send = group.send_async(own, (group.rank() + 1) % group.size());
    group.recv(got, previous);
    send.wait();
    if (got != pattern(own.size(), previous)) log("wrong", {}, {}, "a message");
  }

  /// Every rank sends each other one a message of its own size. They are received by name, from any source or after a
  /// probe.
  void exchange(const Group& group, int turn) {
    const auto message = [&](int from, int to) {
      constexpr std::array<std::size_t, 5> counts{0, 3, 200, 3000, 40'000};
      std::mt19937_64 random(seed_of(turn) * 64 + static_cast<std::uint64_t>(from) * 8 + to);
      return pattern(counts[random() % (turn % 4 == 1 ? counts.size() : 3)], turn * 64 + from * 8 + to);
    };
    const auto check = [&](std::span<const std::int32_t> got, const Received& received) {
      if (!std::ranges::equal(got.first(received.bytes / sizeof got[0]), message(received.source, group.rank())))
        log("wrong", {}, {}, fmt::format("the message from {} in turn {}", received.source, turn));
    };
    const MessageOptions options{.tag = turn};
    reach("call");
    std::vector<Work> sends;
    std::vector<Work> receives;
    std::vector<std::span<std::int32_t>> places;
    for (int peer = 0; peer < group.size(); ++peer) {
      if (peer == group.rank()) continue;
      sends.push_back(group.send_async(buffers_.emplace_back(message(group.rank(), peer)), peer, options));
      places.emplace_back(buffers_.emplace_back(40'000));
      if (turn % 3 == 0) receives.push_back(group.recv_async(places.back(), peer, options));
    }
    while (!places.empty()) {
      const auto next = static_cast<std::ptrdiff_t>(receives.empty() ? 0 : wait_any(receives));
      const std::span place = places[next];
      const int source = turn % 3 == 1 ? group.probe(any_source, options).source : any_source;
      check(place, receives.empty() ? group.recv(place, source, options) : receives[next].received());
      places.erase(places.begin() + next);
      if (!receives.empty()) receives.erase(receives.begin() + next);
    }
    wait_all(sends);
  }

  /// Draws a subgroup in the first turns, and then has a collective in flight in several at once.
  void use_subgroups(const Group& group, int turn) {
    std::mt19937_64 random(seed_of(turn));
    reach("call");
    if (turn < burst / 3) {
      std::vector<int> ranks(group.size());
      std::iota(ranks.begin(), ranks.end(), 0);
      std::ranges::shuffle(ranks, random);
      ranks.resize(1 + random() % ranks.size());
      const bool member = std::ranges::count(ranks, group.rank()) > 0;
      subgroups_.push_back(member ? std::optional(group.subgroup(ranks)) : std::nullopt);
      return;
    }
    std::vector<std::pair<Work, const Scenario*>> calls;
    for (const std::optional<Group>& subgroup : subgroups_) {
      const std::uint64_t seed = random();
      if (!subgroup || seed % 2 == 0) continue;
      const Scenario& scenario =
          scenarios_.emplace_back(seed, subgroup->rank(), subgroup->size(), std::vector<std::size_t>{8, 1000},
                                  Values::any, hosts_in(*subgroup));
      calls.emplace_back(subgroup->start(scenario.call()), &scenario);
    }
    for (const auto& [call, scenario] : calls) {
      call.wait();
      if (const auto decision = scenario->verify(); !decision) log("wrong", {}, {}, decision.message());
    }
  }

  /// Their calls in flight must end first, and may be waiting for ranks that have gone on to shrink.
  void leave_subgroups() {
    for (const std::optional<Group>& subgroup : subgroups_) {
      if (subgroup) subgroup->abort("it is shrinking the job");
    }
    subgroups_.clear();
  }

  /// The receiving end of a message that comes only at the end, as a signal to stop would.
  Work post_standing_recv(const Group& group) {
    if (workload_ != "messages") return {};
    return group.recv_async(Buffer(), (group.rank() + 1) % group.size(), {.tag = burst});
  }

  void finish(const Group& group, const Work& standing) {
    if (workload_ == "messages")
      group.send(ConstBuffer(), (group.rank() + group.size() - 1) % group.size(), {.tag = burst});
    standing.wait();
    subgroups_.clear();
    group.shutdown();
  }

  void work(const Group& group) {
    const Work standing = post_standing_recv(group);
    for (int turn = 0;; ++turn, ++calls_) {
      if (turn == burst / 2) {
        long_sum(group);
      } else if (turn < burst && turn % 10 == 6) {
        ring(group, turn);
      } else if (turn < burst && turn % 4 != 0 && workload_ != "collectives") {
        workload_ == "messages" ? exchange(group, turn) : use_subgroups(group, turn);
      } else {
        collective(group, turn);
      }
      if (turn == 0 || turn >= burst) log("ok");
      if (turn < burst) continue;
      std::array finished{told_to_finish ? 1 : 0};
      group.all_reduce(finished, Op::min);
      ++completed_;
      if (finished[0] == 1) return finish(group, standing);
      std::this_thread::sleep_for(150ms);
    }
  }

  int rank_;
  int log_;
  std::uint64_t seed_;
  std::string hosts_;  // A digit for each rank.
  std::string workload_;
  std::chrono::milliseconds dawdle_;
  std::vector<std::string> fault_;
  int generation_ = 0;
  int calls_ = 0;
  std::int64_t completed_ = 0;
  // These two outlive their calls, which may still be under way when another fails.
  std::deque<std::vector<std::int32_t>> buffers_;
  std::deque<Scenario> scenarios_;
  std::vector<std::optional<Group>> subgroups_;  // Empty where this rank is no member.
};

}  // namespace
}  // namespace colligo::test

int main(int argc, char** argv) try {
  std::signal(SIGUSR1, [](int) { colligo::test::told_to_finish = true; });
  const char* rank = std::getenv("RANK");
  return colligo::test::Rank(std::stoi(rank != nullptr ? rank : ""), {argv, argv + argc}).run();
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
