#include "control/rpc_pool.hpp"

#include <algorithm>
#include <tuple>

namespace colligo::control {

RpcPool::RpcPool(std::shared_ptr<ConnectionManager> manager, std::size_t capacity, Duration idle_limit)
    : manager_(std::move(manager)),
      capacity_(capacity),
      idle_limit_(idle_limit),
      idle_timer_(strand_, [this] { close_idle(); }) {}

std::shared_ptr<RpcConnection> RpcPool::get(int rank) {
  const std::lock_guard lock(strand_);
  if (const auto found = entries_.find(rank); found != entries_.end()) {
    Entry& entry = found->second;
    entry.used = Clock::now();
    if (!entry.connection->has_failed() && !entry.connection->is_losing_packets()) return entry.connection;
    entries_.erase(found);
  }
  auto connection = std::make_shared<RpcConnection>(*manager_, rank);
  put(rank, connection);
  return connection;
}

void RpcPool::keep(int rank, std::shared_ptr<RpcConnection> connection) {
  const std::lock_guard lock(strand_);
  put(rank, std::move(connection));
}

void RpcPool::put(int rank, std::shared_ptr<RpcConnection> connection) {
  if (entries_.empty()) idle_timer_.schedule(idle_limit_);
  entries_[rank] = {std::move(connection), Clock::now()};
  while (entries_.size() > capacity_ && evict_one()) {
  }
}

/// Closes the least recently used connection that no query holds, and returns false if there is none. One that is still
/// being dialled is evicted last, so that its handshake is not begun again.
bool RpcPool::evict_one() {
  const auto victim = std::ranges::min_element(entries_, {}, [](const auto& item) {
    const Entry& entry = item.second;
    return std::tuple(entry.is_held(), entry.connection->is_dialling(), entry.used);
  });
  if (victim->second.is_held()) return false;
  entries_.erase(victim);
  return true;
}

void RpcPool::close_idle() {
  std::erase_if(entries_, [this, now = Clock::now()](const auto& item) {
    return !item.second.is_held() && now - item.second.used >= idle_limit_;
  });
  if (!entries_.empty()) idle_timer_.schedule(idle_limit_);
}

}  // namespace colligo::control
