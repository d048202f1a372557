// Random collectives, with the results that one process computes for them.
#pragma once

#include <gtest/gtest.h>

#include <colligo/colligo.hpp>
#include <cstdint>
#include <string>
#include <vector>

namespace colligo::test {

enum class Values : std::uint8_t {
  any,
  in_any_order,  ///< Floats so short that up to four give the same sum or product in any order.
};

/// One rank's part in a collective. Ranks that use the same seed make the same call, each with its own data and its
/// own choice of flat or list, and of in place or not.
class Scenario {
 public:
  /// Each block has about one of `sizes`, in bytes: that, or an element more or less.
  /// `hosts` gives each rank's, if there are several.
  Scenario(std::uint64_t seed, int rank, int ranks, const std::vector<std::size_t>& sizes, Values values = Values::any,
           const std::vector<int>& hosts = {});
  Scenario(const Scenario&) = delete;

  const Call& call() const { return call_; }
  /// Holds all of the call's buffers.
  std::span<std::byte> memory() const { return place_; }
  /// Moves them to the start of `place`.
  void move_to(std::span<std::byte> place);

  /// Whether the outputs are bit for bit the reference's, and all other memory is as it was.
  testing::AssertionResult verify() const;

 private:
  using Bytes = std::vector<std::byte>;

  Call call_;
  std::string title_;
  Dtype dtype_ = Dtype::bytes;
  Bytes memory_;                // Holds every buffer, with gaps...
  std::span<std::byte> place_;  // ...unless they have moved from there.
  Bytes expected_;
};

}  // namespace colligo::test
