#include "p2p/description.hpp"

#include <fmt/core.h>

#include "util/metadata.hpp"
#include "util/serialize.hpp"

namespace colligo::p2p {
namespace {

Metadata metadata_of(const Buffer& buffer) { return buffer.metadata != nullptr ? *buffer.metadata : Metadata(); }

}  // namespace

Description Description::of(const Buffer& buffer) {
  const auto [lengths, name] = metadata_of(buffer);
  return {buffer.grain, {lengths.begin(), lengths.end()}, std::string(name)};
}

bool Description::describes(const Buffer& buffer) const {
  const auto [lengths, name] = metadata_of(buffer);
  return grain == buffer.grain && type == name && std::ranges::equal(shape, lengths);
}

std::string Description::encode() const {
  Description brief{grain, shape, abbreviate(type)};
  std::erase(brief.shape, 1);
  if (std::ranges::count(shape, 0) > 0) brief.shape.clear();
  return pack(brief);
}

std::shared_ptr<const Description> Description::decode(std::string_view payload) {
  std::optional<Description> description = unpack<Description>(payload);
  check_wire(description.has_value());
  return std::make_shared<const Description>(std::move(description).value());
}

std::string why_it_does_not_fit(const Buffer& buffer, const Packet& packet, const Description* description) {
  if (description != nullptr && packet.dtype == buffer.dtype && packet.bytes == buffer.size_bytes() &&
      description->describes(buffer)) {
    return {};
  }
  ConstBuffer message(nullptr, packet.bytes / size_of(packet.dtype), packet.dtype);
  Metadata metadata;
  if (description != nullptr) {
    metadata = {description->shape, description->type};
    message.grain = description->grain;
    message.metadata = &metadata;
  }

  const ElementType sent = ElementType::of(message);
  ElementType wanted = ElementType::of(buffer);
  const std::string name = abbreviate(wanted.name);
  wanted.name = name;
  if (!compatible(sent, wanted)) return fmt::format("is {}, but the buffer is {}", sent.text(), wanted.text());
  if (packet.bytes > buffer.size_bytes()) {
    return fmt::format("is longer than the buffer: {} bytes for {}", std::uint64_t{packet.bytes}, buffer.size_bytes());
  }
  if (metadata.shape.size() < 2 || buffer.metadata == nullptr) return {};
  const BlockShape shape = BlockShape::whole(message);
  const BlockShape filled = BlockShape::cut(buffer, packet.bytes / size_of(buffer.dtype));
  if (shape.dimensions == 0 || filled.dimensions == 0 || std::ranges::equal(shape.view(), filled.view())) return {};
  return fmt::format("has shape {}, but the buffer has shape {}", shape_text(message), shape_text(buffer));
}

}  // namespace colligo::p2p
