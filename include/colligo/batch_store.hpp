#pragma once

#include <colligo/store.hpp>
#include <optional>
#include <string>
#include <vector>

namespace colligo {

/// A value for each key, or nothing where the key is not set.
using StoreValues = std::vector<std::optional<std::string>>;

/// A store that can read many keys with one request. In `init`, one rank reads a key of every rank, which in a plain
/// `Store` takes two requests for each.
class COLLIGO_API BatchStore : public Store {
 public:
  /// Waits up to `timeout` for all the keys to be set, and returns the values that are set by then.
  virtual StoreValues get_all(const std::vector<std::string>& keys, Duration timeout) = 0;
};

/// `BatchStore::get_all` for any store. It calls `get_each` unless `store` is a `BatchStore`.
COLLIGO_API StoreValues get_all(Store& store, const std::vector<std::string>& keys, Duration timeout);

/// As `get_all`, but with a `wait` and a `get` for each key.
COLLIGO_API StoreValues get_each(Store& store, const std::vector<std::string>& keys, Duration timeout);

}  // namespace colligo
