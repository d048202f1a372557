// Every call on device memory gives the reference's result, by each route.
#include <cmath>
#include <limits>

#include "device/rig.hpp"
#include "kernels/reference.hpp"
#include "support/scenario.hpp"
#include "util/shape.hpp"

namespace colligo::test {
namespace {

template <class Void>
void move_to(BasicBlocks<Void>& blocks, const std::byte* from, const Buffer& to) {
  const auto move = [&](BasicBuffer<Void>& buffer) {
    if (buffer.data == nullptr) return;
    buffer.data = static_cast<std::byte*>(to.data) + (static_cast<const std::byte*>(buffer.data) - from);
    buffer.device = to.device;
  };
  move(blocks.flat);
  std::ranges::for_each(blocks.list, move);
}

void run_scenarios(Backend backend, int ranks, int count, const std::vector<std::size_t>& sizes,
                   const std::vector<int>& hosts = {}) {
  on_devices(backend, {.size = ranks, .hosts = hosts}, [&](const Group& world, Gpu& own_stream) {
    const Gpu default_stream(world.rank(), true);
    const Buffer arena = own_stream.allocate((std::ranges::max(sizes) + 256) * 2 * (ranks + 1), Dtype::bytes);
    const bool exact = backend == Backend::shm;
    for (int seed = 1000 * ranks; seed < 1000 * ranks + count; ++seed) {
      Scenario scenario(seed, world.rank(), ranks, sizes, exact ? Values::any : Values::in_any_order, hosts_of(world));
      Call call = scenario.call();
      // A vendor multiplies by the inverse, which only a power of two has exactly.
      if (!exact && call.reduction.op == Op::avg && sample_of(call).dtype >= Dtype::float16 && ranks == 3) continue;

      const Gpu& gpu = (seed + world.rank()) % 3 == 0 ? default_stream : own_stream;
      const std::span<std::byte> memory = scenario.memory();
      const Buffer mirror(arena.data, memory.size(), Dtype::bytes, gpu.device());
      move_to(call.input, memory.data(), mirror);
      move_to(call.output, memory.data(), mirror);

      gpu.copy(mirror, memory);
      (seed / 3 + world.rank()) % 2 == 0 ? world.run(call) : world.start(call).wait();
      gpu.copy(memory, mirror);
      gpu.finish();
      ASSERT_TRUE(scenario.verify());
    }
  });
}

TEST_P(Route, ShortCallsMatchTheReference) {
  for (const int ranks : {1, 2, 3, 4})
    run_scenarios(GetParam(), ranks, ranks == 4 ? 100 : 200, {0, 16, 40, 1000, 20'000});
}

TEST_P(Route, LongCallsMatchTheReference) {
  run_scenarios(GetParam(), 2, 40, {0, 100, 128 << 10, 256 << 10, 1'300'000});
  run_scenarios(GetParam(), 3, 40, {0, 100, 87'376, 500'000});
}

TEST_P(Route, CallsAcrossHostsMatchTheReference) {
  run_scenarios(GetParam(), 4, 60, {0, 40, 1000, 150'000}, {0, 1, 0, 1});
}

TEST_P(Route, ACallLongerThanAllPinnedMemoryIsRight) {
  constexpr std::size_t count = 5'000'003;
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    const Buffer data = gpu.upload(pattern(count, world.rank()));
    world.all_reduce(data);
    EXPECT_TRUE(gpu.download(data) == sum_of_patterns(count, 2));
  });
}

TEST_P(Route, AShapeMatchesAFlatBufferButNotAnotherShape) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    Buffer data = gpu.upload(pattern(600, world.rank()));
    const std::array<std::int64_t, 2> shape{20 + 10 * world.rank(), 30 - 10 * world.rank()};
    const Metadata metadata{shape};
    if (world.rank() == 0) data.metadata = &metadata;
    world.all_reduce_async(data).wait();
    EXPECT_TRUE(gpu.download(data) == sum_of_patterns(600, 2));
    data.metadata = &metadata;
    EXPECT_TRUE(throws([&] { world.all_reduce(data); }, "Mismatch", {0, 1}, "with shape (30, 20)"));
  });
}

TEST_P(Route, TheBlocksOfAListMayBeSeparateAllocations) {
  constexpr std::size_t count = 128;  // Allocations of this size tend to be neighbours.
  on_devices(GetParam(), {.size = 3}, [](const Group& world, Gpu& gpu) {
    const std::vector<Buffer> blocks{gpu.allocate(count, Dtype::int32), gpu.allocate(count, Dtype::int32),
                                     gpu.allocate(count, Dtype::int32)};
    const Buffer own = gpu.upload(pattern(count, world.rank()));
    world.all_gather(blocks, own);
    for (int rank = 0; rank < 3; ++rank) EXPECT_EQ(gpu.download(blocks[rank]), pattern(count, rank));

    world.reduce_scatter(own, blocks);
    std::vector<std::int32_t> tripled = pattern(count, world.rank());
    for (std::int32_t& value : tripled) value *= 3;
    EXPECT_EQ(gpu.download(own), tripled);
  });
}

TEST_P(Route, ACustomReductionSeesWholeElementsInRankOrder) {
  struct Span {
    std::int32_t first, last, count;
  };
  constexpr std::int32_t count = 100'001;
  on_devices(GetParam(), {.size = 3, .hosts = {0, 0, 0}}, [](const Group& world, Gpu& gpu) {
    std::vector<Span> spans(count);
    for (std::int32_t i = 0; i < count; ++i) spans[i] = {i + world.rank(), -i - world.rank(), 1};
    const Buffer data = gpu.upload(spans);
    world.all_reduce(data, Reduction::custom<Span>(
                               [](Span a, Span b) {
                                 return Span{a.first, b.last, a.count + b.count};
                               },
                               "join"));
    spans = gpu.download<Span>(data);
    for (std::int32_t i = 0; i < count; ++i) {
      ASSERT_EQ(std::tuple(spans[i].first, spans[i].last, spans[i].count), std::tuple(i, -i - 2, 3));
    }
  });
}

bool is_nan(double value) { return std::isnan(value); }
bool is_nan(Float16 value) { return std::isnan(kernels::reference::widen(Dtype::float16, value.bits)); }
bool is_nan(BFloat16 value) { return std::isnan(kernels::reference::widen(Dtype::bfloat16, value.bits)); }

/// Min and max of every pair of special values, among more ordinary ones than the vendor's route converts at once.
template <class Float, class Narrow>
void check_min_and_max(const Group& world, Gpu& gpu, Backend route, Narrow narrow) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  constexpr float nan = std::numeric_limits<float>::quiet_NaN();
  constexpr std::array specials{nan, -nan, infinity, -infinity, 0.F, -0.F, 1.5F, -1.5F, -2.F};
  const std::size_t count = std::is_same_v<Float, double> ? 1'100'000 : few;
  const auto value = [&](int rank, std::size_t i) {
    if (i < specials.size() * specials.size()) return specials[rank == 0 ? i / specials.size() : i % specials.size()];
    return static_cast<float>((i * (7 + 4 * rank)) % 101) - 50;
  };
  std::vector<Float> own(count);
  for (std::size_t i = 0; i < count; ++i) own[i] = narrow(value(world.rank(), i));
  const Buffer input = gpu.upload(own);
  const Buffer output = gpu.allocate(count, input.dtype);

  for (const Op op : {Op::min, Op::max}) {
    const int before = route != Backend::shm ? vendor_calls(route).load() : 0;
    world.all_reduce(output, input, op);
    EXPECT_TRUE(route != Backend::nccl || vendor_calls(route) > before) << "the call was staged";
    const std::vector<Float> result = gpu.download<Float>(output);
    for (std::size_t i = 0; i < count; ++i) {
      const float a = value(0, i);
      const float b = value(1, i);
      const bool a_is_less = a < b || (a == b && std::signbit(a));
      if (std::isnan(a) || std::isnan(b)) {
        ASSERT_TRUE(is_nan(result[i])) << a << " and " << b;
      } else {
        const Float expected = narrow(a_is_less == (op == Op::min) ? a : b);
        ASSERT_TRUE(std::ranges::equal(std::as_bytes(std::span(&expected, 1)), std::as_bytes(std::span(&result[i], 1))))
            << name(op) << " of " << a << " and " << b;
      }
    }
  }
}

TEST_P(Route, MinAndMaxKeepANaNAndTheSignOfZero) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    check_min_and_max<float>(world, gpu, GetParam(), [](float value) { return value; });
    check_min_and_max<double>(world, gpu, GetParam(), [](float value) { return double{value}; });
    check_min_and_max<Float16>(world, gpu, GetParam(),
                               [](float value) { return Float16{kernels::reference::narrow(Dtype::float16, value)}; });
    check_min_and_max<BFloat16>(world, gpu, GetParam(), [](float value) {
      return BFloat16{kernels::reference::narrow(Dtype::bfloat16, value)};
    });
  });
}

TEST_P(Route, CallsOnHostAndDeviceMemoryShareOneQueue) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    constexpr int calls = 20;
    std::vector<std::vector<std::int32_t>> on_host(calls);
    std::vector<Buffer> on_device(calls);
    for (int i = 0; i < calls; ++i) on_device[i] = gpu.upload(on_host[i] = pattern(100 + i, world.rank()));
    std::vector<Work> works;
    for (int i = 0; i < calls; ++i) {
      works.push_back(world.all_reduce_async(on_host[i]));
      i % 4 == 3 ? world.all_reduce(on_device[i]) : works.push_back(world.all_reduce_async(on_device[i]));
    }
    for (const Work& work : works) work.wait();
    for (int i = 0; i < calls; ++i) {
      EXPECT_EQ(on_host[i], sum_of_patterns(100 + i, 2));
      EXPECT_EQ(gpu.download(on_device[i]), on_host[i]);
    }
  });
}

TEST_P(Route, SubgroupsHaveRoutesOfTheirOwn) {
  on_devices(GetParam(), {.size = 3}, [](const Group& world, Gpu& gpu) {
    if (world.rank() != 1) {
      const Buffer data = gpu.upload(pattern(50, world.rank()));
      world.subgroup({2, 0}).broadcast(data, 0);
      EXPECT_EQ(gpu.download(data), pattern(50, 2));
    }
    const Buffer data = gpu.upload(pattern(50, world.rank()));
    world.all_reduce(data);
    EXPECT_EQ(gpu.download(data), sum_of_patterns(50, 3));
  });
}

}  // namespace
}  // namespace colligo::test
