// Each program in this folder defines `check`, which libFuzzer calls with one input after another.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

#include "util/descriptor.hpp"

namespace colligo::fuzz {

/// May throw a colligo::Error, which is how a parser refuses. Any other exception is a finding.
void check(std::string_view input);

inline void require(bool condition, const char* claim) {
  if (condition) return;
  std::fprintf(stderr, "it is not true that %s\n", claim);
  std::abort();
}

/// Takes the first byte of `input`, to choose by.
inline unsigned take_byte(std::string_view& input) {
  if (input.empty()) return 0;
  const auto byte = static_cast<unsigned char>(input.front());
  input.remove_prefix(1);
  return byte;
}

/// A connection whose `far` end stands for a peer.
struct Pair {
  Descriptor near;
  Descriptor far;

  Pair() {
    std::array<int, 2> ends{};
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "sockets can be opened");
    near = Descriptor(ends[0]);
    far = Descriptor(ends[1]);
  }

  /// The peer says that, and no more.
  void say_last(std::string_view bytes) const {
    require(send(far.get(), bytes.data(), bytes.size(), 0) == std::ssize(bytes), "an input fits a socket's buffer");
    shutdown(far.get(), SHUT_WR);
  }
};

}  // namespace colligo::fuzz
