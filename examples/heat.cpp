// The steady temperature of a square plate with a heater under it and its edges held at zero: Poisson's equation,
// solved by conjugate gradients. Each rank owns a band of rows, swaps its edge rows with its neighbours, and sums dot
// products with all_reduce. Rank 0 then solves the whole plate alone, and compares.
//
//   colligo run -n 4 build/examples/heat
#include <algorithm>
#include <cmath>
#include <colligo/colligo.hpp>
#include <iostream>
#include <numeric>
#include <span>
#include <stdexcept>
#include <vector>

namespace {

constexpr std::size_t side = 128;  // Grid points along each edge.

using Field = std::vector<double>;

std::size_t first_row(int rank, int ranks) { return side * rank / ranks; }

double heater(std::size_t row, std::size_t column) {
  return std::hypot(static_cast<double>(row) - 0.3 * side, static_cast<double>(column) - 0.6 * side) < 0.1 * side ? 1
                                                                                                                  : 0;
}

double dot(const colligo::Group& group, const Field& a, const Field& b) {
  double sum = std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  group.all_reduce(std::span(&sum, 1));  // All ranks get the same bits, so all stop at the same iteration.
  return sum;
}

/// The negative Laplacian of this rank's band.
Field apply_stencil(const colligo::Group& group, const Field& band) {
  Field above(side);
  Field below(side);
  std::vector<colligo::Work> exchange;
  const auto swap_with = [&](int neighbour, std::span<const double> edge, Field& halo) {
    if (neighbour < 0 || neighbour == group.size()) return;
    exchange.push_back(group.recv_async(halo, neighbour));
    exchange.push_back(group.send_async(edge, neighbour));
  };
  swap_with(group.rank() - 1, std::span(band).first(side), above);
  swap_with(group.rank() + 1, std::span(band).last(side), below);

  // Everything but the neighbours' share is done while the rows travel.
  Field result(band.size());
  for (std::size_t i = 0; i < band.size(); ++i) {
    result[i] = 4 * band[i];
    if (i % side != 0) result[i] -= band[i - 1];
    if (i % side != side - 1) result[i] -= band[i + 1];
    if (i >= side) result[i] -= band[i - side];
    if (i + side < band.size()) result[i] -= band[i + side];
  }
  for (const colligo::Work& work : exchange) work.wait();
  for (std::size_t column = 0; column < side; ++column) {
    result[column] -= above[column];
    result[band.size() - side + column] -= below[column];
  }
  return result;
}

/// This rank's band of the solution.
Field solve(const colligo::Group& group) {
  Field residual;
  for (auto row = first_row(group.rank(), group.size()); row < first_row(group.rank() + 1, group.size()); ++row) {
    for (std::size_t column = 0; column < side; ++column) residual.push_back(heater(row, column));
  }
  Field temperature(residual.size());
  Field direction = residual;
  double norm = dot(group, residual, residual);
  const double goal = 1e-22 * norm;

  for (std::size_t iteration = 1; iteration <= side * side; ++iteration) {
    const Field change = apply_stencil(group, direction);
    const double step = norm / dot(group, direction, change);
    for (std::size_t i = 0; i < residual.size(); ++i) {
      temperature[i] += step * direction[i];
      residual[i] -= step * change[i];
    }
    const double previous = std::exchange(norm, dot(group, residual, residual));
    if (norm < goal) {
      if (group.rank() == 0) std::cout << "group of " << group.size() << ": " << iteration << " iterations\n";
      return temperature;
    }
    for (std::size_t i = 0; i < residual.size(); ++i) direction[i] = residual[i] + norm / previous * direction[i];
  }
  throw std::runtime_error("the solver did not converge");
}

}  // namespace

int main() try {
  const colligo::Group world = colligo::init();
  if (world.size() > static_cast<int>(side)) throw std::runtime_error("there are more ranks than rows");
  const Field band = solve(world);

  std::vector<std::size_t> counts(world.size());
  for (int rank = 0; rank < world.size(); ++rank) {
    counts[rank] = side * (first_row(rank + 1, world.size()) - first_row(rank, world.size()));
  }
  Field plate(side * side);
  world.gather({plate, counts}, band, 0);
  if (world.rank() != 0) return 0;

  const Field alone = solve(world.subgroup({0}));
  double difference = 0;
  for (std::size_t i = 0; i < plate.size(); ++i) difference += std::abs(plate[i] - alone[i]);
  difference /= std::accumulate(alone.begin(), alone.end(), 0.0);
  std::cout << "hottest point " << std::ranges::max(plate) << "; relative difference from one process " << difference
            << '\n';
  return difference < 1e-9 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
