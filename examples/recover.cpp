// A job that loses a rank, goes on without it, and takes in a replacement:
//
//   colligo run -n 3 --on-failure restart build/examples/recover
#include <algorithm>
#include <array>
#include <chrono>
#include <colligo/colligo.hpp>
#include <csignal>
#include <iostream>
#include <span>
#include <utility>

namespace {

struct State {
  int step = 0;
  int work_done = 0;
};

/// Gives every rank the state of the one that has come furthest.
void catch_up(const colligo::Group& group, State& state) {
  int source = 0;
  const auto& completed = group.completed_calls();
  if (!completed.empty()) source = static_cast<int>(std::ranges::max_element(completed) - completed.begin());
  while (std::ranges::count(group.newcomers(), source) > 0) ++source;
  group.broadcast(std::span(&state, 1), source);
}

}  // namespace

int main() {
  colligo::Group group = colligo::init();
  const int whole = group.size();
  const bool doomed = group.rank() == 0 && group.newcomers().empty() && whole > 1;
  State state;

  for (bool in_step = false; !in_step || state.step < 20 || group.size() < whole;) {
    try {
      if (!std::exchange(in_step, true)) catch_up(group, state);
      if (doomed && state.step == 5) std::raise(SIGKILL);

      std::array work{1};
      group.all_reduce(work);
      state = {state.step + 1, state.work_done + work[0]};

      if (auto grown = group.size() < whole ? group.regrow(std::chrono::milliseconds(50)) : std::nullopt) {
        group = *grown;
        in_step = false;
      }
    } catch (const colligo::PeerLost& error) {
      std::cerr << error.what() << '\n';
      group = group.shrink();
      in_step = false;
    }
  }
  std::cout << "rank " << group.rank() << " of " << group.size() << ": " << state.work_done << " units of work in "
            << state.step << " steps\n";
  State first = state;
  group.broadcast(std::span(&first, 1), 0);
  return first.work_done == state.work_done ? 0 : 1;
}
