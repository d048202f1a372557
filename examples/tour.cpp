// Every collective, messages, a subgroup and asynchronous calls, on three ranks. Each step shows what every rank
// holds afterwards, and checks it.
//
//   colligo run -n 3 build/examples/tour
#include <algorithm>
#include <colligo/colligo.hpp>
#include <iomanip>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Values = std::vector<int>;

/// Prints a row with each rank's `mine`, and throws unless it is what `expected` has for this rank.
void show(const colligo::Group& world, const std::string& step, const Values& mine,
          const std::vector<Values>& expected) {
  constexpr std::size_t column = 28;
  std::string cell = mine.empty() ? "-" : "";
  for (const int value : mine) cell += std::to_string(value) + ' ';
  cell.resize(column, ' ');

  std::string row(column * expected.size(), ' ');
  world.gather(row, cell, 0);
  row.erase(row.find_last_not_of(' ') + 1);
  if (world.rank() == 0) std::cout << std::left << std::setw(column) << step << row << std::endl;
  if (mine != expected.at(world.rank())) throw std::runtime_error(step + " gave a wrong result");
}

void collectives(const colligo::Group& world, const Values& input) {
  const int rank = world.rank();

  Values data = input;
  world.broadcast(data, 1);
  show(world, "broadcast from 1", data, {{11, 12, 13}, {11, 12, 13}, {11, 12, 13}});

  data.assign(rank == 2 ? 3 : 0, 0);  // Only the root needs an output.
  world.reduce(data, input, 2);
  show(world, "reduce to 2", data, {{}, {}, {33, 36, 39}});

  data = input;
  world.all_reduce(data, colligo::Op::max);
  show(world, "all_reduce, max", data, {{21, 22, 23}, {21, 22, 23}, {21, 22, 23}});

  const Values everything{1, 2, 3, 11, 12, 13, 21, 22, 23};
  data.assign(rank == 0 ? 9 : 0, 0);
  world.gather(data, input, 0);
  show(world, "gather to 0", data, {everything, {}, {}});

  data.assign(9, 0);
  world.all_gather(data, input);
  show(world, "all_gather", data, {everything, everything, everything});

  data.assign(6, 0);
  world.all_gather({data, {1, 2, 3}}, std::span(input).first(rank + 1));
  const Values uneven{1, 11, 12, 21, 22, 23};
  show(world, "all_gather, uneven", data, {uneven, uneven, uneven});

  data.assign(1, 0);
  world.scatter(data, input, 2);
  show(world, "scatter from 2", data, {{21}, {22}, {23}});

  world.reduce_scatter(data, input);
  show(world, "reduce_scatter", data, {{33}, {36}, {39}});

  data.assign(3, 0);
  world.all_to_all(data, input);
  show(world, "all_to_all", data, {{1, 11, 21}, {2, 12, 22}, {3, 13, 23}});

  world.barrier();
  show(world, "barrier", {}, {{}, {}, {}});
}

void messages(const colligo::Group& world, const Values& input) {
  // If all ranks sent first and waited, a long message would leave nobody to receive it.
  const colligo::Work sent = world.send_async(input, (world.rank() + 1) % world.size(), {.tag = 7});
  Values data(3);
  const colligo::Received received = world.recv(data, colligo::any_source, {.tag = 7});
  sent.wait();
  show(world, "send to the next rank", data, {{21, 22, 23}, {1, 2, 3}, {11, 12, 13}});
  show(world, "  which came from", {received.source}, {{2}, {0}, {1}});
}

void subgroup(const colligo::Group& world, const Values& input) {
  Values data;
  if (world.rank() != 1) {
    const colligo::Group pair = world.subgroup({2, 0});  // Only its members call.
    data.resize(6);
    pair.all_gather(data, input);
  }
  show(world, "all_gather in {2, 0}", data, {{21, 22, 23, 1, 2, 3}, {}, {21, 22, 23, 1, 2, 3}});
}

void asynchronous(const colligo::Group& world, const Values& input) {
  Values data = input;
  const colligo::Work work = world.all_reduce_async(data).then([&] { std::ranges::reverse(data); });
  // The rank is free to compute here, as long as it leaves `data` alone.
  work.wait();
  show(world, "async sum, then reverse", data, {{39, 36, 33}, {39, 36, 33}, {39, 36, 33}});
}

}  // namespace

int main() try {
  const colligo::Group world = colligo::init();
  if (world.size() != 3) throw std::runtime_error("the tour needs three ranks: start it with colligo run -n 3");

  const Values input{10 * world.rank() + 1, 10 * world.rank() + 2, 10 * world.rank() + 3};
  show(world, "rank", {world.rank()}, {{0}, {1}, {2}});
  show(world, "input of each step", input, {{1, 2, 3}, {11, 12, 13}, {21, 22, 23}});
  collectives(world, input);
  messages(world, input);
  subgroup(world, input);
  asynchronous(world, input);

  world.barrier();  // No rank gets here after a wrong result.
  if (world.rank() == 0) std::cout << "Every result is right.\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
