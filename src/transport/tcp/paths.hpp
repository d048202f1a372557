#pragma once

#include <atomic>
#include <mutex>

#include "control/connection_manager.hpp"
#include "transport/tcp/balancer.hpp"
#include "transport/tcp/shared_connection.hpp"
#include "transport/tcp/tcp_state.hpp"

namespace colligo::transport {

/// The paths to one peer, which all groups share: which of them work, and how fast. Thread-safe.
///
/// A further path carries stripes only after each end has sent a *test message* over it. So one that passes the
/// handshake but drops long packets, as with a wrong MTU, is never used.
class Paths {
 public:
  /// Starts to connect the further paths, given path 0's addresses. Empty on the rank that waits for the other to.
  using Dial = std::function<void(const control::PathAddresses& first)>;

  /// A further path counts as broken once the other host has been silent on it for `silence_limit`.
  Paths(Dial dial, Duration silence_limit) : dial_(std::move(dial)), silence_limit_(silence_limit) {}

  /// Called when `connection` has got a socket. It must outlive all calls here.
  void attach(int index, SharedConnection& connection);
  bool has(int index);

  /// Divides a long message that is about to be sent. `unwritten` is what the caller has yet to write to each path.
  Stripes split(std::size_t length, const std::array<std::size_t, max_paths>& unwritten);
  /// Call before sending a short message.
  void note_short_send();
  /// Call after receiving a long message, or a stripe of one, on path `index`.
  void note_long_recv(int index);

  /// Fails the streams of further path `index` if it is broken. The heartbeats watch only the way that path 0 takes.
  void check(int index);

 private:
  static constexpr std::size_t test_bytes = 12 << 10;  // More than a jumbo frame.

  struct Test {
    SharedConnection::Stream& stream;
    std::array<std::byte, test_bytes> received{};
    Request send{}, recv{};
  };

  struct Path {
    SharedConnection* connection = nullptr;
    std::unique_ptr<Test> test;  // Until it is passed.
    TcpState recorded;           // The state up to which `balancer_` has been told.
  };

  void dial_once();
  static bool passes_test(Path& path, const TcpState& state);
  std::optional<TcpState> sample(int index, bool counts);

  const Dial dial_;
  const Duration silence_limit_;
  std::mutex mutex_;  // Guards all below. Taken before any connection's lock.
  std::array<Path, max_paths> paths_;
  bool dialled_ = false;
  bool several_ = false;
  Balancer balancer_;
  // Whether path 0 has carried only long messages since its last sample. The acknowledgement of a short one may be
  // delayed by 40 ms, which would make the path look slow. Read without the lock as a hint, so it orders nothing.
  std::atomic<bool> measuring_ = false;
};

}  // namespace colligo::transport
