#include "control/congestion.hpp"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <chrono>
#include <string>
#include <string_view>

namespace colligo::control {
namespace {

constexpr std::string_view replacement = "reno";

std::string congestion_control(const Descriptor& socket) {
  std::array<char, 32> name{};
  socklen_t length = name.size() - 1;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), &length);
  return name.data();
}

void set_congestion_control(const Descriptor& socket, std::string_view name) {
  setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), name.size());
}

}  // namespace

bool runs_bbr(const Descriptor& socket) { return congestion_control(socket).starts_with("bbr"); }

void replace_bbr(const Descriptor& socket) {
  if (runs_bbr(socket)) set_congestion_control(socket, replacement);
}

void restore_bbr_if_distant(const Descriptor& socket) {
  tcp_info info{};
  socklen_t length = sizeof info;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length);
  if (std::chrono::microseconds(info.tcpi_min_rtt) < std::chrono::milliseconds(5)) return;
  if (congestion_control(socket) != replacement) return;
  const Descriptor fresh(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));  // It has the host's default.
  if (runs_bbr(fresh)) set_congestion_control(socket, congestion_control(fresh));
}

}  // namespace colligo::control
