// Ranks that take each other for different hosts, and so have ports. For each line of rank 0's input they make a new
// group, with new links, and rank 0 prints the sum over the ranks of the line's number + rank.
#include <colligo/colligo.hpp>
#include <cstdlib>
#include <iostream>
#include <string>

#include "comm/communicator.hpp"

int main() try {
  const colligo::Group world = colligo::comm::init({}, {.machine = std::getenv("RANK")});
  for (std::vector<std::int64_t> number{0};;) {
    if (world.rank() == 0 && !(std::cin >> number[0])) number[0] = -1;
    world.broadcast(number, 0);
    if (number[0] < 0) return 0;
    number[0] += world.rank();
    world.split(0).value().all_reduce(number);
    if (world.rank() == 0) std::cout << number[0] << '\n' << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
