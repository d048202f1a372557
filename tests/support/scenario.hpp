// Random collectives, with the results that one process computes for them.
#pragma once

#include <gtest/gtest.h>

#include <colligo/colligo.hpp>
#include <cstdint>
#include <string>
#include <vector>

namespace colligo::test {

/// One rank's part in a collective. Ranks that use the same seed make the same call, each with its own data and its
/// own choice of flat or list, and of in place or not.
class Scenario {
 public:
  /// Each block has about one of `sizes`, in bytes: that, or an element more or less.
  Scenario(std::uint64_t seed, int rank, int ranks, const std::vector<std::size_t>& sizes);
  Scenario(const Scenario&) = delete;

  const Call& call() const { return call_; }

  /// Whether the outputs are bit for bit the reference's, and all other memory is as it was.
  testing::AssertionResult verify() const;

 private:
  using Bytes = std::vector<std::byte>;

  Call call_;
  std::string title_;
  Dtype dtype_ = Dtype::bytes;
  Bytes memory_;  // Holds every buffer, with gaps.
  Bytes expected_;
};

}  // namespace colligo::test
