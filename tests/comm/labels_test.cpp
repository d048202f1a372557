// A binding's labels: their words in errors, and the comparison of their signatures.
#include <fmt/core.h>

#include "support/ranks.hpp"

namespace colligo::test {
namespace {

constexpr Label::Type label_int{"INT", 4};
constexpr Label::Type label_real{"REAL", 4};
constexpr Label::Type label_byte{"BYTE", 1};

Buffer untyped(std::vector<std::int32_t>& values) { return {values.data(), 4 * values.size(), Dtype::bytes}; }

TEST(Labels, GiveAMismatchItsWords) {
  on_ranks({.size = 3}, [](const Group& world) {
    std::vector<std::int32_t> data(world.rank() == 1 ? 7 : 8);
    const auto call = [&] {
      world.run({.kind = Kind::all_reduce, .output = data, .input = data, .label = {"Sum", &label_int, "PLUS"}});
    };
    const Caught error = caught(call);
    EXPECT_EQ(error.culprits, std::vector{1});
    EXPECT_NE(error.text.find("rank 1      Sum INT[7] PLUS"), std::string::npos) << error.text;
    EXPECT_NE(error.text.find(fmt::format("call 1: Sum INT[{}] PLUS", data.size())), std::string::npos) << error.text;
  });
}

TEST(Labels, MayDifferIfTheirSignaturesMatch) {
  on_ranks({.size = 3}, [](const Group& world) {
    const std::array<Label, 3> labels{
        {{"One", &label_int, nullptr, 5}, {"Other", &label_byte}, {"One", &label_real, nullptr, 5}}};
    std::vector<std::int32_t> data = pattern(9, world.rank());
    world.run({.kind = Kind::broadcast, .output = untyped(data), .root = 2, .label = labels[world.rank()]});
    EXPECT_EQ(data, pattern(9, 2));
  });
}

TEST(Labels, ThatConflictAreAMismatch) {
  for (const Kind kind : {Kind::all_gather, Kind::gather}) {
    on_ranks({.size = 3}, [&](const Group& world) {
      const Label label =
          world.rank() == 2 ? Label{"Collect", &label_real, nullptr, 6} : Label{"Collect", &label_int, nullptr, 5};
      std::vector<std::int32_t> own(2);
      std::vector<std::int32_t> all(6);
      const Call call{.kind = kind, .output = untyped(all), .input = untyped(own), .label = label};
      EXPECT_TRUE(throws([&] { world.run(call); }, "Mismatch", {2}, "Collect REAL"));
    });
  }
}

TEST(Labels, OfRanksThatExchangeNothingAreNotCompared) {
  on_ranks({.size = 3}, [](const Group& world) {
    const bool idle = world.rank() == 2;
    std::vector<std::int32_t> own = pattern(idle ? 0 : 2, world.rank());
    std::vector<std::int32_t> all(4);
    const Label label = idle ? Label{"Collect", &label_real, nullptr, 6} : Label{"Collect", &label_int, nullptr, 5};
    world.run({.kind = Kind::gather, .output = {untyped(all), {8, 8, 0}}, .input = untyped(own), .label = label});
    if (world.rank() == 0) {
      EXPECT_TRUE(std::ranges::equal(std::span(all).last(2), pattern(2, 1)));
    }
  });
}

TEST(Labels, NameTheCallsOfATimeout) {
  on_ranks({.size = 2}, [](const Group& world) {
    std::array<std::int32_t, 1> data{};
    const auto call = [&] {
      if (world.rank() == 0) return world.run({.label = {"Meet"}});
      const Label label{"Take", &label_int};
      world.recv(data, 0, {.tag = 3, .label = &label});
    };
    const Caught error = caught(call);
    EXPECT_EQ(error.type, "Timeout");
    for (const char* words : {"call 1 (Meet)", "Take on 1 from 0 with tag 3"}) {
      EXPECT_NE(error.text.find(words), std::string::npos) << error.text;
    }
  });
}

}  // namespace
}  // namespace colligo::test
