// Packets of any kind and in any order from a peer, between the sends and receives that a rank posts.
#include <sys/mman.h>

#include <list>

#include "fuzz.hpp"
#include "support/bare_protocol.hpp"

namespace colligo::fuzz {
namespace {

using test::PlainContext;

/// Its buffer is a block of its own, so that the sanitizer sees any access beyond it.
struct OwningRequest final : p2p::Request {
  OwningRequest(p2p::Operation what, int with, std::int64_t its_tag, std::vector<std::int16_t> elements)
      : Request({what, with, its_tag, elements, {}, {}}), data(std::move(elements)) {}

  Next complete() override { return Next::nothing; }

  std::vector<std::int16_t> data;
};

std::size_t take_length(std::string_view& input) {
  constexpr std::array<std::size_t, 8> lengths{0, 2, 32, 34, 4096, 8192, 128 << 10, 140'000};
  return lengths[take_byte(input) % lengths.size()];
}

}  // namespace

void check(std::string_view input) {
  const std::size_t bytes = shm::RingLayout(nullptr, 2).bytes();
  const auto unmap = [bytes](void* address) { munmap(address, bytes); };
  const std::shared_ptr<void> memory(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                                     unmap);
  const shm::RingLayout layout(static_cast<std::byte*>(memory.get()), 2);
  std::list<OwningRequest> requests;
  const std::vector members{0, 1};
  std::array<PlainContext, 2> contexts{PlainContext(0, members), PlainContext(0, members)};
  p2p::Protocol protocol({0, 2, members, layout});
  for (PlainContext& context : contexts) {
    protocol.open(context);
    protocol.connect(context, {context.id(), context.id()});
  }
  p2p::Connection peer(layout, 1, 0);
  static const std::vector<std::byte> payload(peer.max_payload());

  while (!input.empty()) {
    const unsigned choice = take_byte(input);
    const std::int64_t tag = choice / 4 % 3 == 2 ? any_tag : choice / 4 % 3;
    if (choice % 4 == 3) {
      const p2p::Packet packet{.type = static_cast<p2p::Packet::Type>(take_byte(input) % 15),
                               .dtype = static_cast<Dtype>(take_byte(input) % 17),
                               .described = choice >= 128,
                               .source = static_cast<std::uint16_t>(take_byte(input) % 3),
                               .context = take_byte(input) % 4,
                               .tag = tag,
                               .bytes = take_length(input)};
      const std::string description =
          p2p::Description{take_byte(input) % 3, {take_byte(input), take_byte(input)}}.encode();
      const ConstBytes data = packet.type == p2p::Packet::Type::describe && !packet.described
                                  ? std::as_bytes(std::span(description))
                                  : window(ConstBytes(payload), 0, take_length(input));
      if (peer.has_room(data.size())) peer.send(packet, data);
    } else {
      const auto operation = static_cast<p2p::Operation>(choice % 4);
      const bool sending = operation == p2p::Operation::send;
      const int with = !sending && choice >= 128 ? any_source : static_cast<int>(choice / 64 % 2);
      const std::size_t length = take_length(input);
      p2p::Request& request =
          requests.emplace_back(operation, with, sending ? 0 : tag, std::vector<std::int16_t>(length / 2));
      PlainContext& context = contexts[choice / 32 % 2];
      protocol.add(context, request);
      const auto start = [&] { return protocol.start(request), true; };
      context.error ? protocol.end(request, context.error) : void(protocol.serve(context, start));
    }
    protocol.progress();
    while (const p2p::Request* request = protocol.ended().pop_front()) {
      if (request->error || request->operation != p2p::Operation::recv) continue;
      require(request->moved == request->bytes, "a recv that succeeds has got all of its message");
      require(request->peer != any_source && request->tag != any_tag, "a recv learns its source and its tag");
    }
  }
}

}  // namespace colligo::fuzz
