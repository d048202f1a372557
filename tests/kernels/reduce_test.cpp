#include "kernels/reduce.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <stdexcept>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "kernels/reference.hpp"
#include "kernels/targets.hpp"

namespace colligo::kernels {
namespace {

using reference::Bytes;
using Random = std::mt19937_64;

template <class T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto view = std::as_bytes(std::span(values));
  return {view.begin(), view.end()};
}

/// Mostly values near 1, whose sums show the order of the additions, and now and then a special one.
template <class T>
T random_real(Random& random, std::size_t sources) {
  using Limits = std::numeric_limits<T>;
  const std::array<T, 8> special{
      0, 0, 1, Limits::infinity(), Limits::quiet_NaN(), Limits::max(), Limits::denorm_min(), Limits::min()};
  const T size = random() % (3 * sources) == 0 ? special.at(random() % special.size())
                                               : std::uniform_real_distribution<T>(0.25, 2)(random);
  return random() % 2 == 0 ? size : -size;
}

Bytes random_array(Random& random, Dtype dtype, std::size_t count, std::size_t sources) {
  Bytes data(count * size_of(dtype));
  const auto fill = [&](auto make) {
    for (std::size_t at = 0; at < data.size(); at += sizeof(make())) {
      const auto value = make();
      std::memcpy(&data[at], &value, sizeof value);
    }
  };
  if (dtype == Dtype::float32 || dtype == Dtype::complex64) {
    fill([&] { return random_real<float>(random, sources); });
  } else if (dtype == Dtype::float64 || dtype == Dtype::complex128) {
    fill([&] { return random_real<double>(random, sources); });
  } else if (dtype == Dtype::float16 || dtype == Dtype::bfloat16) {
    fill([&] { return reference::narrow(dtype, random_real<float>(random, sources)); });
  } else if (dtype == Dtype::boolean) {
    const bool mostly_true = random() % 2 == 0;
    fill([&] { return static_cast<std::uint8_t>((random() % (sources + 1) == 0) == mostly_true ? 0 : random()); });
  } else {
    // Mostly odd, or long products would all be zero.
    fill([&] { return static_cast<std::uint8_t>(random() | (random() % sources == 0 ? 0 : 1)); });
  }
  return data;
}

/// One reduction and its inputs.
struct Case {
  Dtype dtype;
  Op op;
  std::vector<Bytes> sources;
  std::vector<double> factors = {};

  static Case draw(Random& random, Dtype dtype, Op op, std::size_t sources, std::size_t count) {
    Case drawn{dtype, op, {}};
    for (std::size_t i = 0; i < sources; ++i) {
      drawn.sources.push_back(random_array(random, dtype, count, sources));
      drawn.factors.push_back(std::uniform_real_distribution<double>(-2, 2)(random));
    }
    return drawn;
  }

  std::size_t bytes() const { return sources[0].size(); }

  testing::AssertionResult is_result(const std::byte* data) const {
    const Bytes expected = reference::without_payloads(dtype, reference::reduce(dtype, op, sources, factors));
    const Bytes actual = reference::without_payloads(dtype, {data, data + bytes()});
    if (actual == expected) return testing::AssertionSuccess();
    const auto index = static_cast<std::size_t>(std::ranges::mismatch(actual, expected).in1 - actual.begin());
    return testing::AssertionFailure() << name(dtype) << ' ' << name(op) << " of " << sources.size()
                                       << " sources differs at element " << index / size_of(dtype) << " of "
                                       << bytes() / size_of(dtype);
  }
};

std::vector<const std::byte*> addresses(const std::vector<Bytes>& arrays) {
  std::vector<const std::byte*> result;
  result.reserve(arrays.size());
  for (const Bytes& array : arrays) result.push_back(array.data());
  return result;
}

std::vector<std::pair<Dtype, Op>> every_kernel() {
  std::vector<std::pair<Dtype, Op>> all;
  for (std::size_t i = 0; i < dtype_count * built_in_op_count; ++i) {
    const auto dtype = static_cast<Dtype>(i / built_in_op_count);
    const auto op = static_cast<Op>(i % built_in_op_count);
    if (supports(dtype, op)) all.emplace_back(dtype, op);
  }
  return all;
}

/// A page between two that fault.
class FencedPage {
 public:
  FencedPage() { EXPECT_EQ(mprotect(begin(), size_, PROT_READ | PROT_WRITE), 0); }
  ~FencedPage() { munmap(mapping_, 3 * size_); }
  FencedPage(const FencedPage&) = delete;
  FencedPage& operator=(const FencedPage&) = delete;

  std::byte* begin() const { return static_cast<std::byte*>(mapping_) + size_; }
  std::byte* end() const { return begin() + size_; }

 private:
  std::size_t size_ = static_cast<std::size_t>(getpagesize());
  void* mapping_ = mmap(nullptr, 3 * size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
};

/// Rounds upwards, flushes subnormals and, on x86, traps on every exception.
class HostileFloatMode {
 public:
  HostileFloatMode() {
    std::fegetenv(&saved_);
    std::fesetround(FE_UPWARD);
#if defined(__x86_64__)
    _mm_setcsr((_mm_getcsr() | 0x8040) & ~0x1FBFU);
#else
    asm volatile("msr fpcr, %0" : : "r"(current() | 1U << 24));
#endif
  }
  ~HostileFloatMode() { std::fesetenv(&saved_); }
  HostileFloatMode(const HostileFloatMode&) = delete;
  HostileFloatMode& operator=(const HostileFloatMode&) = delete;

  static std::uint64_t current() {
#if defined(__x86_64__)
    return _mm_getcsr();
#else
    std::uint64_t value = 0;
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
#endif
  }

 private:
  std::fenv_t saved_{};
};

class OnTarget : public testing::TestWithParam<std::size_t> {
 protected:
  static void run(const Case& c, std::span<const std::byte* const> sources, std::byte* out, std::byte* copy = nullptr) {
    reduce_on(find_targets().subspan(GetParam()), c.dtype, c.op, {sources, c.factors.data(), out, copy, c.bytes()});
  }

  static testing::AssertionResult matches(const Case& c) {
    Bytes out(c.bytes());
    run(c, addresses(c.sources), out.data());
    return c.is_result(out.data());
  }

  Random random{GetParam()};
};

INSTANTIATE_TEST_SUITE_P(Kernels, OnTarget, testing::Range<std::size_t>(0, find_targets().size()),
                         [](const auto& target) { return std::string(find_targets()[target.param].name); });

TEST_P(OnTarget, EveryKernelFollowsTheTree) {
  for (const auto& [dtype, op] : every_kernel()) {
    for (const std::size_t sources : {1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 29}) {
      const std::size_t count = (2100 + random() % 2400) / size_of(dtype);  // More than a block.
      ASSERT_TRUE(matches(Case::draw(random, dtype, op, sources, count)));
    }
  }
}

TEST_P(OnTarget, TheDeepestTreesFit) {
  for (const std::size_t sources : {max_sources / 2 + 1, max_sources - 5, max_sources - 3, max_sources}) {
    ASSERT_TRUE(matches(Case::draw(random, Dtype::float32, Op::avg, sources, 531)));
    ASSERT_TRUE(matches(Case::draw(random, Dtype::bfloat16, Op::premul_sum, sources, 67)));
  }
}

// Arrays that end at the fence start at every alignment that their length gives them.
TEST_P(OnTarget, NothingBeyondTheArraysIsTouched) {
  const std::array<FencedPage, 7> pages;
  for (const auto& [dtype, op] : every_kernel()) {
    for (std::size_t count = 0; count * size_of(dtype) <= 272; count += 1 + random() % 3) {
      const Case c = Case::draw(random, dtype, op, 1 + random() % 5, count);
      const bool at_end = random() % 4 != 0;
      const auto place = [&](std::size_t page) { return at_end ? pages[page].end() - c.bytes() : pages[page].begin(); };
      std::vector<const std::byte*> sources;
      for (const Bytes& source : c.sources) {
        std::ranges::copy(source, place(sources.size()));
        sources.push_back(place(sources.size()));
      }
      run(c, sources, place(5), place(6));
      ASSERT_TRUE(c.is_result(place(5)));
      ASSERT_TRUE(c.is_result(place(6)));
    }
  }
}

TEST_P(OnTarget, OutputsMayBeAnySourcesAtAnyAlignment) {
  for (const auto& [dtype, op] : every_kernel()) {
    for (const std::size_t count : {1, 2, 4, 7, 10}) {
      const Case c = Case::draw(random, dtype, op, count, (2100 + random() % 200) / size_of(dtype));
      std::vector<Bytes> storage(count, Bytes(c.bytes() + 64));
      std::vector<std::byte*> arrays;
      for (std::size_t i = 0; i < count; ++i) {
        arrays.push_back(storage[i].data() + random() % 64);
        std::ranges::copy(c.sources[i], arrays[i]);
      }
      const std::size_t out = random() % count;
      const std::size_t copy = random() % count;
      run(c, std::vector<const std::byte*>(arrays.begin(), arrays.end()), arrays[out], arrays[copy]);
      for (std::size_t i = 0; i < count; ++i) {
        if (i == out || i == copy) {
          ASSERT_TRUE(c.is_result(arrays[i]));
        } else {
          ASSERT_EQ(std::memcmp(arrays[i], c.sources[i].data(), c.bytes()), 0);
        }
      }
    }
  }
}

TEST_P(OnTarget, EverySixteenBitValueRoundsToNearestEven) {
  std::vector<std::uint16_t> all(1 << 16);
  std::iota(all.begin(), all.end(), 0);
  std::vector<std::uint16_t> next = all;
  std::rotate(next.begin(), next.begin() + 1, next.end());
  std::vector<std::uint16_t> shuffled = all;
  std::ranges::shuffle(shuffled, random);

  for (const Dtype dtype : {Dtype::float16, Dtype::bfloat16}) {
    EXPECT_TRUE(matches({dtype, Op::sum, {bytes_of(all)}}));
    // Each midpoint between neighbours, and the floats just to either side of it.
    for (const double factor : {0.5, 0.5 + 0x1p-23, 0.5 - 0x1p-23}) {
      EXPECT_TRUE(matches({dtype, Op::premul_sum, {bytes_of(all), bytes_of(next)}, {factor, factor}}));
    }
    for (const Op op : {Op::sum, Op::product, Op::min, Op::max, Op::avg}) {
      EXPECT_TRUE(matches({dtype, op, {bytes_of(all), bytes_of(shuffled)}}));
    }
    const auto nan_with_every_payload_bit = std::bit_cast<double>(~std::uint64_t{0});
    EXPECT_TRUE(matches({dtype, Op::premul_sum, {bytes_of(all)}, {nan_with_every_payload_bit}}));
  }
}

TEST_P(OnTarget, Float16OverflowsExactlyAtTheMidpoint) {
  const std::vector<std::uint16_t> ones(64, 0x3C00);
  for (const auto& [factor, bits] : {std::pair{65519.996, 0x7BFF}, {65520.0, 0x7C00}, {-1e30, 0xFC00}}) {
    const Case c{Dtype::float16, Op::premul_sum, {bytes_of(ones)}, {factor}};
    Bytes out(c.bytes());
    run(c, addresses(c.sources), out.data());
    EXPECT_EQ(out, bytes_of(std::vector<std::uint16_t>(64, bits)));
  }
}

TEST_P(OnTarget, MinAndMaxOrderZerosAndKeepNan) {
  const std::array<float, 8> values{0.0F, -0.0F, NAN, -NAN, INFINITY, -INFINITY, 1, -1e-45F};
  std::vector<float> left;
  std::vector<float> right;
  for (std::size_t i = 0; i < values.size() * values.size(); ++i) {
    left.push_back(values.at(i / values.size()));
    right.push_back(values.at(i % values.size()));
  }
  const auto doubles = [](const auto& floats) { return bytes_of(std::vector<double>(floats.begin(), floats.end())); };
  for (const Op op : {Op::min, Op::max}) {
    EXPECT_TRUE(matches({Dtype::float32, op, {bytes_of(left), bytes_of(right)}}));
    EXPECT_TRUE(matches({Dtype::float64, op, {doubles(left), doubles(right)}}));
  }
}

TEST_P(OnTarget, TheCallersFloatModeIsIgnoredAndKept) {
  for (const auto& [dtype, op] : every_kernel()) {
    const Case c = Case::draw(random, dtype, op, 2 + random() % 2, 1001);
    Bytes out(c.bytes());
    {
      const HostileFloatMode mode;
      const std::uint64_t before = HostileFloatMode::current();
      run(c, addresses(c.sources), out.data());
      ASSERT_EQ(HostileFloatMode::current(), before);
    }
    ASSERT_TRUE(c.is_result(out.data()));
  }
}

TEST(Kernels, EachDtypeHasTheDocumentedOps) {
  for (std::size_t i = 0; i < dtype_count; ++i) {
    const auto dtype = static_cast<Dtype>(i);
    std::string ops;
    for (std::size_t op = 0; op <= built_in_op_count + 1; ++op) {
      if (supports(dtype, static_cast<Op>(op))) ops.append(name(static_cast<Op>(op))).append(" ");
    }
    const char* expected = "sum product min max avg bit_and bit_or bit_xor custom ";
    if (dtype == Dtype::boolean) expected = "sum product min max bit_and bit_or bit_xor custom ";
    if (dtype == Dtype::bytes) expected = "custom ";
    if (name(dtype).find("float") != std::string::npos) expected = "sum product min max avg premul_sum custom ";
    if (name(dtype).starts_with("complex")) expected = "sum product avg premul_sum custom ";
    EXPECT_EQ(ops, expected) << name(dtype);
  }
  EXPECT_FALSE(supports(static_cast<Dtype>(dtype_count), Op::sum));
}

// Neither commutative nor associative, so any other tree gives other bytes.
std::byte mix(std::byte left, std::byte right) {
  return static_cast<std::byte>(3 * std::to_integer<int>(left) + 5 * std::to_integer<int>(right) + 1);
}

/// The same tree, built from the leaves up: neighbours pair off, and an odd one out moves up as it is.
Bytes mix_all(std::vector<Bytes> level) {
  while (level.size() > 1) {
    std::vector<Bytes> above;
    for (std::size_t i = 0; i < level.size(); i += 2) {
      if (i + 1 < level.size()) std::ranges::transform(level[i], level[i + 1], level[i].begin(), mix);
      above.push_back(level[i]);
    }
    level = above;
  }
  return level[0];
}

TEST(CustomKernel, FollowsTheTreeAndSeesAlignedElements) {
  Random random(1);
  for (const std::size_t size : {1, 3, 8, 24, 32, 96, 255, 256}) {
    const auto combine = [size](const void* left, const void* right, void* out, std::size_t count) {
      for (const void* address : {left, right, static_cast<const void*>(out)}) {
        ASSERT_EQ(reinterpret_cast<std::uintptr_t>(address) % std::gcd(size, 32), 0);
      }
      const auto* first = static_cast<const std::byte*>(left);
      std::transform(first, first + count * size, static_cast<const std::byte*>(right), static_cast<std::byte*>(out),
                     mix);
    };
    for (const std::size_t count : {1, 2, 3, 5, 8, 11, 1023, 1024}) {
      const std::size_t bytes = (2000 + random() % 3000) / size * size;
      std::vector<Bytes> values;
      std::vector<Bytes> storage(count, Bytes(bytes + 64));
      std::vector<const std::byte*> sources;
      std::byte* out = nullptr;
      const std::size_t overwritten = random() % count;
      for (std::size_t i = 0; i < count; ++i) {
        values.push_back(random_array(random, Dtype::bytes, bytes, 1));
        std::byte* const place = storage[i].data() + random() % 2 * (random() % 64);
        std::ranges::copy(values[i], place);
        sources.push_back(place);
        if (i == overwritten) out = place;
      }
      Bytes copy(bytes);
      reduce(Dtype::bytes, Reduction::custom({combine, size, "mix"}), {sources, nullptr, out, copy.data(), bytes});
      ASSERT_EQ(copy, mix_all(values)) << count << " sources of elements of " << size;
      ASSERT_EQ(copy, Bytes(out, out + bytes));
    }
  }
}

TEST(CustomKernel, RunsInTheStandardModeAndRestoresTheCallersOnThrow) {
  const std::uint64_t standard = HostileFloatMode::current();
  std::uint64_t inside = 0;
  const auto reduction = Reduction::custom<int>(
      [&](int, int) -> int {
        inside = HostileFloatMode::current();
        throw std::runtime_error("from the caller's function");
      },
      "throws");
  std::vector<Bytes> sources(2, Bytes(sizeof(int)));
  const HostileFloatMode mode;
  const std::uint64_t before = HostileFloatMode::current();
  EXPECT_THROW(reduce(Dtype::int32, reduction, {addresses(sources), nullptr, sources[0].data(), nullptr, sizeof(int)}),
               std::runtime_error);
  EXPECT_EQ(HostileFloatMode::current(), before);
  EXPECT_EQ(inside >> 6, standard >> 6);  // The low bits are sticky flags, not modes.
}

TEST(Stream, CopiesExactlyItsBytesAtAnyAlignment) {
  Bytes from(400);
  std::ranges::generate(from, [next = 0]() mutable { return static_cast<std::byte>(++next % 251 + 1); });
  for (std::size_t offset = 0; offset < 70; ++offset) {
    for (const std::size_t length : {0, 1, 63, 64, 65, 130, 333}) {
      const auto source = std::span(from).subspan(offset % 7, length);
      Bytes to(500);
      Bytes expected(500);
      std::ranges::copy(source, &expected[offset]);
      stream(&to[offset], source);
      ASSERT_EQ(to, expected) << length << " bytes at " << offset;
    }
  }
}

}  // namespace
}  // namespace colligo::kernels
