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

/// Warms up, then returns the median of `batches` batches of about 3 ms each.
///
/// `batch(n)` makes `n` calls and returns their mean microseconds, which must be the same on every rank.
/// `extra_microseconds` is added to a call's time in choosing `n`, and so bounds `n` for the shortest calls.
template <std::size_t batches, class Batch>
double median_of_batches(const Batch& batch, double extra_microseconds) {
  constexpr double batch_microseconds = 3000;
  batch(2);  // Takes the page faults.
  const int calls = 1 + static_cast<int>(batch_microseconds / (batch(2) + extra_microseconds));

  std::array<double, batches> means{};
  for (double& mean : means) mean = batch(calls);
  std::ranges::sort(means);
  return means[batches / 2];
}

/// The microseconds of one `subject.call()`: the median over batches of the slowest rank's mean.
///
/// Before each call, untimed, `subject.rewrite(index)` gives the input new values and `subject.barrier()` synchronises
/// the ranks. An input that never changed would stay in its readers' caches and make the call look faster.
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
  constexpr double microseconds_between_calls = 2;
  return median_of_batches<15>(batch, microseconds_between_calls);
}

}  // namespace colligo::cli
