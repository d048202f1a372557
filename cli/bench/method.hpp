// How a collective is timed. `colligo bench` and the programs in bench/ share it, so their figures compare.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>

namespace colligo::cli {

/// Fills at least `bytes` with ordinary stores, as a producer would. `memset` could bypass the cache.
inline void fill_words(void* data, std::size_t bytes, std::uint64_t word) {
  std::fill_n(static_cast<std::uint64_t*>(data), (bytes + sizeof word - 1) / sizeof word, word);
}

/// The microseconds of one `subject.call()`: the median over batches of the slowest rank's mean.
///
/// Before each call, outside the clock, `subject.rewrite(index)` gives the input new values and `subject.barrier()`
/// lines the ranks up. An input that never changed would stay in its readers' caches and flatter the result.
/// `subject.slowest(x)` is the maximum of `x` over the ranks.
template <class Subject>
double measure_microseconds(Subject& subject) {
  using Clock = std::chrono::steady_clock;
  const auto batch = [&](int calls) {
    Clock::duration spent{};
    for (int index = 0; index < calls; ++index) {
      subject.rewrite(index);
      subject.barrier();
      const Clock::time_point start = Clock::now();
      subject.call();
      spent += Clock::now() - start;
    }
    return subject.slowest(std::chrono::duration<double, std::micro>(spent).count() / calls);
  };

  constexpr double batch_microseconds = 3000;
  constexpr double microseconds_between_calls = 2;
  batch(2);  // Takes the page faults.
  const int calls = 1 + static_cast<int>(batch_microseconds / (batch(2) + microseconds_between_calls));

  std::array<double, 15> means{};
  for (double& mean : means) mean = batch(calls);
  std::ranges::sort(means);
  return means[means.size() / 2];
}

}  // namespace colligo::cli
