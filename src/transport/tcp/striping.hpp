#pragma once

#include "transport/tcp/multiplexer.hpp"
#include "transport/tcp/paths.hpp"

namespace colligo::transport {

/// A `TcpMultiplexer` whose transports stripe long messages over every network card that reaches the peer. Thread-safe.
///
/// A striped message is *announced* on path 0, by a message that lists the lengths of its stripes. Each stripe then
/// follows on its own path, and goes straight into its place in the receiver's buffer. Any other message goes whole on
/// path 0. The receiver knows an announcement by its length, so a message that happens to have that length is announced
/// too. None of this applies between hosts of which one has a single address.
class TcpStriping {
 public:
  static constexpr std::size_t least_striped = 32 << 10;
  static constexpr std::size_t announcement_bytes = sizeof(Stripes) + 1;  // An odd length, which few messages have.

  /// Has the signature of `bootstrap::further_paths`, which tests replace.
  using FindPaths = std::function<std::vector<control::PathAddresses>(const control::PathAddresses& first,
                                                                      std::vector<std::string> peer_addresses)>;

  TcpStriping(std::shared_ptr<control::ConnectionManager> manager, int rank, FindPaths find_paths);

  /// As `TcpMultiplexer::open`.
  std::unique_ptr<Transport> open(std::uint64_t context, std::vector<int> ranks);

 private:
  class StripedTransport;

  Paths* paths_to(int rank);
  void dial(int rank, const control::PathAddresses& first);

  const std::shared_ptr<control::ConnectionManager> manager_;
  const int rank_;
  const FindPaths find_paths_;
  std::mutex mutex_;  // Guards `paths_`.
  std::map<int, std::unique_ptr<Paths>> paths_;
  TcpMultiplexer multiplexer_;  // Declared last, because its connections point into `paths_`.
};

}  // namespace colligo::transport
