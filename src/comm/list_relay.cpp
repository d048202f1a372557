#include "comm/list_relay.hpp"

#include <unistd.h>

#include "transport/shm/segment.hpp"

namespace colligo::comm {
namespace {

/// The port gives each of an init's two rendezvous its own name, because a forked child may keep the first one bound.
std::string relay_socket(const PeerRecord& record) {
  return record.peer_info.fd_exchange + "-list" + std::to_string(record.port);
}

}  // namespace

SharedMemoryRelay::SharedMemoryRelay(const PeerRecord& mine) : nonce_(mine.nonce), fd_exchange_(relay_socket(mine)) {}

void SharedMemoryRelay::send(const std::vector<PeerRecord>& receivers, std::int64_t round, const std::string& list) {
  if (receivers.empty()) return;
  const shm::FdMessage fd_message{static_cast<std::uint64_t>(round), shm::create_memory(list.size())};
  list.copy(reinterpret_cast<char*>(shm::map_memory(fd_message.memory).get()), list.size());
  for (const PeerRecord& record : receivers) shm::FdExchange::deliver(relay_socket(record), record.nonce, fd_message);
}

std::optional<std::string> SharedMemoryRelay::receive(std::int64_t round) {
  const auto fd_message = fd_exchange_.collect(nonce_, round, Duration::zero());
  if (!fd_message) return std::nullopt;
  const auto bytes = checked(lseek(fd_message->memory.get(), 0, SEEK_END), "measure shared memory");
  return std::string(reinterpret_cast<const char*>(shm::map_memory(fd_message->memory).get()), bytes);
}

}  // namespace colligo::comm
