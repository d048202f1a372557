#pragma once

#include <gmock/gmock.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <colligo/error.hpp>
#include <csignal>
#include <functional>
#include <utility>

#include "control/endpoint.hpp"

namespace colligo::bootstrap {

using namespace std::chrono_literals;

/// For what must succeed, however busy the machine.
inline constexpr Duration ample = 120s;

/// Runs `body` in a child process, whose expectations count as the test's own.
class Process {
 public:
  explicit Process(const std::function<void()>& body) : pid_((std::fflush(nullptr), fork())) {
    if (pid_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    EXPECT_NO_THROW(body());
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  Process(Process&& other) noexcept : pid_(std::exchange(other.pid_, 0)) {}
  ~Process() {
    if (pid_ != 0) join();
  }

  void join() { EXPECT_EQ(reap(), 0); }
  void kill() {
    signal(SIGKILL);
    EXPECT_EQ(reap(), SIGKILL);
  }
  void stop() const {
    signal(SIGSTOP);
    waitpid(pid_, nullptr, WUNTRACED);
  }
  void signal(int number) const { ::kill(pid_, number); }

 private:
  int reap() {
    int status = -1;
    waitpid(std::exchange(pid_, 0), &status, 0);
    return status;
  }

  pid_t pid_;
};

/// A loopback port that the test's servers may bind, and that the kernel gives to nobody else.
struct ReservedPort {
  Descriptor socket = control::Endpoint::resolve("127.0.0.1", 0).front().bind();
  int number = control::Endpoint::bound_to(socket).port();
};

/// A connection that has not begun the handshake.
inline Descriptor connect_to(const control::Endpoint& endpoint) {
  Descriptor socket = endpoint.dial();
  EXPECT_TRUE(control::await(socket, POLLOUT, Deadline(ample)));
  return socket;
}

/// Expects `action` to throw a `Kind` whose message has `text`, and returns its culprits.
template <class Kind>
std::vector<int> expect_error(const std::string& text, const std::function<void()>& action) {
  try {
    action();
    ADD_FAILURE() << "no error about: " << text;
  } catch (const Kind& error) {
    EXPECT_THAT(error.what(), testing::HasSubstr(text));
    return error.culprits();
  }
  return {};
}

}  // namespace colligo::bootstrap
