#pragma once

#include <colligo/common.hpp>
#include <cstdint>
#include <memory>
#include <string>

namespace colligo {

/// The key-value store for the rendezvous. Derive from it to use a service of your own.
/// Every method may be called from several threads at once, and throws Timeout rather than exceed `timeout`.
class COLLIGO_API Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value, Duration timeout) = 0;

  /// The key's value, waiting for it to be set.
  virtual std::string get(const std::string& key, Duration timeout) = 0;

  /// Atomically adds to a counter, which starts at 0 and reads as decimal text, and returns the new value.
  virtual std::int64_t add(const std::string& key, std::int64_t amount, Duration timeout) = 0;

  /// Waits for the key to be set. Returns false, instead of throwing, if it is not set in time.
  virtual bool wait(const std::string& key, Duration timeout) = 0;

  /// The address at which other processes reach this store, such as "127.0.0.1:41234"; empty if it has none.
  virtual std::string address() const { return {}; }
};

struct TcpStoreOptions {
  std::string address = "127.0.0.1";
  int port = 0;         ///< A server given 0 takes a free port, which `Store::address()` tells.
  bool serve = false;   ///< Whether this process holds the data. The server runs while the store object lives.
  std::string token{};  ///< The secret that authenticates clients; by default `COLLIGO_TOKEN`.
  Duration timeout = std::chrono::minutes(30);  ///< How long a client waits for the server to appear.
};

COLLIGO_API std::shared_ptr<Store> tcp_store(const TcpStoreOptions& options);

/// A store in one file, which all ranks open by path. The file is the caller's to remove.
COLLIGO_API std::shared_ptr<Store> file_store(const std::string& path);

}  // namespace colligo
