#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace colligo::transport {

/// A *path* is a TCP connection to a peer through one network card. Path 0 is the one that every pair of ranks has.
inline constexpr int max_paths = 8;

/// The bytes of a message that go on each path. The stripes lie in the message in the order of their paths.
using Stripes = std::array<std::uint32_t, max_paths>;

/// Divides the messages for one peer among its paths, so that all stripes of a message arrive at about the same time.
/// It learns each path's rate from the traffic, because a card's nominal speed says nothing of the network behind it.
class Balancer {
 public:
  /// The bytes that each path has yet to deliver. Empty for a path that must not be used, which path 0 never is.
  using Backlogs = std::array<std::optional<std::size_t>, max_paths>;

  /// Notes that `path` has delivered `bytes` more, and that it had bytes to deliver for `seconds` more.
  void record(int path, double bytes, double seconds);

  Stripes split(std::size_t length, const Backlogs& backlogs) const;

 private:
  struct History {
    double bytes = 0;
    double seconds = 0;
  };

  std::array<double, max_paths> rates() const;

  std::array<History, max_paths> histories_;
};

}  // namespace colligo::transport
