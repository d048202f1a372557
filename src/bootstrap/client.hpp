#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "bootstrap/wire.hpp"
#include "util/deadline.hpp"
#include "util/descriptor.hpp"

namespace colligo::bootstrap {

/// One connection to a store's server, shared by any number of threads. It has no thread of its own: one of those
/// that await a reply reads for all. A request that runs out of time leaves the connection usable.
class Client {
 public:
  /// Thrown once the server has closed the connection.
  struct Closed {};

  explicit Client(Descriptor socket) : socket_(std::move(socket)) {}
  /// Ends the connection even if a forked child has a copy; so a child must not destroy it.
  ~Client();

  /// Sends `request`, and returns its reply unless the deadline comes first. Throws Closed or wire::Garbage.
  std::optional<wire::Message> ask(wire::Message request, const Deadline& deadline);

 private:
  std::uint32_t post(wire::Message request, const Deadline& deadline);
  std::optional<wire::Message> collect(std::uint32_t id, const Deadline& deadline);
  bool flush(const Deadline& deadline);
  void read(std::unique_lock<std::mutex>& lock, const Deadline& deadline);

  Descriptor socket_;

  std::mutex mutex_;  // Guards all below, but for what `writing_` and `reading_` lend to one thread.
  std::condition_variable changed_;
  std::uint32_t next_id_ = 0;
  std::map<std::uint32_t, std::optional<wire::Message>> awaited_;
  bool writing_ = false;
  std::string unsent_;  // The rest of a request that ran out of time; it must precede the next.
  bool reading_ = false;
  wire::Parser parser_;
  bool closed_ = false;
};

}  // namespace colligo::bootstrap
