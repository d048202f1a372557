#include "mpi/transport.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace colligo::plugin {
namespace {

using State = net::Request::State;

// Transfers to or from one peer start only while those under way are within both limits.
constexpr std::size_t window_bytes = 4 << 20;
constexpr int window_transfers = 32;

struct Address {
  std::int32_t rank = 0;
  std::int32_t world_size = 0;
  std::int64_t tag = 0;
  std::array<std::uint64_t, 4> communicators{};  // Some that this process has; the rest are zero.
};

}  // namespace

MpiChannel::MpiChannel(Hub& hub) : hub_(hub) {
  const std::lock_guard lock(hub_.mutex);
  tag_ = hub_.open_inbox();
}

MpiChannel::~MpiChannel() {
  const std::lock_guard lock(hub_.mutex);
  const auto abandon = [&](auto& transfers) {
    for (auto& transfer : transfers) {
      if (transfer.parcel) hub_.abandon(std::move(*transfer.parcel));
    }
  };
  for (auto& [peer, traffic] : traffic_) {
    abandon(traffic.sends);
    abandon(traffic.recvs);
  }
  hub_.close_inbox(tag_);
}

std::string MpiChannel::address() {
  const std::lock_guard lock(hub_.mutex);
  Address own{.rank = hub_.world.rank, .world_size = hub_.world.size, .tag = tag_};
  const std::vector<std::uint64_t> keys = hub_.ready_communicators();
  std::copy_n(keys.begin(), std::min(keys.size(), own.communicators.size()), own.communicators.begin());
  return {reinterpret_cast<const char*>(&own), sizeof own};
}

void MpiChannel::connect(const std::vector<std::string>& addresses, int /*self*/) {
  std::vector<int> members;
  std::vector<std::uint64_t> shared;
  for (const std::string& text : addresses) {
    Address address;
    if (text.size() == sizeof address) text.copy(reinterpret_cast<char*>(&address), sizeof address);
    const int place = static_cast<int>(members.size());
    if (address.world_size != hub_.world.size || address.rank < 0 || address.rank >= address.world_size ||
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
  // All ends have the same addresses, so they choose alike.
  const std::lock_guard lock(hub_.mutex);
  communicator_ = shared.empty() ? &hub_.communicator_of(std::move(members)) : &hub_.communicator(shared.front());
}

void MpiChannel::send(int peer, std::span<const std::byte> message, net::Request& request) {
  const std::lock_guard lock(hub_.mutex);
  request.state = State::pending;
  auto& sends = traffic_[peer].sends;
  sends.push_back({message, &request});
  advance(peer, sends);
}

void MpiChannel::recv(int peer, std::span<std::byte> buffer, net::Request& request) {
  const std::lock_guard lock(hub_.mutex);
  request.state = State::pending;
  auto& recvs = traffic_[peer].recvs;
  recvs.push_back({buffer, &request});
  advance(peer, recvs);
}

bool MpiChannel::start(int peer, Send& send) {
  if (!communicator_->handle) return false;
  Hub::Parcel parcel = hub_.take_parcel(send.bytes.size());
  std::ranges::copy(send.bytes, parcel.bytes.get());
  parcel.request = hub_.mpi.start_send(*communicator_->handle, communicator_->place_of(ends_[peer].rank),
                                       ends_[peer].tag, {parcel.bytes.get(), send.bytes.size()});
  send.parcel = std::move(parcel);
  return true;
}

bool MpiChannel::start(int peer, Recv& recv) {
  Hub::Inbox& inbox = hub_.inbox(tag_);
  const auto queue = inbox.find(ends_[peer].rank);
  if (queue == inbox.end()) return false;
  const MpiCalls::Arrival arrival = queue->second.front();
  queue->second.pop_front();
  if (queue->second.empty()) inbox.erase(queue);
  if (arrival.bytes > recv.bytes.size()) {
    hub_.discard(arrival);
    throw Error("its message was too long");
  }
  recv.bytes = recv.bytes.first(arrival.bytes);
  Hub::Parcel parcel = hub_.take_parcel(arrival.bytes);
  parcel.request = hub_.mpi.start_recv(arrival, parcel.bytes.get());
  recv.parcel = std::move(parcel);
  return true;
}

template <class Byte>
void MpiChannel::finish(Transfer<Byte>& transfer, Hub::Parcel parcel) {
  if constexpr (!std::is_const_v<Byte>) std::copy_n(parcel.bytes.get(), transfer.bytes.size(), transfer.bytes.data());
  transfer.request->bytes = transfer.bytes.size();
  transfer.request->state = State::done;
  hub_.recycle(std::move(parcel));
}

template <class Byte>
bool MpiChannel::advance(int peer, std::list<Transfer<Byte>>& transfers) {
  bool moved = false;
  std::size_t bytes = 0;
  int count = 0;
  for (auto transfer = transfers.begin(); transfer != transfers.end();) {
    try {
      if (!communicator_->trouble.empty()) {
        if (transfer->parcel) hub_.abandon(std::move(*transfer->parcel));
        throw Error(communicator_->trouble);
      }
      if (!transfer->parcel) {
        if (bytes >= window_bytes || count >= window_transfers || !start(peer, *transfer)) break;
        moved = true;
      }
      // Asking about one that is not complete runs all of MPI's progress, so those behind it wait.
      if (count > 0 || !hub_.mpi.is_complete(transfer->parcel->request)) {
        bytes += transfer->bytes.size();
        ++count;
        ++transfer;
        continue;
      }
      finish(*transfer, std::move(*transfer->parcel));
    } catch (const Error& error) {
      *transfer->request = {.state = State::broken, .reason = error.what()};
    }
    transfer = transfers.erase(transfer);
    moved = true;
  }
  if (moved) hub_.stir();
  return moved;
}

int MpiChannel::probe() {
  const std::lock_guard lock(hub_.mutex);
  for (const auto& [rank, arrivals] : hub_.inbox(tag_)) {
    const auto place = places_.find(rank);
    if (place == places_.end()) continue;
    const auto traffic = traffic_.find(place->second);
    if (traffic == traffic_.end() || traffic->second.recvs.empty()) return place->second;
  }
  return -1;
}

bool MpiChannel::progress() {
  const std::lock_guard lock(hub_.mutex);
  const std::size_t senders = hub_.inbox(tag_).size();
  hub_.collect(*communicator_);
  bool moved = hub_.inbox(tag_).size() != senders;
  for (auto& [peer, traffic] : traffic_) {
    if (advance(peer, traffic.recvs)) moved = true;
    if (advance(peer, traffic.sends)) moved = true;
  }
  std::erase_if(traffic_, [](const auto& entry) { return entry.second.sends.empty() && entry.second.recvs.empty(); });
  return moved;
}

}  // namespace colligo::plugin
