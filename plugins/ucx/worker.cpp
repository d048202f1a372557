#include "ucx/worker.hpp"

#include <thread>
#include <utility>

#include "transport/transport.hpp"

namespace colligo::plugin {
namespace {

constexpr int rounds_to_settle = 16;  // UCX takes an endpoint apart over several calls of its progress function.

}  // namespace

Worker::Worker(const UcxFunctions& ucx, ucp_context_h context) : ucx_(ucx) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucx_.check(ucx_.worker_create(context, &params, &handle_), "create a worker");
  if (ucx_.worker_get_efd(handle_, &descriptor_) != UCS_OK) descriptor_ = transport::Transport::silent;
}

std::string Worker::address() const {
  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS;
  // Leave out shared-memory transports. Peers are on other hosts, even where UCX would take two containers for one
  // host.
  attributes.address_flags = UCP_WORKER_ADDRESS_FLAG_NET_ONLY;
  ucx_.check(ucx_.worker_query(handle_, &attributes), "get a worker's address");
  std::string bytes(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
  ucx_.release_address(handle_, attributes.address);
  return bytes;
}

ucp_ep_h Worker::endpoint(int peer, const std::string& address) {
  if (const auto known = endpoints_.find(peer); known != endpoints_.end()) return known->second;
  ucp_ep_params_t params{};
  params.field_mask =
      UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  // In any other mode a peer's death may abort the process. Transfers report the failure, so the handler need not.
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler.cb = [](void*, ucp_ep_h, ucs_status_t) {};
  ucp_ep_h made = nullptr;
  ucx_.check(ucx_.ep_create(handle_, &params, &made), "connect");
  return endpoints_[peer] = made;
}

void Worker::disconnect(int peer) {
  const auto entry = endpoints_.extract(peer);
  if (!entry) return;
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  void* closing = ucx_.ep_close(entry.mapped(), &params);
  if (UCS_PTR_IS_PTR(closing)) ucx_.request_free(closing);
}

bool Worker::advance() {
  if (ucx_.worker_progress(handle_) == 0) return false;
  moved_ = true;
  // Progress may have consumed the event that another thread is sleeping on, so wake that thread.
  if (std::exchange(armed_, false)) ucx_.worker_signal(handle_);
  return true;
}

bool Worker::progress() {
  if (advance()) request_progress();
  return std::exchange(moved_, false);
}

int Worker::arm() {
  if (moved_) return transport::Transport::unsettled;
  if (descriptor_ < 0) return descriptor_;
  const ucs_status_t status = ucx_.worker_arm(handle_);
  if (status != UCS_OK) return status == UCS_ERR_BUSY ? transport::Transport::unsettled : transport::Transport::silent;
  armed_ = true;
  return descriptor_;
}

bool Worker::flush(Duration patience) {
  if (flush_ == nullptr) {
    const ucp_request_param_t params{};
    void* started = ucx_.worker_flush(handle_, &params);
    if (!UCS_PTR_IS_PTR(started)) return true;
    flush_ = started;
  }
  for (const Deadline deadline(patience); ucx_.request_status(flush_) == UCS_INPROGRESS;) {
    const bool moved = advance();
    if (deadline.passed()) return false;
    if (!moved) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  ucx_.request_free(std::exchange(flush_, nullptr));
  return true;
}

void Worker::discard_unread() {
  ucp_tag_recv_info_t info{};
  while (ucp_tag_message_h message = ucx_.tag_probe(handle_, 0, 0, 1, &info)) {
    const ucp_request_param_t params{};
    void* receiving = ucx_.tag_recv_probed(handle_, nullptr, 0, message, &params);
    if (UCS_PTR_IS_PTR(receiving)) ucx_.request_free(receiving);
  }
}

// Closes the endpoints and drains unread messages first, because UCX prints a warning for whatever is left in a worker.
void Worker::destroy() {
  if (handle_ == nullptr) return;
  while (!endpoints_.empty()) disconnect(endpoints_.begin()->first);
  for (int round = 0; round < rounds_to_settle; ++round) {
    advance();
    discard_unread();
  }
  if (flush_ != nullptr) ucx_.request_free(std::exchange(flush_, nullptr));
  ucx_.worker_destroy(std::exchange(handle_, nullptr));
}

ProgressHook::Outcome Worker::background_progress() {
  const std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) return Outcome::idle;
  if (handle_ == nullptr) return Outcome::finished;
  bool moved = false;
  for (int round = 0; round < rounds_to_settle && advance(); ++round) moved = true;
  if (linger_ && (flush(Duration::zero()) || linger_->passed())) {
    destroy();
    return Outcome::finished;
  }
  return moved ? Outcome::moved : Outcome::idle;
}

}  // namespace colligo::plugin
