// A rank of the chaos run: chaos_rank LOG_DESCRIPTOR SEED HOSTS DAWDLE_MS [kill|stop init|call|shrink CALL DELAY_US].
// It makes checked calls, and after an error shrinks and goes on, until SIGUSR1. It judges nothing but its results:
// all that it sees goes to the log, as lines that chaos_judge.py reads.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <colligo/colligo.hpp>
#include <csignal>
#include <ctime>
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
        dawdle_(std::stoi(words.at(4))),
        fault_(words.begin() + 5, words.end()) {}

  int run() {
    std::optional<Group> group;
    const auto attempt = [&](std::string_view phase, const auto& step) {
      try {
        step();
        return true;
      } catch (const Error& error) {
        std::vector<int> culprits = error.culprits();
        for (int& culprit : culprits) culprit = group ? group->members().at(culprit) : culprit;
        log("error", fmt::format("{} {}", phase, type_of(error)), culprits, error.what());
        return false;
      }
    };
    if (!attempt("init", [&] { group = form("init", [] { return init(); }); })) return gave_up;
    while (!attempt("call", [&] { work(*group); })) {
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

  void collective(const Group& group, int turn) {
    std::vector<int> hosts;
    for (const int member : group.members()) hosts.push_back(hosts_.at(member));
    const std::uint64_t seed = (seed_ * 16 + generation_) * 1000 + turn;
    std::vector<std::size_t> sizes{0, 8, 200, 1000};
    if (turn < burst && turn % 8 == 3) {
      // The reference takes a hundred times as long over 16-bit floats, which leave the small algorithms sooner.
      const Dtype dtype = sample_of(Scenario(seed, group.rank(), group.size(), {64}).call()).dtype;
      sizes = dtype == Dtype::float16 || dtype == Dtype::bfloat16 ? std::vector<std::size_t>{17'000}
                                                                  : std::vector<std::size_t>{40'000, 150'000};
    }
    Scenario scenario(seed, group.rank(), group.size(), sizes, Values::any, hosts);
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

  void messages(const Group& group, int turn) {
    if (group.size() == 1) return;
    const int previous = (group.rank() + group.size() - 1) % group.size();
    // They outlive the call, as a send that is still under way when the recv fails needs.
    const auto& own = sent_.emplace_back(pattern(turn < burst / 2 ? 5 : 30'000, group.rank()));
    std::vector<std::int32_t> got(own.size());
    reach("call");
    const Work send = group.send_async(own, (group.rank() + 1) % group.size());
    group.recv(got, previous);
    send.wait();
    if (got != pattern(own.size(), previous)) log("wrong", {}, {}, "a message");
  }

  void work(const Group& group) {
    for (int turn = 0;; ++turn, ++calls_) {
      if (turn == burst / 2) {
        long_sum(group);
      } else if (turn < burst && turn % 10 == 6) {
        messages(group, turn);
      } else {
        collective(group, turn);
      }
      if (turn == 0 || turn >= burst) log("ok");
      if (turn < burst) continue;
      std::array finish{told_to_finish ? 1 : 0};
      group.all_reduce(finish, Op::min);
      ++completed_;
      if (finish[0] == 1) return group.shutdown();
      std::this_thread::sleep_for(150ms);
    }
  }

  int rank_;
  int log_;
  std::uint64_t seed_;
  std::string hosts_;  // A digit for each rank.
  std::chrono::milliseconds dawdle_;
  std::vector<std::string> fault_;
  int generation_ = 0;
  int calls_ = 0;
  std::int64_t completed_ = 0;
  std::vector<std::vector<std::int32_t>> sent_;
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
