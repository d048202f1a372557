// A user's program: it gets a result, and catches an error by its type across the library's boundary.
#include <array>
#include <colligo/colligo.hpp>
#include <iostream>

int main() {
  const colligo::Group world = colligo::init();
  std::array values{world.rank() + 1, 10 * world.rank()};
  world.all_reduce(values);
  try {
    world.broadcast(values, world.size());
  } catch (const colligo::InvalidArgument&) {
    std::cout << world.rank() << ": " << values[0] << ' ' << values[1] << '\n';
  }
}
