// What a rank may write to the connection that all groups share, while the reader opens, uses and closes contexts.
#include <cstring>
#include <list>

#include "fuzz.hpp"
#include "transport/tcp/shared_connection.hpp"

namespace colligo::fuzz {
namespace {

using transport::Request;
using transport::SharedConnection;
using Header = SharedConnection::Header;

constexpr std::size_t contexts = 3;

/// The whole messages for `context` in what the peer has written.
std::vector<std::string_view> messages_in(std::string_view bytes, std::uint64_t context) {
  std::vector<std::string_view> messages;
  for (Header header{}; bytes.size() >= sizeof header;) {
    std::memcpy(&header, bytes.data(), sizeof header);
    const bool has_message = header.length != Header::credit_only;
    const std::size_t length = has_message ? header.length : 0;
    const std::size_t offset = length < 32768 ? 16 : 320;
    if (offset + length > bytes.size()) break;
    if (has_message && header.context == context) messages.push_back(bytes.substr(offset, length));
    bytes.remove_prefix(offset + length);
  }
  return messages;
}

/// Its buffer is a block of its own, so that the sanitizer sees any access beyond it or after its context is closed.
struct Transfer {
  Scratch buffer{};
  Request request{};
};

struct Context {
  SharedConnection::ContextState state = SharedConnection::ContextState::unknown;
  SharedConnection::Stream* stream = nullptr;
  std::list<Transfer> sends, recvs;
};

std::uint32_t take_length(std::string_view& input) {
  constexpr std::array<std::uint32_t, 8> lengths{0, 1, 7, 300, 4080, 5000, 32'768, 300'000};
  return lengths[take_byte(input) % lengths.size()];
}

void append_frame(std::string& bytes, std::uint64_t context, std::string_view& input) {
  const unsigned choice = take_byte(input);
  const std::uint32_t length = choice % 8 == 0 ? 0 : std::min<std::uint32_t>(take_length(input), 40'000);
  const Header header{context, choice % 8 == 0 ? Header::credit_only : length, choice / 8 << 27};
  bytes.append(reinterpret_cast<const char*>(&header), sizeof header);
  bytes.append(transport::payload_offset(sizeof header, length) - sizeof header, '\0');
  bytes.append(length, static_cast<char>(input.size()));
}

}  // namespace

void check(std::string_view input) {
  using enum SharedConnection::ContextState;
  std::array<Context, contexts> all;
  SharedConnection connection({[&](std::uint64_t id) { return id < contexts ? all[id].state : unknown; }, {}});
  Pair pair;
  connection.attach(control::Socket(Descriptor(dup(pair.near.get()))));
  pair.near = {};

  std::string bytes;
  std::size_t written = 0;
  const auto check_recvs = [&](std::uint64_t id) {
    const std::vector<std::string_view> messages = messages_in(std::string_view(bytes).substr(0, written), id);
    std::size_t index = 0;
    for (auto& [buffer, request] : all[id].recvs) {
      const std::string_view got(reinterpret_cast<const char*>(buffer.take(0).data()), request.bytes);
      const bool right = index < messages.size() && messages[index] == got;
      require(right || request.state != Request::State::done, "a recv gets the next message of its own context");
      ++index;
    }
  };

  while (!input.empty()) {
    const unsigned choice = take_byte(input);
    const std::uint64_t id = choice / 8 % contexts;
    Context& context = all[id];
    const unsigned action = choice % 8;
    if (action == 0) append_frame(bytes, id, input);
    if (action == 1) bytes.push_back(static_cast<char>(take_byte(input)));
    if (action == 2) {
      const std::size_t count = std::min<std::size_t>(take_length(input), bytes.size() - written);
      written += std::max<ssize_t>(send(pair.far.get(), bytes.data() + written, count, MSG_NOSIGNAL), 0);
    }
    if (action == 3) {
      static std::array<char, 100'000> ignored;
      recv(pair.far.get(), ignored.data(), ignored.size(), 0);
    }
    if (action < 4 || context.state == closed) continue;

    if (std::exchange(context.state, open) != open) context.stream = &connection.open(id);
    if (action == 4 || action == 5) {
      auto& [buffer, request] = (action == 4 ? context.recvs : context.sends).emplace_back(Transfer{});
      const Bytes span = buffer.take(take_length(input));
      action == 4 ? connection.recv(*context.stream, span, request) : connection.send(*context.stream, span, request);
    }
    if (action == 6) connection.progress(*context.stream, POLLIN | POLLOUT);
    if (action == 7) {
      check_recvs(id);
      connection.close(id);
      context = {.state = closed};
    }
  }

  // If the reader has closed the socket, contexts that were opened since then wait for another.
  if (pollfd ended{pair.far.get(), 0, 0}; poll(&ended, 1, 0) > 0) connection.fail("cannot be reached", false);
  pair.far = {};
  for (std::uint64_t id = 0; id < contexts; ++id) {
    if (all[id].state != open) continue;
    for (int round = 0; connection.progress(*all[id].stream, POLLIN | POLLOUT).pending; ++round)
      require(round < 1000, "every request ends once the peer has closed");
    check_recvs(id);
  }
}

}  // namespace colligo::fuzz
