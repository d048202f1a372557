#include "coll/shm/registered_buffers.hpp"

#include "util/digest.hpp"
#include "util/exceptions.hpp"

namespace colligo::host {

bool Loans::lend(const Terms& terms, const std::function<void()>& use) {
  bool lent = possible_ && write_offers(terms);
  offered_ = true;
  exposed_ = terms.output;
  try {
    lent = lent && exchange_offers() && map_heaps(terms.signature);
  } catch (const Disagreement&) {
    exposed_ = {};  // Every rank finds that, before any has written.
    throw;
  }
  if (lent) use();
  offered_ = false;
  exposed_ = {};
  lent_.clear();
  return lent;
}

void Loans::close() {
  heap::withdraw(std::exchange(exposed_, {}));
  for (int peer = 0; peer < steps_.size(); ++peer) {
    heaps_[peer].memory = nullptr;
    if (offered_) outcome_of([&] { collect(peer); });  // A heap that was on its way.
  }
  offered_ = false;
  lent_.clear();
}

/// False if a buffer is not allocated.
bool Loans::write_offers(const Terms& terms) {
  Offer& own = offers_[steps_.rank()] = {.factor = terms.factor};
  const auto locate = [&](ConstBytes bytes, std::uint64_t& offset) {
    if (bytes.empty()) return true;
    auto place = heap::find(bytes);
    if (!place) return false;
    offset = place->offset;
    own.heap_size = place->file_size;
    if (lent_.empty() || lent_.back() != place->allocation) lent_.push_back(std::move(place->allocation));
    return true;
  };
  if (!locate(terms.output, own.output)) return false;
  for (int peer = 0; peer < steps_.size(); ++peer) {
    if (peer != steps_.rank() && !locate(terms.input(peer), offers_[peer].input)) return false;
  }

  steps_.begin(terms.signature, {steps_.size() - 1, sizeof(Offer)});
  for (int lane = 0; lane < steps_.size() - 1; ++lane) {
    own.input = offers_[steps_.after(lane + 1)].input;
    std::memcpy(steps_.outgoing(lane), &own, sizeof own);
  }
  return true;
}

bool Loans::exchange_offers() {
  if (!steps_.propose()) return false;
  for (int distance = 1; distance < steps_.size(); ++distance) {
    const int peer = steps_.after(distance);
    std::memcpy(&offers_[peer], steps_.incoming(peer, steps_.lane_from(peer)), sizeof(Offer));
  }
  return true;
}

std::uint64_t Loans::key_of(int lender) const { return Digest().add(steps_.link().party().key).add(lender).value(); }

std::optional<Parcel> Loans::collect(int lender) const {
  const Job& job = *steps_.link().party().job;
  return job.door->collect(job.secret, key_of(lender), {});
}

/// Passes round the heaps that are new or have grown, to one peer in each step, because the kernel limits the
/// descriptors in flight. If any rank lacks a descriptor or the address space, the group does without loans.
bool Loans::map_heaps(Signature signature) {
  const auto grown = [&](int rank) { return offers_[rank].heap_size > heaps_[rank].size; };
  bool any = false;
  for (int rank = 0; rank < steps_.size(); ++rank) any = any || grown(rank);
  if (!any) return true;

  const Link& link = steps_.link();
  const Job& job = *link.party().job;
  const auto give = [&](int peer) {
    const std::string& door = job.identities[link.members()[link.locals()[peer]]].door;
    Door::deliver(door, job.secret, {key_of(steps_.rank()), heap::file()});
  };
  const auto take = [&](int peer) {
    heaps_[peer].memory = nullptr;
    if (const auto parcel = collect(peer)) heaps_[peer].memory = map_memory(parcel->memory);
  };
  bool lacking = false;
  for (int distance = 1; distance < steps_.size(); ++distance) {
    const int lender = steps_.after(steps_.size() - distance);
    if (grown(steps_.rank())) outcome_of([&] { give(steps_.after(distance)); });  // The taker will notice.
    steps_.meet(signature);
    if (!grown(lender)) continue;
    outcome_of([&] { take(lender); });
    lacking = lacking || !heaps_[lender].memory;
  }
  steps_.meet(signature, lacking ? 1 : 0);
  possible_ = steps_.largest_note() == 0;
  for (int rank = 0; rank < steps_.size(); ++rank) {
    heaps_[rank].size = std::max<std::size_t>(heaps_[rank].size, offers_[rank].heap_size);
    if (!possible_) heaps_[rank].memory = nullptr;
  }
  return possible_;
}

std::pair<std::size_t, std::size_t> Loans::writable(std::size_t length) const {
  std::size_t start = 0;
  std::size_t end = length;
  for (const Offer& offer : offers_) {
    if (offer.output == none) continue;
    const auto pages = heap::whole_pages(offer.output, length);
    start = std::max(start, pages.first);
    end = std::min(end, pages.second);
  }
  return {start, end};
}

}  // namespace colligo::host
