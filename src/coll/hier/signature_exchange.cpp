#include "coll/hier/signature_exchange.hpp"

namespace colligo::coll {

SignatureExchange::SignatureExchange(const Topology& topology, NetPrimitives& net, ShmPrimitives* local)
    : topology_(topology), net_(net), local_(local), moves_(recursive_doubling(topology.host, topology.count())) {}

Bytes SignatureExchange::merge(std::span<const ConstBytes> messages, const kernels::Accumulation* accumulation) {
  Head all{};
  std::size_t total = 0;
  sources_.clear();
  for (const ConstBytes message : messages) {
    Head head{};
    std::memcpy(&head, message.data(), sizeof head);
    if (sources_.empty()) all.signature.digest = head.signature.digest;
    all.discord |= head.discord | (head.signature.digest != all.signature.digest ? 1 : 0);
    all.signature.count_checksum += head.signature.count_checksum;
    all.longest = std::max(all.longest, head.longest);
    all.flags |= head.flags;
    sources_.push_back(message.data() + sizeof head);
    total += message.size() - sizeof head;
  }

  // Payloads mean something only among ranks that made the same call.
  const std::size_t length = all.discord != 0 ? 0 : accumulation != nullptr ? total / messages.size() : total;
  check_wire(length <= capacity);
  const Bytes result = room(1).first(sizeof all + length);
  std::memcpy(result.data(), &all, sizeof all);
  if (length > 0 && accumulation != nullptr) {
    // Compares with this rank's own length, since after a `take` all of `messages` have come from peers.
    check_wire(std::ranges::all_of(messages, [&](ConstBytes message) { return message.size() == own_.size(); }));
    accumulation->fold(sources_, result.subspan(sizeof all));
  } else if (length > 0) {
    std::byte* next = result.data() + sizeof all;
    for (const ConstBytes message : messages) next = std::ranges::copy(message.subspan(sizeof all), next).out;
  }
  std::swap(rooms_[0], rooms_[1]);
  return result;
}

Bytes SignatureExchange::cross(Bytes own, const kernels::Accumulation* accumulation) {
  using enum Move::Type;
  NetPrimitives::Batch& batch = net_.batch();
  for (const auto [type, host] : moves_) {
    if (type != take) net_.send_any(batch, topology_.partner(host), own);
    if (type != give) net_.recv_any(batch, topology_.partner(host), room(type == take ? 0 : 2), sizeof(Head));
    const std::size_t length = net_.wait(batch);
    const ConstBytes theirs = room(2).first(length);
    if (type == take) own = room(0).first(length);
    if (type == merge_left) own = merge(std::array<ConstBytes, 2>{theirs, own}, accumulation);
    if (type == merge_right) own = merge(std::array<ConstBytes, 2>{own, theirs}, accumulation);
  }
  return own;
}

SignatureExchange::Outcome SignatureExchange::exchange(Signature signature, CallSummary summary,
                                                       const kernels::Accumulation* accumulation, std::size_t length) {
  const Head head{signature_override.take_or(signature), summary.longest, summary.flags, 0};
  std::memcpy(own_.data(), &head, sizeof head);

  // Runs one shared-memory step, in which this rank posts `message`.
  const auto show = [this](ConstBytes message) {
    local_->begin({}, {.width = message.size()}, message.size());
    put(local_->outgoing(0), message);
    local_->post();
    local_->await();
  };
  const auto shown = [this](int local_rank) {
    return ConstBytes(local_->incoming(local_rank, 0), local_->aux(local_rank));
  };

  Bytes result = own_;
  if (local_ == nullptr) {
    result = cross(result, accumulation);
  } else if (topology_.local_rank == 0) {
    show({});
    messages_.assign(1, own_);
    for (int local_rank = 1; local_rank < local_->size(); ++local_rank) messages_.push_back(shown(local_rank));
    result = cross(merge(messages_, accumulation), accumulation);
    show(result);
  } else {
    show(own_);
    show({});
    result = room(0).first(shown(0).size());
    get(result, shown(0).data());
  }

  Head all{};
  std::memcpy(&all, result.data(), sizeof all);
  if (all.discord != 0 || all.signature.count_checksum != 0) throw Disagreement{};
  const Bytes payload = result.subspan(sizeof all);
  check_wire(all.signature.digest == head.signature.digest && all.longest >= head.longest && payload.size() == length);
  return {{all.longest, static_cast<std::uint8_t>(all.flags)}, payload};
}

}  // namespace colligo::coll
