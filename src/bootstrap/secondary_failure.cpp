#include "bootstrap/secondary_failure.hpp"

#include <fmt/core.h>

#include <atomic>
#include <colligo/error.hpp>

#include "bootstrap/socket_store.hpp"
#include "util/settings.hpp"

namespace colligo::bootstrap {
namespace {

std::string key_for(const std::string& node, pid_t process_group) {
  return fmt::format("colligo/secondary/{}/{}", node, process_group);
}

std::string joined_key(const std::string& rank, const std::string& restarts) {
  return fmt::format("colligo/joined/{}/{}", rank, restarts);
}

void tell_launcher(const std::string& key, Duration patience) try {
  // Opens a new connection to the launcher's store, since init may have used another store, such as torch's.
  if (const auto address = settings::read(settings::store)) {
    const StoreAddress store_address = launchers_store_address(*address, settings::read(settings::token).value_or(""));
    join(store_address, -1, patience, {})->set(key, "", patience);
  }
} catch (const std::exception&) {
  // Ignored: the launcher is unreachable, and will go by the ranks' exit statuses alone.
}

}  // namespace

void report_secondary_failure() noexcept {
  static std::atomic_flag declared;  // Orders nothing; it only avoids sending the report twice.
  if (declared.test_and_set(std::memory_order_relaxed)) return;
  tell_launcher(key_for(settings::read("GROUP_RANK").value_or(""), getpgrp()), Duration::zero());
}

bool is_secondary_failure(Store& store, int node, pid_t process_group) try {
  return store.wait(key_for(std::to_string(node), process_group), Duration::zero());
} catch (const PeerLost&) {
  return false;  // An agent has lost its launcher, and is about to end its ranks.
}

void declare_joined() noexcept {
  const std::string restarts = settings::read(restart_count).value_or("0");
  if (restarts == "0") return;
  tell_launcher(joined_key(settings::read("RANK").value_or(""), restarts), std::chrono::seconds(30));
}

bool has_joined(Store& store, int rank, int restarts) {
  return store.wait(joined_key(std::to_string(rank), std::to_string(restarts)), Duration::zero());
}

}  // namespace colligo::bootstrap
