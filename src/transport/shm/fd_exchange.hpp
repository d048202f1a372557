#pragma once

#include <colligo/common.hpp>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "util/descriptor.hpp"

namespace colligo::host {

/// Memory that one rank hands to another.
struct Parcel {
  std::uint64_t key = 0;  ///< Which group it is for.
  Descriptor memory;
};

/// A rank's abstract Unix socket, at which it is handed shared memory. Parcels pass only between processes of one
/// user that know the job's secret. They wait in the kernel until collected, so no thread attends the door.
/// Thread-safe.
class Door {
 public:
  enum class Answer { delivered, busy, nobody };

  Door();

  const std::string& name() const { return name_; }

  /// Whether a process of this user is behind the door called `name`.
  static bool answers(const std::string& name);

  static Answer deliver(const std::string& name, const std::string& secret, const Parcel& parcel);

  /// The parcel for `key`, if it is here or comes within `limit`. May return empty-handed sooner.
  std::optional<Parcel> collect(const std::string& secret, std::uint64_t key, Duration limit);

 private:
  std::optional<Parcel> take(const std::string& secret, std::uint64_t key);

  std::string name_;
  Descriptor listener_;
  std::mutex mutex_;
  std::vector<Descriptor> callers_;  // Connected, but silent so far.
  std::map<std::uint64_t, Parcel> parcels_;
};

}  // namespace colligo::host
