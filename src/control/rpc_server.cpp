#include "control/rpc_server.hpp"

#include <sys/socket.h>

#include <cerrno>

#include "util/descriptor.hpp"
#include "util/process.hpp"
#include "util/wait.hpp"

namespace colligo::net {

Clerk::Clerk(const std::string& name, Duties duties)
    : duties_(std::move(duties)),
      listener_(listen_locally(name)),
      thread_(start_thread("colligo-clerk", [this] { serve(); })) {}

Clerk::~Clerk() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  rouse();
  thread_.join();
}

void Clerk::attend(std::shared_ptr<Switchboard::Desk> desk) {
  const std::lock_guard lock(mutex_);
  desk_ = std::move(desk);
  rouse();
}

void Clerk::serve() {
  for (;;) {
    chime_.hush();
    std::unique_lock lock(mutex_);
    if (stopping_) return;
    const std::shared_ptr<Switchboard::Desk> desk = desk_;
    lock.unlock();

    callers_.remove_if([this](Caller& caller) { return is_done_with(caller); });
    const bool accepting = accept_callers();
    if (desk) {
      for (Switchboard::Arrival& arrival : desk->take()) admit(std::move(arrival.socket));
    }

    std::vector<pollfd> watched{{chime_.get(), POLLIN, 0},
                                {accepting ? listener_.get() : -1, POLLIN, 0},
                                {desk ? desk->descriptor() : -1, POLLIN, 0}};
    for (const Caller& caller : callers_) watched.push_back(caller.errand.interest());
    sleep_on(watched, std::min(duties_.tidy(), accepting ? Duration::max() : tick));
  }
}

/// Returns false if this process is out of descriptors just now.
bool Clerk::accept_callers() {
  for (std::size_t accepted = 0; accepted < max_callers; ++accepted) {
    Socket socket([this] { return accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    if (!socket) return errno == EAGAIN;
    if (is_same_user(socket.get())) admit(std::move(socket));
  }
  return true;
}

void Clerk::admit(Socket socket) {
  Caller caller{{std::move(socket), max_question}};
  if (is_done_with(caller)) return;
  if (callers_.size() == max_callers) callers_.pop_front();
  callers_.push_back(std::move(caller));
}

bool Clerk::is_done_with(Caller& caller) const {
  try {
    if (!caller.answered) {
      const auto question = caller.errand.listen();
      if (!question) return caller.errand.broken();
      const auto answer = duties_.answer(*question);
      if (!answer) return true;
      caller.errand.say(*answer);
      caller.answered = true;
    }
    return caller.errand.flush() || caller.errand.broken();
  } catch (const std::exception&) {
    return true;  // Out of memory or descriptors, which may have passed when the caller tries again.
  }
}

}  // namespace colligo::net
