// Usage: init_again BASE [ADDRESS PORT]. Joins its job three times, first beside a live group and then after a
// shutdown. Each time it adds up BASE + rank + round over the ranks. Prints "RANK/SIZE SUM SUM SUM".
#include <colligo/colligo.hpp>
#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  const std::int64_t base = argc > 1 ? std::stoll(argv[1]) : 0;
  const auto options = argc > 3 ? colligo::Options{.address = argv[2], .port = std::stoi(argv[3])} : colligo::Options{};
  std::string sums;
  const auto add_up = [&](const colligo::Group& group, int round) {
    std::vector<std::int64_t> value{base + group.rank() + round};
    group.all_reduce(value);
    sums.append(" ").append(std::to_string(value[0]));
  };

  const colligo::Group first = colligo::init(options);
  const colligo::Group second = colligo::init(options);
  add_up(first, 0);
  add_up(second, 1);
  first.shutdown();
  second.shutdown();
  const colligo::Group third = colligo::init(options);
  add_up(third, 2);
  std::cout << std::to_string(third.rank()) + "/" + std::to_string(third.size()) + sums + "\n";
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
