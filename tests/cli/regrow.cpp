// Rank 1 dies once all have met. When the job is whole again, each prints "RANK SUM" for the sum of rank + 1.
#include <colligo/colligo.hpp>
#include <csignal>
#include <iostream>
#include <string>

int main() try {
  colligo::Group world = colligo::init();
  if (world.newcomers().empty()) {
    try {
      world.barrier();
      if (world.rank() == 1) std::raise(SIGKILL);
      world.barrier();
    } catch (const colligo::PeerLost&) {
      world = world.shrink().regrow(std::chrono::minutes(2)).value();
    }
  }
  std::vector<int> sum{world.rank() + 1};
  world.all_reduce(sum);
  std::cout << std::to_string(world.rank()) + " " + std::to_string(sum[0]) + "\n";
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
