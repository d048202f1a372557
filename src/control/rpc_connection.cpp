#include "control/rpc_connection.hpp"

namespace colligo::control {
namespace {

constexpr std::size_t max_answer = 64 << 20;
/// The most requests in flight. Further ones wait in `unsent_`, which drops those that are abandoned, so that requests
/// do not pile up for a stopped server.
constexpr std::size_t max_unanswered = 16;
/// A dial does not count as losing packets until it is this old.
constexpr Duration time_to_connect = std::chrono::milliseconds(250);

}  // namespace

RpcConnection::RpcConnection(Socket socket) : socket_(std::move(socket), max_answer) {}

RpcConnection::RpcConnection(ConnectionManager& manager, int rank)
    : manager_(&manager),
      dial_(std::make_shared<ConnectionManager::AcceptQueue>()),
      connect_deadline_(time_to_connect) {
  manager.dial(rank, rpc_key, dial_, false);
}

std::shared_ptr<RpcConnection::Call> RpcConnection::call(std::string request) {
  auto call = std::make_shared<Call>(Call{std::move(request)});
  const std::lock_guard lock(mutex_);
  std::erase_if(unsent_, [](const std::weak_ptr<Call>& other) { return other.expired(); });
  unsent_.push_back(call);
  return call;
}

RpcConnection::Status RpcConnection::poll(const Call& call) {
  const std::lock_guard lock(mutex_);
  advance();
  return call.answer ? Status::answered : status_;
}

pollfd RpcConnection::interest() {
  const std::lock_guard lock(mutex_);
  return dial_ ? pollfd{dial_->descriptor(), POLLIN, 0} : socket_.interest();
}

bool RpcConnection::has_failed() {
  const std::lock_guard lock(mutex_);
  advance();
  return status_ != Status::pending;
}

bool RpcConnection::is_dialling() {
  const std::lock_guard lock(mutex_);
  return dial_ != nullptr;
}

bool RpcConnection::is_losing_packets() {
  const std::lock_guard lock(mutex_);
  return dial_ ? connect_deadline_.passed() && manager_->is_losing_packets(*dial_)
               : socket_.socket().is_losing_packets();
}

void RpcConnection::advance() {
  if (dial_) {
    std::vector<ConnectionManager::Arrival> arrivals = dial_->take();
    if (arrivals.empty()) return;
    dial_.reset();
    ConnectionManager::Arrival& arrival = arrivals.front();
    if (!arrival.socket) status_ = arrival.own_fault ? Status::own_fault : Status::failed;
    socket_ = {std::move(arrival.socket), max_answer};
  }
  if (status_ != Status::pending) return;

  socket_.flush();
  auto answer = socket_.receive();
  for (; answer && !unanswered_.empty(); answer = socket_.receive()) {
    if (const auto call = unanswered_.front().lock()) call->answer = *answer;
    unanswered_.pop_front();
  }
  if (answer || socket_.error()) {  // An answer without a request is a protocol error.
    status_ = Status::failed;
    socket_ = {};
    return;
  }
  for (; !unsent_.empty() && unanswered_.size() < max_unanswered; unsent_.pop_front()) {
    if (const auto call = unsent_.front().lock()) {
      socket_.send(call->request);
      unanswered_.push_back(call);
    }
  }
}

}  // namespace colligo::control
