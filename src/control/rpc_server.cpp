#include "control/rpc_server.hpp"

#include <sys/socket.h>

#include <cerrno>

#include "util/descriptor.hpp"
#include "util/process.hpp"
#include "util/wait.hpp"

namespace colligo::control {

RpcServer::RpcServer(const std::string& name, Handlers handlers)
    : handlers_(std::move(handlers)),
      listener_(listen_locally(name)),
      thread_(start_thread("colligo-control", [this] { serve(); })) {}

RpcServer::~RpcServer() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_up();
  thread_.join();
}

void RpcServer::attend(std::shared_ptr<ConnectionManager::AcceptQueue> accept_queue) {
  const std::lock_guard lock(mutex_);
  accept_queue_ = std::move(accept_queue);
  wake_up();
}

void RpcServer::serve() {
  for (;;) {
    event_fd_.clear();
    std::unique_lock lock(mutex_);
    if (stopping_) return;
    const std::shared_ptr<ConnectionManager::AcceptQueue> accept_queue = accept_queue_;
    lock.unlock();

    callers_.remove_if([this](Caller& caller) { return is_done_with(caller); });
    const bool accepting = accept_callers();
    if (accept_queue) {
      for (ConnectionManager::Arrival& arrival : accept_queue->take()) admit(std::move(arrival.socket));
    }

    std::vector<pollfd> watched{{event_fd_.get(), POLLIN, 0},
                                {accepting ? listener_.get() : -1, POLLIN, 0},
                                {accept_queue ? accept_queue->descriptor() : -1, POLLIN, 0}};
    for (const Caller& caller : callers_) watched.push_back(caller.rpc.interest());
    sleep_on(watched, std::min(handlers_.tidy(), accepting ? Duration::max() : tick));
  }
}

/// Accepts pending local connections from this user. Returns false if this process is out of descriptors.
bool RpcServer::accept_callers() {
  for (std::size_t accepted = 0; accepted < max_callers; ++accepted) {
    Socket socket([this] { return accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    if (!socket) return errno == EAGAIN;
    if (is_same_user(socket.get())) admit(std::move(socket));
  }
  return true;
}

void RpcServer::admit(Socket socket) {
  Caller caller{{std::move(socket), max_question}};
  if (is_done_with(caller)) return;
  if (callers_.size() == max_callers) callers_.pop_front();
  callers_.push_back(std::move(caller));
}

bool RpcServer::is_done_with(Caller& caller) const {
  try {
    if (!caller.answered) {
      const auto question = caller.rpc.listen();
      if (!question) return caller.rpc.broken();
      const auto answer = handlers_.answer(*question);
      if (!answer) return true;
      caller.rpc.say(*answer);
      caller.answered = true;
    }
    return caller.rpc.flush() || caller.rpc.broken();
  } catch (const std::exception&) {
    return true;  // Drops the client. Memory or descriptors ran out, and may be available when it retries.
  }
}

}  // namespace colligo::control
