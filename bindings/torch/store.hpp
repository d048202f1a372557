// Stores for the rendezvous: a wrapper of torch's store, and a prefix for each group.
#pragma once

#include <c10/util/hash.h>

#include <colligo/batch_store.hpp>
#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <utility>
#include <vector>

#include "gil_release.hpp"
#include "key_watcher.hpp"

namespace colligo::adapter {

class TorchStore final : public BatchStore {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {
    auto* const prefixed = dynamic_cast<c10d::PrefixStore*>(store_.get());
    const auto root = prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore() : store_;
    if (dynamic_cast<c10d::TCPStore*>(root.get()) != nullptr) watcher_.emplace(store_);
  }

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

  bool wait(const std::string& key, Duration timeout) override { return wait_all({key}, timeout); }

  StoreValues get_all(const std::vector<std::string>& keys, Duration timeout) override {
    if (!wait_all(keys, timeout)) return get_each(*this, keys, Duration::zero());
    StoreValues values;
    use([&] {
      for (const auto& value : store_->multiGet(keys)) values.emplace_back(std::in_place, value.begin(), value.end());
    });
    return values;
  }

 private:
  /// Polls a store that is not a TCPStore: it is a file, or in this process, or the user's own, which may allow no
  /// second connection.
  bool wait_all(const std::vector<std::string>& keys, Duration timeout) {
    bool found = false;
    use([&] {
      found = watcher_ && timeout > Duration::zero()
                  ? watcher_->wait(keys, timeout)
                  : poll_until(TimeLimit(timeout), tick / 4, [&] { return store_->check(keys); });
    });
    return found;
  }

  template <class Step>
  static void use(Step step) {
    try {
      step();
    } catch (const std::exception& error) {
      throw Error("colligo: torch's store failed: " + text_of(error));
    }
  }

  c10::intrusive_ptr<c10d::Store> store_;
  std::optional<KeyWatcher> watcher_;
};

/// Prefixes keys with a hash of the member list. Torch's own prefixes are not unique: it names groups by a counter, so
/// different groups that different ranks create at the same point of a program get the same name.
class PrefixedStore final : public BatchStore {
 public:
  template <class Member>
  PrefixedStore(std::shared_ptr<Store> store, const std::vector<Member>& members)
      : store_(std::move(store)), prefix_(c10::sha1("members " + c10::Join(" ", members)).str() + "/") {}

  void set(const std::string& key, const std::string& value, Duration timeout) override {
    store_->set(prefix_ + key, value, timeout);
  }

  std::string get(const std::string& key, Duration timeout) override { return store_->get(prefix_ + key, timeout); }

  std::int64_t add(const std::string& key, std::int64_t amount, Duration timeout) override {
    return store_->add(prefix_ + key, amount, timeout);
  }

  bool wait(const std::string& key, Duration timeout) override { return store_->wait(prefix_ + key, timeout); }

  StoreValues get_all(const std::vector<std::string>& keys, Duration timeout) override {
    std::vector<std::string> prefixed;
    prefixed.reserve(keys.size());
    for (const std::string& key : keys) prefixed.push_back(prefix_ + key);
    return colligo::get_all(*store_, prefixed, timeout);
  }

  std::string address() const override { return store_->address(); }

 private:
  std::shared_ptr<Store> store_;
  std::string prefix_;
};

}  // namespace colligo::adapter
