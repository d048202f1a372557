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

/// One connection to a store's server, shared by any number of threads. It has no thread of its own: one of the threads
/// that wait for a reply reads the replies for all. A request that times out leaves the connection usable.
class Client {
 public:
  /// Thrown once the server has closed the connection.
  struct Closed {};

  explicit Client(Descriptor socket) : socket_(std::move(socket)) {}
  /// Shuts the connection down, even if a forked child has a copy of the socket. A child must therefore not destroy it.
  ~Client();

  /// Sends `request`, and returns its reply unless the deadline comes first. Throws Closed or wire::Garbage.
  std::optional<wire::Message> ask(wire::Message request, const Deadline& deadline);

 private:
  std::uint32_t post(wire::Message request, const Deadline& deadline);
  std::optional<wire::Message> collect(std::uint32_t id, const Deadline& deadline);
  bool flush(const Deadline& deadline);
  void read(std::unique_lock<std::mutex>& lock, const Deadline& deadline);

  Descriptor socket_;

  // Guards all below, except that the thread which set `writing_` uses `unsent_` without it, and the thread which set
  // `reading_` uses `parser_` without it.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint32_t next_id_ = 0;
  std::map<std::uint32_t, std::optional<wire::Message>> awaited_;
  bool writing_ = false;
  std::string unsent_;  // The unsent tail of a request that timed out. It must be sent before the next request.
  bool reading_ = false;
  wire::Parser parser_;
  bool closed_ = false;
};

}  // namespace colligo::bootstrap
