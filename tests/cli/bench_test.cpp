// The benchmark's check must itself be able to fail.
#include <gtest/gtest.h>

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
      const BenchMemory memory({Dtype::float32, {}, 400, shared}, world);
      for (const void* data : {memory.input.get(), memory.output.get()}) {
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

}  // namespace
}  // namespace colligo::cli
