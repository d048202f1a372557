// The benchmark's check must itself be able to fail.
#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <utility>

#include "bench/loop.hpp"
#include "bench/loop_library.hpp"
#include "bench/pattern.hpp"
#include "bench/workload.hpp"
#include "kernels/reference.hpp"
#include "support/ranks.hpp"
#include "transport/shm/heap.hpp"

namespace colligo::cli {
namespace {

TEST(BenchPattern, FindsAnyWrongElement) {
  for (int type = 0; type <= static_cast<int>(Dtype::complex128); ++type) {
    const auto dtype = static_cast<Dtype>(type);
    std::vector<std::byte> memory(10'000 * size_of(dtype));
    const Buffer buffer(memory.data(), 10'000, dtype);
    const Pattern pattern(dtype, 1, 0, 3);
    pattern.write(buffer);

    EXPECT_EQ(pattern.find_difference(buffer.slice(5000, 5000), 5000), std::nullopt);
    EXPECT_NE(pattern.find_difference(buffer.slice(4096, 4096), 0), std::nullopt);
    EXPECT_NE(Pattern(dtype, 1, 0, 2).find_difference(buffer, 0), std::nullopt);
    for (const std::size_t element : {9999, 4099, 4098, 0}) {
      memory[(element + 1) * size_of(dtype) - 1] ^= std::byte{1};
      EXPECT_EQ(pattern.find_difference(buffer, 0), element) << name(dtype);
    }
  }
}

TEST(BenchPattern, RoundsSixteenBitSumsAsTheContractDoes) {
  for (const Dtype dtype : {Dtype::float16, Dtype::bfloat16}) {
    for (unsigned value = 0; value < 65'504; ++value) {
      const std::uint64_t bits = kernels::reference::narrow(dtype, static_cast<float>(value));
      ASSERT_EQ(repeated(dtype, value), bits * 0x0001'0001'0001'0001) << name(dtype) << ' ' << value;
    }
  }
}

TEST(BenchMemory, IsSharedOnlyWhenAskedFor) {
  test::on_ranks({.size = 1}, [](const Group& world) {
    for (const bool shared : {false, true}) {
      const BenchMemory memory({Dtype::float32, {}, 400, shared, 400}, world);
      for (const void* data : {memory.input.get(), memory.output.get(), memory.pool.get()}) {
        EXPECT_EQ(shm::heap::find({static_cast<const std::byte*>(data), 400}).has_value(), shared);
      }
    }
  });
}

// Ranks that draw from different seeds make matching calls, but each gets data that it does not expect.
TEST(BenchWorkload, NoticesWrongDataOnEveryRankThatReceives) {
  test::on_ranks({.size = 3}, [](const Group& world) {
    const BenchMemory memory({Dtype::float32, {}, 400}, world);
    for (int index = static_cast<int>(Kind::broadcast); index <= static_cast<int>(Kind::all_to_all); ++index) {
      const auto kind = static_cast<Kind>(index);
      const Workload workload(world, {kind, 400}, Dtype::float32, memory);
      workload.verify(7);

      const bool to_root = kind == Kind::reduce || kind == Kind::gather;
      const bool from_root = kind == Kind::broadcast || kind == Kind::scatter;
      const bool receives = world.rank() == 0 ? !from_root : !to_root;
      const test::Caught caught = test::caught([&] { workload.verify(world.rank()); });
      EXPECT_EQ(caught.text.find("wrong result on rank") != std::string::npos, receives) << name(kind);
    }
  });
}

constexpr std::array all_loop_ops{LoopOp::ping_pong, LoopOp::exchange, LoopOp::stream, LoopOp::halo,
                                  LoopOp::all_reduce_async};
constexpr std::size_t loop_floats = 8;

/// Colligo, but it shows `before_send` each message or input, other than a stream's acknowledgement, and lets it
/// change the data.
struct TamperingLibrary {
  using Request = Work;

  int rank() const { return library.rank(); }
  int size() const { return library.size(); }
  void send(std::span<float> data, int peer) const { library.send(tampered(data), peer); }
  void recv(std::span<float> data, int peer) const { library.recv(data, peer); }
  Work send_async(std::span<float> data, int peer) const { return library.send_async(tampered(data), peer); }
  Work recv_async(std::span<float> data, int peer) const { return library.recv_async(data, peer); }
  Work max_async(std::span<float> data) const { return library.max_async(tampered(data)); }
  static void wait(const Work& work) { work.wait(); }
  double slowest(double value) const { return library.slowest(value); }

  std::span<float> tampered(std::span<float> data) const {
    if (data.size() == loop_floats) before_send(data);
    return data;
  }

  LoopLibrary library;
  std::function<void(std::span<float>)> before_send;
};

/// Whether the loop found its results right. The pool has exactly the size that the cell asks for.
bool loop_passes(const Group& world, LoopOp op, const std::function<void(std::span<float>)>& before_send) {
  const LoopCell cell{op, loop_floats * sizeof(float)};
  std::vector<float> pool(cell.pool_bytes() / sizeof(float));
  const TamperingLibrary library{{world}, before_send};
  return Loop(library, cell, pool.data()).measure_microseconds().has_value();
}

TEST(BenchLoop, NeverSendsTheSameMessageTwiceInARow) {
  test::on_ranks({.size = 2}, [](const Group& world) {
    for (const LoopOp op : all_loop_ops) {
      std::map<const float*, float> last_sent;
      int repeats = 0;
      EXPECT_TRUE(loop_passes(world, op, [&](std::span<float> data) {
        if (std::exchange(last_sent[data.data()], data.back()) == data.back()) ++repeats;
      })) << name(op);
      EXPECT_EQ(repeats, 0) << name(op);
    }
  });
}

TEST(BenchLoop, EveryRankLearnsOfOneWrongElement) {
  test::on_ranks({.size = 4}, [](const Group& world) {
    for (const LoopOp op : all_loop_ops) {
      int sent = 0;
      EXPECT_FALSE(loop_passes(world, op, [&](std::span<float> data) {
        if (world.rank() == 2 && sent++ == 0) data[3] = 1e9F;
      })) << name(op);
    }
  });
}

TEST(BenchLoop, ChecksTheTimedStepsToo) {
  test::on_ranks({.size = 2}, [](const Group& world) {
    for (const LoopOp op : all_loop_ops) {
      const int messages_per_step = op == LoopOp::stream ? 64 : op == LoopOp::halo ? 2 : 1;
      int sent = 0;
      EXPECT_FALSE(loop_passes(world, op, [&](std::span<float> data) {
        if (world.rank() == 0 && ++sent == 7 * messages_per_step) data.back() = 1e9F;
      })) << name(op);
    }
  });
}

TEST(BenchLoop, StreamsFewerMessagesAtOnceAboveFourMiB) {
  EXPECT_EQ((LoopCell{LoopOp::stream, 4}.window()), 64);
  EXPECT_EQ((LoopCell{LoopOp::stream, 4 << 20}.window()), 64);
  EXPECT_EQ((LoopCell{LoopOp::stream, 64 << 20}.window()), 4);
  EXPECT_EQ((LoopCell{LoopOp::stream, 1 << 30}.window()), 1);
}

}  // namespace
}  // namespace colligo::cli
