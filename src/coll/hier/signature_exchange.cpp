#include "coll/hier/signature_exchange.hpp"

namespace colligo::group {

Opening::Opening(const Topology& topology, net::Port& port, host::Steps* local)
    : topology_(topology), port_(port), local_(local), moves_(net::butterfly(topology.host, topology.count())) {}

Bytes Opening::merge(std::span<const ConstBytes> messages, const kernels::Accumulation* accumulation) {
  Head all{};
  std::size_t total = 0;
  sources_.clear();
  for (const ConstBytes message : messages) {
    Head head{};
    require_sound(message.size() >= sizeof head);
    std::memcpy(&head, message.data(), sizeof head);
    if (sources_.empty()) all.signature.digest = head.signature.digest;
    all.discord |= head.discord | (head.signature.digest != all.signature.digest ? 1 : 0);
    all.signature.balance += head.signature.balance;
    all.longest = std::max(all.longest, head.longest);
    all.flags |= head.flags;
    sources_.push_back(message.data() + sizeof head);
    total += message.size() - sizeof head;
  }

  // Payloads mean something only among ranks that made the same call.
  const std::size_t length = all.discord != 0 ? 0 : accumulation != nullptr ? total / messages.size() : total;
  require_sound(length <= capacity);
  const Bytes result = room(1).first(sizeof all + length);
  std::memcpy(result.data(), &all, sizeof all);
  if (length > 0 && accumulation != nullptr) {
    accumulation->fold(sources_, result.subspan(sizeof all));
  } else if (length > 0) {
    std::byte* next = result.data() + sizeof all;
    for (const ConstBytes message : messages) next = std::ranges::copy(message.subspan(sizeof all), next).out;
  }
  std::swap(rooms_[0], rooms_[1]);
  return result;
}

Bytes Opening::cross(Bytes own, const kernels::Accumulation* accumulation) {
  using enum net::Move::Type;
  net::Port::Batch& batch = port_.batch();
  for (const auto [type, host] : moves_) {
    if (type != take) port_.send_any(batch, topology_.partner(host), own);
    if (type != give) port_.recv_any(batch, topology_.partner(host), room(type == take ? 0 : 2));
    const std::size_t length = port_.wait(batch);
    const ConstBytes theirs = room(2).first(length);
    if (type == take) own = room(0).first(length);
    if (type == merge_left) own = merge(std::array<ConstBytes, 2>{theirs, own}, accumulation);
    if (type == merge_right) own = merge(std::array<ConstBytes, 2>{own, theirs}, accumulation);
  }
  return own;
}

Opening::Outcome Opening::exchange(host::Signature signature, host::Agreement agreement,
                                   const kernels::Accumulation* accumulation) {
  Head head{stand_in.take_or(signature), agreement.longest, agreement.flags, 0};
  std::memcpy(own_.data(), &head, sizeof head);

  // One step on this host, in which this rank shows `message`.
  const auto show = [this](ConstBytes message) {
    local_->begin({}, {.width = message.size()}, message.size());
    put(local_->outgoing(0), message);
    local_->post();
    local_->await();
  };
  const auto shown = [this](int seat) { return ConstBytes(local_->incoming(seat, 0), local_->note(seat)); };

  Bytes result = own_;
  if (local_ == nullptr) {
    result = cross(result, accumulation);
  } else if (topology_.seat == 0) {
    show({});
    messages_.assign(1, own_);
    for (int seat = 1; seat < local_->size(); ++seat) messages_.push_back(shown(seat));
    result = cross(merge(messages_, accumulation), accumulation);
    show(result);
  } else {
    show(own_);
    show({});
    result = room(0).first(shown(0).size());
    get(result, shown(0).data());
  }

  std::memcpy(&head, result.data(), sizeof head);
  if (head.discord != 0 || head.signature.balance != 0) throw host::Disagreement{};
  return {{head.longest, static_cast<std::uint8_t>(head.flags)}, result.subspan(sizeof head)};
}

}  // namespace colligo::group
