// Torch's store, as the one through which a group meets.
#pragma once

#include <colligo/store.hpp>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>
#include <vector>

#include "blocking.hpp"

namespace colligo::adapter {

class TorchStore final : public Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value, Duration) override {
    use([&] { store_->set(key, std::vector<std::uint8_t>(value.begin(), value.end())); });
  }

  std::string get(const std::string& key, Duration timeout) override {
    if (!wait(key, timeout)) throw Timeout("colligo: no rank set \"" + key + "\" in torch's store in time");
    std::vector<std::uint8_t> value;
    use([&] { value = store_->get(key); });
    return {value.begin(), value.end()};
  }

  std::int64_t add(const std::string& key, std::int64_t amount, Duration) override {
    std::int64_t sum = 0;
    use([&] { sum = store_->add(key, amount); });
    return sum;
  }

  /// Torch's own wait logs a warning when it runs out, and keeps other threads off the connection while it lasts.
  bool wait(const std::string& key, Duration timeout) override {
    bool found = false;
    use([&] { found = poll_until(TimeLimit(timeout), tick / 4, [&] { return store_->check({key}); }); });
    return found;
  }

 private:
  template <class Step>
  static void use(Step step) {
    try {
      step();
    } catch (const std::exception& error) {
      throw Error("colligo: torch's store failed: " + text_of(error));
    }
  }

  c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace colligo::adapter
