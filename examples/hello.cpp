// The smallest program: every rank contributes a vector, and every rank gets the sum.
//
//   colligo run -n 4 build/examples/hello
#include <colligo/colligo.hpp>
#include <iostream>
#include <vector>

int main() {
  const colligo::Group world = colligo::init();

  std::vector<int> values{1, world.rank()};
  world.all_reduce(values);

  std::cout << "rank " << world.rank() << ": there are " << values[0] << " of us, and our ranks add up to " << values[1]
            << '\n';
  return values == std::vector{world.size(), world.size() * (world.size() - 1) / 2} ? 0 : 1;
}
