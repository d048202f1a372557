#include "mpi/transport.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace colligo::plugin {
namespace {

using State = transport::Request::State;

// Transfers to or from one peer start only while those under way are within both limits.
constexpr std::size_t window_bytes = 4 << 20;
constexpr int window_transfers = 32;

struct Address {
  std::int32_t rank = 0;
  std::int32_t world_size = 0;
  std::int64_t tag = 0;
  std::array<std::uint64_t, 4> communicators{};  // Keys of this process's ready communicators, padded with zeros.
};

}  // namespace

MpiTransport::MpiTransport(MpiContext& context) : context_(context) {
  const std::lock_guard lock(context_.mutex);
  tag_ = context_.open_inbox();
}

MpiTransport::~MpiTransport() {
  const std::lock_guard lock(context_.mutex);
  const auto abandon = [&](auto& transfers) {
    for (auto& transfer : transfers) {
      if (transfer.bounce) context_.abandon(std::move(*transfer.bounce));
    }
  };
  for (auto& [peer, traffic] : traffic_) {
    abandon(traffic.sends);
    abandon(traffic.recvs);
  }
  context_.close_inbox(tag_);
}

std::string MpiTransport::address() {
  const std::lock_guard lock(context_.mutex);
  Address own{.rank = context_.world.rank, .world_size = context_.world.size, .tag = tag_};
  const std::vector<std::uint64_t> keys = context_.ready_communicators();
  std::copy_n(keys.begin(), std::min(keys.size(), own.communicators.size()), own.communicators.begin());
  return {reinterpret_cast<const char*>(&own), sizeof own};
}

void MpiTransport::connect(const std::vector<std::string>& addresses, int /*self*/) {
  std::vector<int> members;
  std::vector<std::uint64_t> shared;
  for (const std::string& text : addresses) {
    Address address;
    if (text.size() == sizeof address) text.copy(reinterpret_cast<char*>(&address), sizeof address);
    const int place = static_cast<int>(members.size());
    if (address.world_size != context_.world.size || address.rank < 0 || address.rank >= address.world_size ||
        !places_.emplace(address.rank, place).second) {
      throw InvalidArgument(
          "the mpi transport needs ranks that one MPI launcher started, each as a process of its own");
    }
    members.push_back(address.rank);
    ends_.push_back({address.rank, static_cast<int>(address.tag)});
    if (place == 0) shared.assign(address.communicators.begin(), address.communicators.end());
    std::erase_if(shared,
                  [&](std::uint64_t key) { return key == 0 || std::ranges::count(address.communicators, key) == 0; });
  }
  // All peers see the same addresses, so they choose the same communicator.
  const std::lock_guard lock(context_.mutex);
  communicator_ =
      shared.empty() ? &context_.communicator_of(std::move(members)) : &context_.communicator(shared.front());
}

void MpiTransport::send(int peer, std::span<const std::byte> message, transport::Request& request) {
  const std::lock_guard lock(context_.mutex);
  request.state = State::pending;
  auto& sends = traffic_[peer].sends;
  sends.push_back({message, &request});
  advance(peer, sends);
}

void MpiTransport::recv(int peer, std::span<std::byte> buffer, transport::Request& request) {
  const std::lock_guard lock(context_.mutex);
  request.state = State::pending;
  auto& recvs = traffic_[peer].recvs;
  recvs.push_back({buffer, &request});
  advance(peer, recvs);
}

bool MpiTransport::start(int peer, Send& send) {
  if (!communicator_->handle) return false;
  MpiContext::BounceBuffer bounce = context_.take_bounce_buffer(send.bytes.size());
  std::ranges::copy(send.bytes, bounce.bytes.get());
  bounce.request = context_.mpi.start_send(*communicator_->handle, communicator_->place_of(ends_[peer].rank),
                                           ends_[peer].tag, {bounce.bytes.get(), send.bytes.size()});
  send.bounce = std::move(bounce);
  return true;
}

bool MpiTransport::start(int peer, Recv& recv) {
  MpiContext::Inbox& inbox = context_.inbox(tag_);
  const auto queue = inbox.find(ends_[peer].rank);
  if (queue == inbox.end()) return false;
  const MpiCalls::Arrival arrival = queue->second.front();
  queue->second.pop_front();
  if (queue->second.empty()) inbox.erase(queue);
  if (arrival.bytes > recv.bytes.size()) {
    context_.discard(arrival);
    throw Error("its message was too long");
  }
  recv.bytes = recv.bytes.first(arrival.bytes);
  MpiContext::BounceBuffer bounce = context_.take_bounce_buffer(arrival.bytes);
  bounce.request = context_.mpi.start_recv(arrival, bounce.bytes.get());
  recv.bounce = std::move(bounce);
  return true;
}

template <class Byte>
void MpiTransport::finish(Transfer<Byte>& transfer, MpiContext::BounceBuffer bounce) {
  if constexpr (!std::is_const_v<Byte>) std::copy_n(bounce.bytes.get(), transfer.bytes.size(), transfer.bytes.data());
  transfer.request->bytes = transfer.bytes.size();
  transfer.request->state = State::done;
  context_.recycle(std::move(bounce));
}

template <class Byte>
bool MpiTransport::advance(int peer, std::list<Transfer<Byte>>& transfers) {
  bool moved = false;
  std::size_t bytes = 0;
  int count = 0;
  for (auto transfer = transfers.begin(); transfer != transfers.end();) {
    try {
      if (!communicator_->trouble.empty()) {
        if (transfer->bounce) context_.abandon(std::move(*transfer->bounce));
        throw Error(communicator_->trouble);
      }
      if (!transfer->bounce) {
        if (bytes >= window_bytes || count >= window_transfers || !start(peer, *transfer)) break;
        moved = true;
      }
      // Test only up to the first incomplete transfer: MPI_Test on an incomplete request runs MPI's whole progress
      // engine.
      if (count > 0 || !context_.mpi.is_complete(transfer->bounce->request)) {
        bytes += transfer->bytes.size();
        ++count;
        ++transfer;
        continue;
      }
      finish(*transfer, std::move(*transfer->bounce));
    } catch (const Error& error) {
      *transfer->request = {.state = State::broken, .reason = error.what()};
    }
    transfer = transfers.erase(transfer);
    moved = true;
  }
  if (moved) context_.request_progress();
  return moved;
}

int MpiTransport::probe() {
  const std::lock_guard lock(context_.mutex);
  for (const auto& [rank, arrivals] : context_.inbox(tag_)) {
    const auto place = places_.find(rank);
    if (place == places_.end()) continue;
    const auto traffic = traffic_.find(place->second);
    if (traffic == traffic_.end() || traffic->second.recvs.empty()) return place->second;
  }
  return -1;
}

bool MpiTransport::progress() {
  const std::lock_guard lock(context_.mutex);
  const std::size_t senders = context_.inbox(tag_).size();
  context_.collect(*communicator_);
  bool moved = context_.inbox(tag_).size() != senders;
  for (auto& [peer, traffic] : traffic_) {
    if (advance(peer, traffic.recvs)) moved = true;
    if (advance(peer, traffic.sends)) moved = true;
  }
  std::erase_if(traffic_, [](const auto& entry) { return entry.second.sends.empty() && entry.second.recvs.empty(); });
  return moved;
}

}  // namespace colligo::plugin
