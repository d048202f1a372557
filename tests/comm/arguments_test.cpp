#include "support/ranks.hpp"

namespace colligo::test {
namespace {

TEST(Arguments, AreRefusedByNameAndTheGroupLivesOn) {
  on_ranks({.size = 2}, [](const Group& world) {
    std::vector<float> floats(8);
    std::vector<int> ints(8);
    std::vector<std::complex<float>> complexes(2);
    std::vector<std::byte> bytes(8);
    const std::span all(floats);
    const auto refused = [&](const std::string& part, const std::function<void()>& call) {
      EXPECT_TRUE(throws(call, "InvalidArgument", {}, part));
      std::array<int, 1> value{world.rank() + 1};
      world.all_reduce(value);
      EXPECT_EQ(value[0], 3);
    };
    const auto own = [&](std::size_t shift) { return all.subspan(3UL * world.rank() + shift, 3); };

    refused("root 2 is out of range for a group of 2", [&] { world.broadcast(floats, 2); });
    refused("root -1 is out of range", [&] { world.reduce_async(floats, -1).wait(); });
    refused("output is too short: it has 3 elements, and the input 4",
            [&] { world.all_reduce(all.first(3), all.last(4)); });
    refused("block of the output is too short", [&] { world.all_gather(all.first(4), all.last(3)); });
    refused("output is too long", [&] { world.reduce_scatter(all.first(3), all.last(4)); });
    refused("7 elements, which do not divide among 2 ranks", [&] { world.all_gather(all.first(7), all.last(1)); });
    refused("3 blocks for 2 ranks", [&] { world.all_gather({all.first(3), {1, 1, 1}}, all.last(1)); });
    refused("counts add up to 4", [&] { world.all_gather({all.first(3), {2, 2}}, all.last(2)); });
    refused("impossible count", [&] { world.all_gather({all.first(3), {SIZE_MAX, 4}}, all.last(2)); });
    refused("partly overlap", [&] { world.all_reduce(all.first(5), all.last(5)); });
    refused("partly overlap", [&] { world.all_gather(all.first(6), own(1)); });
    refused("partly overlap", [&] { world.reduce_scatter(own(2), all.first(6)); });
    refused("partly overlap", [&] {
      world.all_to_all(std::vector{all.first(4), all.last(4)}, std::vector{all.last(4), all.first(4)});
    });
    refused("blocks of the output overlap", [&] {
      world.all_gather(std::vector{all.subspan(0, 2), all.subspan(1, 2)}, all.last(2));
    });
    refused("differ in dtype", [&] { world.all_reduce(floats, ints); });
    refused("is null", [&] { world.all_reduce(Buffer(nullptr, 4, Dtype::int8)); });
    refused("unknown dtype", [&] { world.broadcast(Buffer(ints.data(), 4, Dtype{99}), 0); });
    refused("bit_xor is not defined for float32", [&] { world.all_reduce(floats, Op::bit_xor); });
    refused("premul_sum is not defined for int32", [&] { world.all_reduce(ints, Reduction::premul_sum(2)); });
    refused("max is not defined for complex64", [&] { world.all_reduce(complexes, Op::max); });
    refused("sum is not defined for bytes", [&] { world.all_reduce(bytes); });
    refused("has no function", [&] { world.all_reduce(ints, Op::custom); });
    const auto nothing = [](const void*, const void*, void*, std::size_t) {};
    refused("1 to 256 bytes, not 257", [&] { world.all_reduce(bytes, Reduction::custom({nothing, 257, ""})); });
    refused("not a whole number", [&] { world.all_reduce(bytes, Reduction::custom({nothing, 3, ""})); });
    refused("is for float64, not float32",
            [&] { world.all_reduce(floats, Reduction::custom<double>(std::plus(), "+")); });
    refused("must be positive", [&] { world.run({.timeout = 0s}); });
    refused("must be positive", [&] { world.recv(ints, 0, {.timeout = -1s}); });
    struct Point {
      float x, y;
    };
    std::vector<Point> points(3);
    refused("3 elements, which do not divide among 2 ranks", [&] { world.all_to_all(points, points); });
    refused("has 3 elements, but its counts add up to 4", [&] {
      world.all_gather({points, {2, 2}}, std::span(points).first(2));
    });
    refused("as the binding said {}", [&] { world.run({.refusal = "as the binding said {}"}); });

    refused("destination 2 is out of range", [&] { world.send(floats, 2); });
    refused("destination -1 is out of range", [&] { world.send_async(floats, any_source).wait(); });
    refused("source -2 is out of range", [&] { world.recv(floats, -2); });
    refused("member 5 is out of range", [&] { world.subgroup({0, 1, 5}); });
    refused("rank 1 is listed twice", [&] { world.subgroup({1, 0, 1}); });
    refused("is not listed", [&] { world.subgroup({1 - world.rank()}); });
  });
}

TEST(Arguments, InputsMayOverlapEachOther) {
  on_ranks({.size = 2}, [](const Group& world) {
    const auto mine = pattern(5, world.rank());
    std::vector<std::vector<int>> received(2, std::vector<int>(5));
    world.all_to_all(received, std::vector<ConstBuffer>{mine, mine});
    EXPECT_EQ(received, (std::vector{pattern(5, 0), pattern(5, 1)}));
  });
}

TEST(Arguments, TypesGiveTheirDtypes) {
  static_assert(dtype_of<signed char> == Dtype::int8 && dtype_of<long long> == Dtype::int64);
  static_assert(dtype_of<std::uint16_t> == Dtype::uint16 && dtype_of<char> == Dtype::bytes);
  static_assert(!std::convertible_to<std::vector<float>, ConstBuffer>, "a temporary would dangle");
  static_assert(!std::convertible_to<std::vector<std::vector<float>>, ConstBlocks>);
  static_assert(!std::convertible_to<const std::vector<float>&, Buffer>);
  static_assert(!std::convertible_to<std::vector<float*>&, Buffer>);
  struct Particle {
    double position;
    int charge;
  };
  std::vector<Particle> particles(3);
  EXPECT_EQ(Buffer(particles).size_bytes(), 3 * sizeof(Particle));
}

}  // namespace
}  // namespace colligo::test
