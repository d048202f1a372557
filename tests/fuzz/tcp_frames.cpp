// What a rank may write to its link, in pieces of any size.
#include <cstring>
#include <thread>

#include "fuzz.hpp"
#include "transport/eager_buffers.hpp"
#include "transport/tcp/tcp.hpp"

namespace colligo::fuzz {
namespace {

constexpr std::size_t longest = 300;

std::vector<std::string> messages_in(std::string_view bytes) {
  std::vector<std::string> messages;
  for (std::uint32_t length = 0; bytes.size() >= sizeof length; bytes.remove_prefix(length)) {
    std::memcpy(&length, bytes.data(), sizeof length);
    bytes.remove_prefix(sizeof length);
    if (length > std::min(longest, bytes.size())) break;
    messages.emplace_back(bytes.substr(0, length));
  }
  return messages;
}

std::vector<std::shared_ptr<control::ConnectionManager>> two_ranks() {
  std::vector<std::shared_ptr<control::ConnectionManager>> boards;
  std::vector<control::PeerAddress> peer_addresses;
  for (int rank = 0; rank < 2; ++rank) {
    boards.push_back(std::make_shared<control::ConnectionManager>(
        control::ConnectionManager::Setup{rank, "job", "s", std::chrono::hours(1)}));
    peer_addresses.push_back({rank, boards.back()->port(), {"127.0.0.1"}});
  }
  for (const auto& registry : boards) registry->set_peer_addresses(peer_addresses);
  return boards;
}

}  // namespace

void check(std::string_view input) {
  static const auto boards = two_ranks();
  static std::uint64_t key = 0;
  auto transport =
      std::make_unique<transport::TcpTransport>(boards[0], ++key, 0, transport::TcpTransport::Mode::messages);
  transport->connect(std::vector{0, 1});
  transport::EagerBuffers eager_buffers(std::move(transport), longest);
  eager_buffers.watch(1);

  const auto accept_queue = boards[1]->open(key);
  boards[1]->dial(0, key, accept_queue, false);
  std::vector<control::ConnectionManager::Arrival> arrivals;
  for (pollfd ready{accept_queue->descriptor(), POLLIN, 0}; arrivals.empty(); arrivals = accept_queue->take())
    poll(&ready, 1, -1);
  control::Socket& socket = arrivals.front().socket;
  require(static_cast<bool>(socket), "a rank can be reached");

  const std::size_t piece = 1 + take_byte(input);
  std::vector<std::string> heard;
  const auto hear = [&](int, std::span<const std::byte> message_buffer) {
    heard.emplace_back(reinterpret_cast<const char*>(message_buffer.data()), message_buffer.size());
  };
  for (std::size_t at = 0; at < input.size(); at += piece) {
    socket.send(window(std::as_bytes(std::span(input)), at, piece));
    eager_buffers.progress(hear);
  }
  shutdown(socket.get(), SHUT_WR);
  while (eager_buffers.recv_error(1).empty()) {
    if (!eager_buffers.progress(hear)) std::this_thread::yield();
  }
  require(heard == messages_in(input), "exactly the whole messages before the first bad one arrive");
}

}  // namespace colligo::fuzz
