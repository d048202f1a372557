// Passes Ethernet frames between two tap devices, each after a fixed delay. It does the job of netem, which not every
// kernel has. It runs until it is killed.
//
// usage: delay_line TAP TAP MICROSECONDS
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <deque>
#include <string>
#include <system_error>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

struct Frame {
  Clock::time_point due;
  int destination;
  std::vector<char> bytes;
};

/// With offloads, the kernel neither cuts TCP's large frames into packets nor computes their checksums.
int open_tap(const std::string& name) {
  ifreq request{};
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
  const int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (tap < 0 || ioctl(tap, TUNSETIFF, &request) < 0 ||
      ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6) < 0) {
    throw std::system_error(errno, std::generic_category(), "cannot open " + name);
  }
  return tap;
}

[[noreturn]] void forward(int first, int second, Clock::duration delay) {
  std::array<pollfd, 2> taps{{{first, POLLIN, 0}, {second, POLLIN, 0}}};
  std::vector<char> buffer(128 << 10);
  std::deque<Frame> frames;
  while (true) {
    for (; !frames.empty() && frames.front().due <= Clock::now(); frames.pop_front()) {
      const Frame& frame = frames.front();
      if (write(frame.destination, frame.bytes.data(), frame.bytes.size()) < 0)
        throw std::system_error(errno, std::generic_category(), "cannot pass on a frame");
    }
    const std::chrono::nanoseconds wait = frames.empty() ? std::chrono::seconds(1) : frames.front().due - Clock::now();
    const timespec limit{0, std::clamp<long>(wait.count(), 0, 999'999'999)};
    ppoll(taps.data(), taps.size(), &limit, nullptr);
    for (const pollfd& tap : taps) {
      const ssize_t length = tap.revents != 0 ? read(tap.fd, buffer.data(), buffer.size()) : 0;
      if (length <= 0) continue;
      frames.push_back({Clock::now() + delay, tap.fd == first ? second : first, {buffer.data(), &buffer[length]}});
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 4) throw std::invalid_argument("usage: delay_line TAP TAP MICROSECONDS");
    prctl(PR_SET_TIMERSLACK, 1);  // By default a timer may be 50 µs late.
    forward(open_tap(argv[1]), open_tap(argv[2]), std::chrono::microseconds(std::stoi(argv[3])));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "delay_line: %s\n", error.what());
    return 1;
  }
}
