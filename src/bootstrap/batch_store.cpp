#include <colligo/batch_store.hpp>

#include "bootstrap/entries.hpp"

namespace colligo {

StoreValues get_all(Store& store, const std::vector<std::string>& keys, Duration timeout) {
  auto* const batch_store = dynamic_cast<BatchStore*>(&store);
  return batch_store != nullptr ? batch_store->get_all(keys, timeout) : get_each(store, keys, timeout);
}

StoreValues get_each(Store& store, const std::vector<std::string>& keys, Duration timeout) {
  const Deadline deadline(timeout);
  StoreValues values(keys.size());
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (store.wait(keys[i], deadline.left())) values[i] = store.get(keys[i], bootstrap::read_limit);
  }
  return values;
}

}  // namespace colligo
