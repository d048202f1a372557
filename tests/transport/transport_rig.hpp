// Runs a test's body on the ends of a transport of the transport that TEST_TRANSPORT names. The ends are forked
// processes, except for "mpi": then mpirun starts three copies of the whole program. With
// TEST_MULTIPLEXED set, the TCP transports are contexts of a `TcpMultiplexer`.
#pragma once

#include <gtest/gtest.h>

#include <colligo/colligo.hpp>
#include <functional>
#include <map>

#include "control/connection_manager.hpp"
#include "transport/tcp/multiplexer.hpp"
#include "transport/transport.hpp"

namespace colligo::test {

Backend tested_transport();

class End {
 public:
  End(int place, int count, std::shared_ptr<Store> store) : rank(place), size(count), store_(std::move(store)) {}

  const int rank;
  const int size;

  /// For TCP, by all ends.
  void start_connections();

  /// A new transport among all ends, or among `members`, who alone call this.
  std::unique_ptr<transport::Transport> open(std::vector<int> members = {});

  /// Without any transport.
  void tell(const std::string& key, const std::string& value = "yes");
  std::string hear(const std::string& key);
  bool has_heard(const std::string& key) { return store_->wait(key, Duration::zero()); }
  void line_up();

 private:
  std::unique_ptr<transport::Transport> open_tcp(const std::string& key);

  std::shared_ptr<Store> store_;
  std::map<std::string, int> turns_;
  std::shared_ptr<control::ConnectionManager> connections_;
  std::unique_ptr<transport::TcpMultiplexer> multiplexer_;
};

/// `victim`, if any, is expected to be killed.
void on_ends(int size, const std::function<void(End&)>& body, int victim = -1);

/// Calls `progress`, and sleeps on `arm`, until `goal` holds. A lost wake-up fails the test.
void drive(transport::Transport& transport, const std::function<bool()>& goal);

/// Drives until the request is no longer pending, and says whether it is done.
testing::AssertionResult completes(transport::Transport& transport, const transport::Request& request);

}  // namespace colligo::test
