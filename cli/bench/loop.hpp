// The benchmarks whose steps run back to back in a loop: messages, and an asynchronous all_reduce.
// `colligo bench` and bench/mpi_bench.cpp share this file, so their figures compare.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "bench/method.hpp"

namespace colligo::cli {

/// Ranks 0 and 1 are a pair, as are 2 and 3, and so on.
enum class LoopOp {
  ping_pong,         ///< A pair sends a message there and back. The time is half of the round trip.
  exchange,          ///< Both ranks of a pair send and receive at once.
  stream,            ///< The even rank sends a window of messages, and the odd one acknowledges it. Timed per message.
  halo,              ///< Each rank exchanges messages with both of its neighbours in a ring.
  all_reduce_async,  ///< A maximum in place, which is awaited at once.
};

inline constexpr std::array<std::string_view, 5> loop_op_names{"ping_pong", "exchange", "stream", "halo",
                                                               "all_reduce_async"};

constexpr std::string_view name(LoopOp op) { return loop_op_names[static_cast<std::size_t>(op)]; }

constexpr std::optional<LoopOp> find_loop_op(std::string_view text) {
  const auto* const found = std::ranges::find(loop_op_names, text);
  if (found == loop_op_names.end()) return std::nullopt;
  return static_cast<LoopOp>(found - loop_op_names.begin());
}

/// One row of the results. `bytes` is the size of each message: a whole number of floats, and at least one.
struct LoopCell {
  LoopOp op;
  std::size_t bytes;

  bool needs_pairs() const { return op == LoopOp::ping_pong || op == LoopOp::exchange || op == LoopOp::stream; }

  /// How many messages a stream has in flight: 64, or fewer where they would take more than 256 MiB.
  int window() const { return static_cast<int>(std::clamp<std::size_t>((std::size_t{256} << 20) / bytes, 1, 64)); }

  /// The memory that each rank needs for its buffers.
  std::size_t pool_bytes() const {
    switch (op) {
      case LoopOp::exchange: return 2 * bytes;
      case LoopOp::stream: return static_cast<std::size_t>(window()) * bytes + sizeof(float);
      case LoopOp::halo: return 4 * bytes;
      default: return bytes;
    }
  }
};

/// Checks and times one cell on this rank.
///
/// `Library` has `rank()` and `size()`; `send`, `recv`, `send_async` and `recv_async`, each of a span of floats and
/// a peer; `max_async(span)`; `wait(request)` for the `Library::Request` that the asynchronous calls return; and
/// `slowest(x)`, the maximum of `x` over the ranks.
template <class Library>
class Loop {
 public:
  /// `pool` holds at least `cell.pool_bytes()`.
  Loop(Library& library, LoopCell cell, void* pool)
      : library_(library),
        op_(cell.op),
        window_(cell.window()),
        count_(cell.bytes / sizeof(float)),
        pool_(static_cast<float*>(pool)),
        rank_(library.rank()),
        ranks_(library.size()) {}

  /// The median over batches of the slowest rank's mean time. If any rank got a wrong value, all return nothing.
  std::optional<double> measure_microseconds() {
    const auto batch = [&](int steps) {
      using Clock = std::chrono::steady_clock;
      library_.slowest(0);  // Acts as a barrier.
      const Clock::time_point start = Clock::now();
      for (int index = 0; index < steps; ++index) step<Check::last_element>();
      return library_.slowest(std::chrono::duration<double, std::micro>(Clock::now() - start).count() / steps);
    };

    step<Check::every_element>();
    const double step_microseconds = median_of_batches<9>(batch, 1);
    step<Check::every_element>();

    if (library_.slowest(wrong_ ? 1 : 0) > 0) return std::nullopt;
    if (op_ == LoopOp::ping_pong) return step_microseconds / 2;
    return op_ == LoopOp::stream ? step_microseconds / window_ : step_microseconds;
  }

 private:
  /// How much of a message a step checks. A timed step fills it with one value and checks only the last element, so
  /// that checking adds little to the time.
  enum class Check { last_element, every_element };

  template <Check check>
  void step() {
    ++step_;
    switch (op_) {
      case LoopOp::ping_pong: return ping_pong<check>();
      case LoopOp::exchange: return exchange<check>();
      case LoopOp::stream: return stream<check>();
      case LoopOp::halo: return halo<check>();
      case LoopOp::all_reduce_async: return all_reduce_async<check>();
    }
  }

  // Each recv rewrites the buffer that is sent next, so a timed step has only to give the last element a new value.
  template <Check check>
  void ping_pong() {
    const std::span<float> data = buffer(0);
    const auto send = [&] {
      write<check>(check == Check::every_element ? data : data.last(1), 0);
      library_.send(data, partner());
    };
    if (rank_ % 2 == 0) send();
    library_.recv(data, partner());
    expect_message<check>(data, partner(), 0);
    if (rank_ % 2 == 1) send();
  }

  template <Check check>
  void exchange() {
    write<check>(buffer(0), 0);
    requests_.push_back(library_.recv_async(buffer(1), partner()));
    requests_.push_back(library_.send_async(buffer(0), partner()));
    wait_all();
    expect_message<check>(buffer(1), partner(), 0);
  }

  template <Check check>
  void stream() {
    const std::span<float> acknowledgement(pool_ + static_cast<std::size_t>(window_) * count_, 1);
    if (rank_ % 2 == 0) {
      for (int message = 0; message < window_; ++message) {
        write<check>(buffer(message), message);
        requests_.push_back(library_.send_async(buffer(message), partner()));
      }
      wait_all();
      library_.recv(acknowledgement, partner());
    } else {
      for (int message = 0; message < window_; ++message) {
        requests_.push_back(library_.recv_async(buffer(message), partner()));
      }
      wait_all();
      for (int message = check == Check::every_element ? 0 : window_ - 1; message < window_; ++message) {
        expect_message<check>(buffer(message), partner(), message);
      }
      library_.send(acknowledgement, partner());
    }
  }

  // Message 0 travels to the right and message 1 to the left. They are posted in that order on both sides, so they
  // also match where the two neighbours are the same rank.
  template <Check check>
  void halo() {
    const int left = (rank_ + ranks_ - 1) % ranks_;
    const int right = (rank_ + 1) % ranks_;
    write<check>(buffer(0), 0);
    write<check>(buffer(1), 1);
    requests_.push_back(library_.recv_async(buffer(2), left));
    requests_.push_back(library_.recv_async(buffer(3), right));
    requests_.push_back(library_.send_async(buffer(0), right));
    requests_.push_back(library_.send_async(buffer(1), left));
    wait_all();
    expect_message<check>(buffer(2), left, 0);
    expect_message<check>(buffer(3), right, 1);
  }

  template <Check check>
  void all_reduce_async() {
    write<check>(buffer(0), 0);
    requests_.push_back(library_.max_async(buffer(0)));
    wait_all();
    expect<check>(buffer(0), [&](std::size_t element) {
      float largest = 0;
      for (int source = 0; source < ranks_; ++source) largest = std::max(largest, value(source, 0, element));
      return largest;
    });
  }

  void wait_all() {
    for (typename Library::Request& request : requests_) library_.wait(request);
    requests_.clear();
  }

  int partner() const { return rank_ ^ 1; }
  std::span<float> buffer(int index) const { return {pool_ + static_cast<std::size_t>(index) * count_, count_}; }

  /// A hash of the step and the arguments, so that stale or misplaced data shows. Its 24 bits fit a float exactly.
  float value(int source, int message, std::size_t element) const {
    const std::uint32_t hash = step_ * 0x9E3779B1U + static_cast<std::uint32_t>(source) * 0x85EBCA77U +
                               static_cast<std::uint32_t>(message) * 0xC2B2AE3DU +
                               static_cast<std::uint32_t>(element) * 0x27D4EB2FU;
    return static_cast<float>(static_cast<int>(hash >> 8));
  }

  /// Writes new values to a message that this rank sends. An unchanged message would stay in the receiver's cache.
  template <Check check>
  void write(std::span<float> data, int message) const {
    if constexpr (check == Check::every_element) {
      for (std::size_t element = 0; element < data.size(); ++element) data[element] = value(rank_, message, element);
    } else {
      std::ranges::fill(data, value(rank_, message, 0));
    }
  }

  /// Compares `data` with `expected`, and sets `wrong_` on a difference. It does not throw, because a rank that stopped
  /// would leave its peers waiting.
  template <Check check, class Expected>
  void expect(std::span<const float> data, const Expected& expected) {
    if constexpr (check == Check::every_element) {
      unsigned differences = 0;
      for (std::size_t element = 0; element < data.size(); ++element) differences |= data[element] != expected(element);
      wrong_ |= differences != 0;
    } else {
      wrong_ |= data.back() != expected(0);
    }
  }

  template <Check check>
  void expect_message(std::span<const float> data, int source, int message) {
    expect<check>(data, [&](std::size_t element) { return value(source, message, element); });
  }

  Library& library_;
  LoopOp op_;
  int window_;
  std::size_t count_;  // The floats in a message.
  float* pool_;
  int rank_;
  int ranks_;
  std::vector<typename Library::Request> requests_;
  std::uint32_t step_ = 0;
  bool wrong_ = false;
};

}  // namespace colligo::cli
