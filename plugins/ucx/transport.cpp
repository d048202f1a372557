#include "ucx/transport.hpp"

#include <algorithm>

namespace colligo::plugin {
namespace {

using State = transport::Request::State;

constexpr ucp_tag_t whole_tag = ~ucp_tag_t{0};
constexpr std::size_t fits_a_socket = 32 << 10;

// How long a send waits for its flush. Over TCP, UCX 1.13 now and then never completes one although all bytes have
// arrived. If instead the link is slow, the progress thread sends the rest.
constexpr std::chrono::seconds max_flush_wait(1);

}  // namespace

UcxTransport::~UcxTransport() {
  const std::lock_guard lock(worker_->mutex);
  const bool interrupted = !transfers_.empty();
  for (const Transfer& transfer : transfers_) {
    if (transfer.step == Step::recv) ucx_.request_cancel(worker_->handle(), transfer.handle);
  }
  for (Transfer& transfer : transfers_) {
    if (transfer.step == Step::send_then_flush) transfer.step = Step::send;
  }
  reap_all();
  for (const Transfer& transfer : transfers_) worker_->disconnect(transfer.peer);
  for (const Deadline deadline(std::chrono::milliseconds(10)); !transfers_.empty() && !deadline.passed(); reap_all()) {
    worker_->progress();
  }
  for (const Transfer& transfer : transfers_) ucx_.request_free(transfer.handle);

  // Flush now, since the process may be about to end without running exit handlers. A flush needs each peer to call its
  // progress function, so a clean close allows more time for it.
  const Duration patience = std::chrono::milliseconds(interrupted ? 5 : 200);
  if (worker_->flush(transfers_.empty() ? patience : Duration::zero()) || !transfers_.empty()) {
    worker_->destroy();
  } else {
    worker_->linger();
  }
}

std::string UcxTransport::address() {
  const std::lock_guard lock(worker_->mutex);
  return worker_->address();
}

void UcxTransport::connect(const std::vector<std::string>& addresses, int self) {
  addresses_ = addresses;
  self_ = self;
}

void UcxTransport::send(int peer, std::span<const std::byte> message, transport::Request& request) {
  const std::lock_guard lock(worker_->mutex);
  try {
    const ucp_request_param_t params{};
    ucp_ep_h endpoint = worker_->endpoint(peer, addresses_[peer]);
    const Step step = copies_all_ && message.size() > fits_a_socket ? Step::send_then_flush : Step::send;
    track({peer, step, &request, ucx_.tag_send(endpoint, message.data(), message.size(), self_, &params)});
  } catch (const Error& error) {
    request = {.state = State::broken, .reason = error.what()};
  }
}

void UcxTransport::recv(int peer, std::span<std::byte> buffer, transport::Request& request) {
  const std::lock_guard lock(worker_->mutex);
  ucp_request_param_t params{};
  // Force a request object: some UCX versions do not report the length of a receive that completes at once.
  params.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
  track({peer, Step::recv, &request,
         ucx_.tag_recv(worker_->handle(), buffer.data(), buffer.size(), peer, whole_tag, &params)});
}

void UcxTransport::track(Transfer transfer) {
  worker_->request_progress();
  transfer.request->state = State::pending;
  if (!reap(transfer)) transfers_.push_back(transfer);
  worker_->transfers = transfers_.size();
}

bool UcxTransport::reap(Transfer& transfer) {
  ucp_tag_recv_info_t info{};
  ucs_status_t status = UCS_OK;
  if (UCS_PTR_IS_PTR(transfer.handle)) {
    status = transfer.step == Step::recv ? ucx_.tag_recv_status(transfer.handle, &info)
                                         : ucx_.request_status(transfer.handle);
    if (status == UCS_INPROGRESS && !(transfer.flush_deadline && transfer.flush_deadline->passed())) return false;
    ucx_.request_free(transfer.handle);
  } else {
    status = UCS_PTR_STATUS(transfer.handle);
  }
  if (status == UCS_OK && transfer.step == Step::send_then_flush) {
    const ucp_request_param_t params{};
    transfer.handle = ucx_.ep_flush(worker_->endpoint(transfer.peer, addresses_[transfer.peer]), &params);
    transfer.step = Step::flush;
    transfer.flush_deadline.emplace(max_flush_wait);
    return reap(transfer);
  }
  transfer.request->bytes = status == UCS_OK ? info.length : 0;
  // Ignore a failed flush: the peer may have received the message and exited before acknowledging it.
  conclude(*transfer.request, transfer.step == Step::flush ? UCS_OK : status);
  return true;
}

bool UcxTransport::reap_all() {
  const bool any = transfers_.remove_if([this](Transfer& transfer) { return reap(transfer); }) > 0;
  worker_->transfers = transfers_.size();
  return any;
}

void UcxTransport::conclude(transport::Request& request, ucs_status_t status) const {
  request.state = status == UCS_OK ? State::done : State::broken;
  if (status == UCS_OK) return;
  request.reason = status == UCS_ERR_MESSAGE_TRUNCATED ? "its message was too long" : ucx_.explain(status);
}

bool UcxTransport::is_receiving(int peer) const {
  return std::ranges::any_of(transfers_,
                             [&](const Transfer& one) { return one.step == Step::recv && one.peer == peer; });
}

int UcxTransport::probe() {
  const std::lock_guard lock(worker_->mutex);
  ucp_tag_recv_info_t info{};
  if (ucx_.tag_probe(worker_->handle(), 0, 0, 0, &info) == nullptr) return -1;
  if (info.sender_tag < addresses_.size() && !is_receiving(static_cast<int>(info.sender_tag))) {
    return static_cast<int>(info.sender_tag);
  }
  // A wildcard probe returns only the oldest message, and its sender already has a recv posted. Probe each peer, so
  // that a stuck sender does not hide the others.
  for (int peer = 0; peer < std::ssize(addresses_); ++peer) {
    if (ucx_.tag_probe(worker_->handle(), peer, whole_tag, 0, &info) != nullptr && !is_receiving(peer)) return peer;
  }
  return -1;
}

bool UcxTransport::progress() {
  const std::lock_guard lock(worker_->mutex);
  const bool moved = worker_->progress();
  return reap_all() || moved;
}

int UcxTransport::arm() {
  const std::lock_guard lock(worker_->mutex);
  return reap_all() ? unsettled : worker_->arm();
}

}  // namespace colligo::plugin
