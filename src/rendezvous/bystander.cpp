#include "rendezvous/bystander.hpp"

#include <fmt/core.h>

#include <atomic>

#include "base/settings.hpp"
#include "rendezvous/socket_store.hpp"

namespace colligo::rendezvous {
namespace {

std::string key_for(const std::string& node, pid_t process_group) {
  return fmt::format("colligo/bystander/{}/{}", node, process_group);
}

}  // namespace

void declare_bystander() noexcept {
  static std::atomic_flag declared;  // Orders nothing; it only saves repeating the trip.
  if (declared.test_and_set(std::memory_order_relaxed)) return;
  try {
    // A connection of its own, since the job may have met elsewhere, such as in torch's store.
    if (const auto address = settings::read(settings::store)) {
      const Venue venue = launchers_venue(*address, settings::read(settings::token).value_or(""));
      const std::string key = key_for(settings::read("GROUP_RANK").value_or(""), getpgrp());
      join(venue, -1, Duration::zero(), {})->set(key, "", Duration::zero());
    }
  } catch (const std::exception&) {
    // The launcher then goes by the order in which ranks end.
  }
}

bool is_bystander(Store& store, int node, pid_t process_group) {
  return store.wait(key_for(std::to_string(node), process_group), Duration::zero());
}

}  // namespace colligo::rendezvous
