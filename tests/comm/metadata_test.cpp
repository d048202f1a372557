// Shapes, and element types that travel as bytes: which differ, and which match though they are not equal.
#include <list>
#include <numeric>

#include "coll/signature.hpp"
#include "support/ranks.hpp"

namespace colligo::test {
namespace {

using Lengths = std::vector<std::int64_t>;

/// Owns arrays of int32 with a shape. Element i of an array with the seed s is 1000 s + i.
class Arrays {
 public:
  Buffer make(const Lengths& shape, int seed = 0) {
    Array& array = arrays_.emplace_back(Array{shape, {}, {}});
    array.values.resize(std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
    std::iota(array.values.begin(), array.values.end(), 1000 * seed);
    array.metadata.shape = array.shape;
    Buffer buffer(array.values);
    buffer.metadata = &array.metadata;
    return buffer;
  }

 private:
  struct Array {
    Lengths shape;
    std::vector<std::int32_t> values;
    Metadata metadata;
  };
  std::list<Array> arrays_;
};

std::span<const std::int32_t> values(const ConstBuffer& buffer) {
  return {static_cast<const std::int32_t*>(buffer.data), buffer.count};
}

enum class Form : std::uint8_t { flat, stacked, concatenated, counts, list };
constexpr std::array forms{Form::flat, Form::stacked, Form::concatenated, Form::counts, Form::list};

/// One block of the shape `block` for each of `ranks`. Block r holds what an array of them all would.
Blocks make_blocks(Arrays& arrays, Form form, const Lengths& block, int ranks, int seed) {
  const std::size_t count = arrays.make(block).count;
  Lengths shape = block;
  shape[0] *= ranks;
  if (form == Form::flat) shape = {static_cast<std::int64_t>(count) * ranks};
  if (form == Form::stacked) (shape = block).insert(shape.begin(), ranks);
  if (form == Form::counts) return {arrays.make(shape, seed), std::vector(ranks, count)};
  if (form != Form::list) return arrays.make(shape, seed);
  Blocks blocks;
  for (int rank = 0; rank < ranks; ++rank) {
    auto* const first = static_cast<std::int32_t*>(blocks.list.emplace_back(arrays.make(block)).data);
    std::iota(first, first + count, 1000 * seed + rank * static_cast<int>(count));
  }
  return blocks;
}

constexpr std::array kinds{Kind::broadcast,  Kind::reduce,  Kind::all_reduce,     Kind::gather,
                           Kind::all_gather, Kind::scatter, Kind::reduce_scatter, Kind::all_to_all};

/// A call with root 0 in which this rank's blocks have the shape `block`, and its inputs the seed `rank`.
Call make_call(Arrays& arrays, Kind kind, Form form, const Lengths& block, int rank, int ranks) {
  Call call{.kind = kind};
  const bool gathers = kind == Kind::gather || kind == Kind::all_gather || kind == Kind::all_to_all;
  const bool scatters = kind == Kind::scatter || kind == Kind::reduce_scatter || kind == Kind::all_to_all;
  call.output = gathers ? make_blocks(arrays, form, block, ranks, rank) : Blocks(arrays.make(block, rank));
  const Blocks input = scatters ? make_blocks(arrays, form, block, ranks, rank) : Blocks(arrays.make(block, rank));
  call.input.flat = input.flat;
  call.input.list.assign(input.list.begin(), input.list.end());
  return call;
}

/// For a call from `make_call` on 3 ranks, with blocks of `count` elements.
void expect_result(const Call& call, int rank, int count) {
  const Kind kind = call.kind;
  if (rank != 0 && (kind == Kind::reduce || kind == Kind::gather)) return;
  const bool gathers = kind == Kind::gather || kind == Kind::all_gather || kind == Kind::all_to_all;
  const bool scatters = kind == Kind::scatter || kind == Kind::reduce_scatter || kind == Kind::all_to_all;
  const bool sums = kind == Kind::reduce || kind == Kind::all_reduce || kind == Kind::reduce_scatter;
  for (int from = 0; from < (gathers ? 3 : 1); ++from) {
    const auto got = values(gathers ? call.output.block(from, 3) : call.output.flat);
    for (int i = 0; i < count; ++i) {
      const int index = i + (scatters ? rank * count : 0);
      ASSERT_EQ(got[i], sums ? 3000 + 3 * index : 1000 * from + index);
    }
  }
}

TEST(Shapes, ThatDifferAreAMismatchInEveryCollective) {
  on_ranks({.size = 3}, [](const Group& world) {
    for (const Kind kind : kinds) {
      for (const Form form : forms) {
        if (kind == Kind::all_to_all && form == Form::flat) continue;
        SCOPED_TRACE(testing::Message() << name(kind) << " in form " << static_cast<int>(form));
        Arrays arrays;
        const Lengths block = world.rank() == 2 ? Lengths{5, 2} : Lengths{2, 5};
        const Call call = make_call(arrays, kind, form, block, world.rank(), 3);
        const Caught error = caught([&] { world.subgroup({0, 1, 2}).run(call); });
        EXPECT_EQ(error.type, "Mismatch");
        EXPECT_EQ(error.culprits, std::vector{2}) << error.text;
        EXPECT_TRUE(error.text.find(", 5)") != std::string::npos && error.text.find("5, 2)") != std::string::npos)
            << error.text;
      }
    }
  });
}

TEST(Shapes, MatchFlatBuffersAndIgnoreOnesInEveryForm) {
  on_ranks({.size = 3}, [](const Group& world) {
    const std::array<Lengths, 5> blocks{{{2, 5}, {10}, {2, 1, 5}, {1, 2, 5, 1}, {10, 1}}};
    for (const Kind kind : kinds) {
      for (std::size_t turn = 0; turn < 25; ++turn) {
        SCOPED_TRACE(testing::Message() << name(kind) << " in turn " << turn);
        Arrays arrays;
        Form form = forms.at((turn + 2 * static_cast<std::size_t>(world.rank())) % 5);
        const Lengths& block = blocks.at((turn / 5 + world.rank()) % 5);
        // These two compare the rows of their inputs, and rows of 10 are not rows of 5.
        const bool by_rows = kind == Kind::reduce_scatter || kind == Kind::all_to_all;
        if (by_rows && form == Form::stacked && block[0] == 10) form = Form::flat;
        const Call call = make_call(arrays, kind, form, block, world.rank(), 3);
        turn % 2 == 0 ? world.run(call) : world.run_coalesced(std::array{Call{}, call});
        expect_result(call, world.rank(), 10);
      }
    }
  });
}

TEST(Shapes, ThatMatchFlatOnesAreReducedOnceInPlaceAtAnyLength) {
  on_ranks({.size = 2}, [](const Group& world) {
    const Lengths shape{1000, 300};
    const Metadata metadata{shape};
    const auto allocated = world.allocate<std::int32_t>(300'000);
    std::vector<std::int32_t> ordinary(allocated.size());
    for (const std::span<std::int32_t> data : {std::span<std::int32_t>(allocated), std::span(ordinary)}) {
      std::iota(data.begin(), data.end(), world.rank());
      Buffer buffer(data);
      if (world.rank() == 1) buffer.metadata = &metadata;
      world.all_reduce_async(buffer).wait();
      for (std::size_t i = 0; i < data.size(); ++i) ASSERT_EQ(data[i], 2 * i + 1);
    }
  });
}

TEST(Shapes, CostNoSecondExchangeIfAllRanksRunTheSameCode) {
  for (const Kind kind : kinds) {
    for (const Form form : forms) {
      for (const Lengths& block : {Lengths{2, 5}, Lengths{10}, Lengths{1, 10}, Lengths{2, 3, 4}}) {
        Arrays arrays;
        const coll::Signature first = coll::sign(make_call(arrays, kind, form, block, 0, 3), 0, 3);
        std::uint64_t checksum = first.count_checksum;
        for (int rank = 1; rank < 3; ++rank) {
          const coll::Signature other = coll::sign(make_call(arrays, kind, form, block, rank, 3), rank, 3);
          EXPECT_EQ(other.digest, first.digest) << name(kind) << " in form " << static_cast<int>(form);
          checksum += other.count_checksum;
        }
        EXPECT_EQ(checksum, 0) << name(kind) << " in form " << static_cast<int>(form);
      }
    }
  }
}

TEST(Shapes, AFlatRankDoesNotHideTwoThatDiffer) {
  on_ranks({.size = 3}, [](const Group& world) {
    Arrays arrays;
    const Buffer data = arrays.make(std::array<Lengths, 3>{{{6}, {2, 3}, {3, 2}}}.at(world.rank()));
    const Call barrier;
    EXPECT_TRUE(throws(
        [&] {
          world.run_coalesced(std::array{barrier, Call{Kind::all_reduce, data, data}});
        },
        "Mismatch", {1, 2}, "all_reduce int32[6] sum with shape (3, 2)"));
  });
}

TEST(Shapes, UnevenBlocksAgreeInAllButTheFirstDimension) {
  on_ranks({.size = 3}, [](const Group& world) {
    Arrays arrays;
    const std::vector<std::size_t> counts{0, 6, 24};
    const std::int64_t rows = std::array{0, 1, 4}.at(world.rank());
    const Buffer all = arrays.make({5, 2, 3});
    world.all_gather({all, counts}, arrays.make({rows, 2, 3}, world.rank()));
    EXPECT_EQ(values(all)[5], 1005);
    EXPECT_EQ(values(all)[29], 2023);
    // A flat buffer takes blocks of any shapes.
    const Lengths ragged = std::array<Lengths, 3>{{{0}, {3, 2}, {6, 4}}}.at(world.rank());
    world.gather({arrays.make({30}), counts}, arrays.make(ragged), 1);
    EXPECT_TRUE(throws(
        [&] {
          world.gather({all, counts}, arrays.make(world.rank() == 1 ? Lengths{3, 2} : Lengths{rows, 6}), 0);
        },
        "Mismatch", {1}, "rank 1 sends shape (3, 2) to rank 0, which expects blocks cut from shape (5, 2, 3)"));
  });
}

TEST(Shapes, OfArraysThatAreCutAgreeInTheirRows) {
  on_ranks({.size = 2}, [](const Group& world) {
    for (const auto& shapes : {std::array<Lengths, 2>{{{2, 3}, {3, 2}}}, std::array<Lengths, 2>{{{2, 6}, {4, 3}}}}) {
      Arrays arrays;
      const Buffer data = arrays.make(shapes.at(world.rank()));
      const Buffer half = arrays.make({static_cast<std::int64_t>(data.count / 2)});
      EXPECT_TRUE(throws([&] { world.subgroup({0, 1}).reduce_scatter(half, data); }, "Mismatch", {0, 1}, "shape (2, "));
      EXPECT_TRUE(throws([&] { world.subgroup({0, 1}).all_to_all(data, data); }, "Mismatch", {0, 1}, "shape (2, "));
    }
  });
}

TEST(Shapes, OfOneRanksOwnBuffersAreChecked) {
  on_ranks({.size = 2}, [](const Group& world) {
    Arrays arrays;
    EXPECT_TRUE(throws(
        [&] {
          world.all_reduce(arrays.make({3, 2}), arrays.make({2, 3}));
        },
        "InvalidArgument", {}, "the input has shape (2, 3), but the output shape (3, 2)"));
    EXPECT_TRUE(throws(
        [&] {
          world.all_gather(arrays.make({4, 6}), arrays.make({4, 3}));
        },
        "InvalidArgument", {}, "blocks cut from shape (4, 6)"));
    Buffer wrong = arrays.make({2, 3});
    wrong.count = 4;
    EXPECT_TRUE(throws([&] { world.broadcast(wrong, 0); }, "InvalidArgument", {}, "does not fit a buffer of 4"));
    const Buffer merged = arrays.make({12, 4});
    world.all_gather(merged, arrays.make({2, 3, 4}, world.rank()));
    EXPECT_EQ(values(merged)[47], 1023);
  });
}

TEST(Shapes, OfMessagesAreComparedAndAMisfitStays) {
  on_ranks({.size = 2}, [](const Group& world) {
    for (const std::int64_t rows : {2, 200'000}) {
      Arrays arrays;
      // All are sent before any is received, and they are received in reverse. Each must keep its own shape.
      const std::array<Lengths, 5> shapes{{{rows, 3}, {3, rows}, {3 * rows}, {3, 1, rows}, {rows, 3}}};
      std::vector<Work> sends;
      for (int tag = 0; world.rank() == 0 && tag < 5; ++tag) {
        sends.push_back(world.send_async(arrays.make(shapes.at(tag), tag), 1, {.tag = tag}));
      }
      world.barrier();
      wait_all(sends);
      if (world.rank() == 0) continue;
      const auto receive = [&](int tag, const Lengths& shape) {
        const Buffer buffer = arrays.make(shape, 9);
        world.recv(buffer, 0, {.tag = tag});
        EXPECT_EQ(values(buffer)[3 * rows - 1], std::int64_t{1000} * tag + 3 * rows - 1);
      };
      const std::string tall = "(" + std::to_string(rows) + ", 3)";
      const std::string wide = "(3, " + std::to_string(rows) + ")";
      const std::string both = ("has shape " + tall).append(", but the buffer has shape ").append(wide);
      EXPECT_TRUE(throws([&] { receive(4, {3, rows}); }, "InvalidArgument", {}, both));
      EXPECT_TRUE(throws([&] { receive(4, {rows, 4}); }, "InvalidArgument", {}, "has shape " + tall));
      receive(4, {rows + 5, 3});
      receive(3, {3, rows});
      receive(2, {3, rows});
      EXPECT_TRUE(throws([&] { receive(1, {rows, 3}); }, "InvalidArgument", {}, "has shape " + wide));
      receive(1, {4 * rows});
      receive(0, {2, rows, 3});
    }
  });
}

TEST(Shapes, OfManyMessagesThatFillTheConnectionStayInStep) {
  on_ranks({.size = 2}, [](const Group& world) {
    Arrays arrays;
    std::vector<Work> works;
    std::vector<Buffer> buffers;
    for (int i = 0; i < 12'000; ++i) {
      const Buffer buffer = buffers.emplace_back(arrays.make({2, 2 + i / 2 % 7}, world.rank() == 0 ? i : 0));
      works.push_back(world.rank() == 0 ? world.send_async(buffer, 1) : world.recv_async(buffer, 0));
    }
    wait_all(works);
    for (int i = 0; i < 12'000; ++i) ASSERT_EQ(values(buffers[i])[3], 1000 * i + 3);
  });
}

struct Pair {
  std::int32_t first, second;
};
struct Triple {
  std::int32_t first, second, third;
};

TEST(ElementTypes, StructsOfAnotherSizeOrNameAreAMismatch) {
  on_ranks({.size = 3}, [](const Group& world) {
    std::array<Pair, 3> pairs{};
    std::array<Triple, 2> triples{};
    const bool odd = world.rank() == 1;
    EXPECT_TRUE(throws(
        [&] {
          world.subgroup({0, 1, 2}).broadcast(odd ? Buffer(triples) : Buffer(pairs), 0);
        },
        "Mismatch", {1}, "bytes[24] root 0 of 12-byte structs"));
    // The names differ only beyond the length that is sent.
    const std::string type = std::string(1000, 'x') + (odd ? "a" : "b");
    const Metadata metadata{.type = type};
    Buffer named(pairs);
    named.metadata = &metadata;
    EXPECT_TRUE(throws([&] { world.broadcast(named, 0); }, "Mismatch", {1}, "of xxx"));
  });
}

TEST(ElementTypes, OfMessagesAreComparedUnlessOneSideIsPlainBytes) {
  on_ranks({.size = 2}, [](const Group& world) {
    std::array<Pair, 3> pairs{{{1, 2}, {3, 4}, {5, 6}}};
    const std::array expected{1, 2, 3, 4, 5, 6};
    if (world.rank() == 0) {
      world.send(pairs, 1);
      world.send(std::as_bytes(std::span(pairs)), 1);
      return world.send(expected, 1);
    }
    std::array<Triple, 2> triples{};
    std::array<int, 6> numbers{};
    EXPECT_TRUE(throws([&] { world.recv(triples); }, "InvalidArgument", {}, "is 8-byte structs, but the buffer is 12"));
    EXPECT_TRUE(throws([&] { world.recv(numbers); }, "InvalidArgument", {}, "but the buffer is int32"));
    world.recv(std::as_writable_bytes(std::span(numbers)));
    EXPECT_EQ(numbers, expected);
    world.recv(triples);
    EXPECT_EQ(triples[1].third, 6);
    EXPECT_TRUE(throws([&] { world.recv(pairs); }, "InvalidArgument", {}, "is int32, but the buffer is 8-byte"));
  });
}

TEST(ElementTypes, PlainBytesAndUnnamedStructsMatchNamedOnes) {
  on_ranks({.size = 3}, [](const Group& world) {
    std::array<Pair, 3> pairs{};
    pairs.at(world.rank()) = {world.rank(), 7};
    const Metadata metadata{.type = "{a: int32, b: int32}"};
    Buffer all = world.rank() == 0 ? Buffer(std::as_writable_bytes(std::span(pairs))) : Buffer(pairs);
    if (world.rank() == 2) all.metadata = &metadata;
    world.all_gather(all, all.slice(world.rank() * sizeof(Pair), sizeof(Pair)));
    for (int rank = 0; rank < 3; ++rank) EXPECT_EQ(pairs.at(rank).first * 10 + pairs.at(rank).second, rank * 10 + 7);
  });
}

}  // namespace
}  // namespace colligo::test
