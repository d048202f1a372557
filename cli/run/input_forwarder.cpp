#include "run/input_forwarder.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <memory>

#include "util/process.hpp"

namespace colligo::cli {
namespace {

using InputBuffer = std::array<std::byte, 64 << 10>;

void wait_until_ready(int fd, short events) {
  pollfd watched{fd, events, 0};
  poll(&watched, 1, -1);
}

/// Writes all of `bytes` with `write`, which returns as the system call does. Returns false if that fails.
template <class Write>
bool write_all(int fd, ConstBytes bytes, Write write) {
  while (!bytes.empty()) {
    wait_until_ready(fd, POLLOUT);
    const ssize_t count = write(bytes);
    if (count < 0 && errno != EAGAIN) return false;
    if (count > 0) bytes = bytes.subspan(count);
  }
  return true;
}

}  // namespace

void send_input(control::Socket socket) {
  start_thread("colligo-input", [socket = std::make_shared<control::Socket>(std::move(socket))] {
    const auto send = [&](ConstBytes bytes) { return socket->send(bytes); };
    for (InputBuffer buffer;;) {
      wait_until_ready(STDIN_FILENO, POLLIN);
      const ssize_t count = read(STDIN_FILENO, buffer.data(), buffer.size());
      if (count < 0 && errno == EAGAIN) continue;
      if (count <= 0 || !write_all(socket->get(), ConstBytes(buffer).first(count), send)) break;
    }
    shutdown(socket->get(), SHUT_WR);
  }).detach();
}

void receive_input(control::Socket socket) {
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "open a pipe");
  dup2(Descriptor(ends[0]).get(), STDIN_FILENO);
  start_thread("colligo-input", [socket = std::make_shared<control::Socket>(std::move(socket)), end = ends[1]] {
    const Descriptor pipe(end);
    const auto write = [&](ConstBytes bytes) { return ::write(pipe.get(), bytes.data(), bytes.size()); };
    for (InputBuffer buffer;;) {
      const ssize_t count = socket->recv(buffer);
      if (count < 0 && errno == EAGAIN) {
        wait_until_ready(socket->get(), POLLIN);
      } else if (count <= 0 || !write_all(pipe.get(), ConstBytes(buffer).first(count), write)) {
        return;
      }
    }
  }).detach();
}

}  // namespace colligo::cli
