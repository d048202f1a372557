#include "bootstrap/client.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "control/endpoint.hpp"

namespace colligo::bootstrap {
namespace {

/// Makes the calling thread the socket's only reader or writer for a scope: sets `taken` and releases `lock`. On exit
/// it locks again, clears `taken` and wakes the other threads.
class IoGuard {
 public:
  IoGuard(std::unique_lock<std::mutex>& lock, bool& taken, std::condition_variable& changed)
      : lock_(lock), taken_(taken), changed_(changed) {
    taken_ = true;
    lock_.unlock();
  }
  IoGuard(const IoGuard&) = delete;
  IoGuard& operator=(const IoGuard&) = delete;
  ~IoGuard() {
    lock_.lock();
    taken_ = false;
    changed_.notify_all();
  }

 private:
  std::unique_lock<std::mutex>& lock_;
  bool& taken_;
  std::condition_variable& changed_;
};

}  // namespace

Client::~Client() { shutdown(socket_.get(), SHUT_RDWR); }

std::optional<wire::Message> Client::ask(wire::Message request, const Deadline& deadline) {
  const std::uint32_t id = post(std::move(request), deadline);
  auto reply = collect(id, deadline);
  const std::lock_guard lock(mutex_);
  awaited_.erase(id);
  return reply;
}

std::uint32_t Client::post(wire::Message request, const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  if (closed_) throw Closed();
  request.id = next_id_++;
  awaited_[request.id];
  if (changed_.wait_until(lock, deadline.at(), [&] { return !writing_; })) {
    const IoGuard guard(lock, writing_, changed_);
    if (flush(deadline)) {
      wire::append(unsent_, request);
      flush(deadline);
    }
  }
  return request.id;
}

bool Client::flush(const Deadline& deadline) {
  std::string_view rest = unsent_;
  while (!rest.empty()) {
    const auto count = send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      rest.remove_prefix(count);
    } else if (errno != EAGAIN || !control::await(socket_, POLLOUT, deadline)) {
      // Leaves a closed connection for `read` to detect, so that the replies which came before are still delivered.
      break;
    }
  }
  unsent_.erase(0, unsent_.size() - rest.size());
  return unsent_.empty();
}

std::optional<wire::Message> Client::collect(std::uint32_t id, const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  const auto slot = awaited_.find(id);
  for (bool late = false; !slot->second; late = deadline.passed()) {
    if (closed_) throw Closed();
    if (late) return std::nullopt;
    if (reading_) {
      changed_.wait_until(lock, deadline.at());
    } else {
      read(lock, deadline);
    }
  }
  return std::move(awaited_.extract(slot).mapped());
}

void Client::read(std::unique_lock<std::mutex>& lock, const Deadline& deadline) {
  bool ended = false;
  {
    const IoGuard guard(lock, reading_, changed_);
    if (!control::await(socket_, POLLIN, deadline)) return;
    std::array<char, 16 << 10> buffer;
    const auto count = recv(socket_.get(), buffer.data(), buffer.size(), 0);
    ended = count == 0 || (count < 0 && errno != EAGAIN);
    if (count > 0) parser_.feed({buffer.data(), static_cast<std::size_t>(count)});
  }
  closed_ = ended;
  while (auto reply = parser_.next()) {
    if (const auto slot = awaited_.find(reply->id); slot != awaited_.end()) slot->second = std::move(reply);
  }
}

}  // namespace colligo::bootstrap
