#pragma once

#include <colligo/common.hpp>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "util/descriptor.hpp"

namespace colligo::shm {

/// A shared-memory descriptor that one rank passes to another.
struct FdMessage {
  std::uint64_t key = 0;  ///< Which group it is for.
  Descriptor memory;
};

/// Passes shared-memory descriptors between ranks, through one abstract Unix socket for each rank. Both processes must
/// belong to the same user and know the job's secret. Messages stay queued in the kernel until `collect` is called, so
/// no thread has to serve the socket. Thread-safe.
class FdExchange {
 public:
  enum class Answer { delivered, busy, nobody };

  /// Listens under a random name.
  FdExchange();
  explicit FdExchange(std::string name);

  const std::string& name() const { return name_; }

  /// Whether a process of this user listens on the socket called `name`.
  static bool answers(const std::string& name);

  static Answer deliver(const std::string& name, const std::string& secret, const FdMessage& fd_message);

  /// Returns the message for `key`, waiting for at most `limit`. May return nothing before `limit` has passed.
  std::optional<FdMessage> collect(const std::string& secret, std::uint64_t key, Duration limit);

 private:
  std::optional<FdMessage> take(const std::string& secret, std::uint64_t key);

  std::string name_;
  Descriptor listener_;
  std::mutex mutex_;
  std::vector<Descriptor> callers_;  // Accepted connections that have sent nothing yet.
  std::map<std::uint64_t, FdMessage> fd_messages_;
};

}  // namespace colligo::shm
