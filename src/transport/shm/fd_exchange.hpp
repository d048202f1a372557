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

/// Memory that one rank hands to another.
struct FdMessage {
  std::uint64_t key = 0;  ///< Which group it is for.
  Descriptor memory;
};

/// A rank's abstract Unix socket, at which it is handed shared memory. Descriptor messages pass only between processes
/// of one user that know the job's secret. They wait in the kernel until collected, so no thread attends the descriptor
/// socket. Thread-safe.
class FdExchange {
 public:
  enum class Answer { delivered, busy, nobody };

  FdExchange();

  const std::string& name() const { return name_; }

  /// Whether a process of this user is behind the descriptor socket called `name`.
  static bool answers(const std::string& name);

  static Answer deliver(const std::string& name, const std::string& secret, const FdMessage& fd_message);

  /// The descriptor message for `key`, if it is here or comes within `limit`. May return empty-handed sooner.
  std::optional<FdMessage> collect(const std::string& secret, std::uint64_t key, Duration limit);

 private:
  std::optional<FdMessage> take(const std::string& secret, std::uint64_t key);

  std::string name_;
  Descriptor listener_;
  std::mutex mutex_;
  std::vector<Descriptor> callers_;  // Connected, but silent so far.
  std::map<std::uint64_t, FdMessage> fd_messages_;
};

}  // namespace colligo::shm
