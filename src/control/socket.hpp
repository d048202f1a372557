#pragma once

#include <cerrno>
#include <colligo/common.hpp>
#include <functional>
#include <memory>
#include <system_error>
#include <utility>

#include "control/tls_stream.hpp"
#include "util/descriptor.hpp"

namespace colligo::control {

/// The kernel checks a connection's timeout only when it probes, so it may end the connection up to this much later.
inline constexpr Duration probe_margin = std::chrono::milliseconds(1500);

/// Owns a socket, and the TLS stream on it if there is one. A forked child closes its copy at once, so that the
/// connection ends when this process does.
class Socket {
 public:
  Socket() = default;
  /// Calls `open`, while no thread can fork, and owns the descriptor that it returns. Keeps the errno that `open` set.
  explicit Socket(const std::function<Descriptor()>& open);
  explicit Socket(Descriptor fd) : Socket([&] { return std::move(fd); }) {}
  Socket(Socket&&) noexcept = default;
  Socket& operator=(Socket other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(tls_, other.tls_);
    return *this;
  }
  ~Socket();

  /// Encrypts all further traffic with `tls`, whose handshake is done. Null means no encryption.
  void use_tls(std::unique_ptr<TlsStream> tls);

  /// Sends `head` and then `body` without blocking, and returns as `sendmsg` does. The bytes that it counts are in the
  /// kernel, or will be once the last byte of `body` is counted. A short count means that the socket is full.
  ssize_t send(ConstBytes head, ConstBytes body = {});
  /// Whether `send` has encrypted bytes that it has not counted yet. The next call must then start with the same bytes.
  bool must_resend_same_bytes() const { return tls_ && tls_->must_resend_same_bytes(); }

  /// Receives without blocking, and returns as `recv` does; EBADMSG means that the data was altered on its way. After
  /// filling `into` it may hold more input, which no poll reports. So wait for input only after a shorter result.
  ssize_t recv(Bytes into);

  int get() const { return fd_.get(); }
  explicit operator bool() const { return static_cast<bool>(fd_); }
  operator const Descriptor&() const { return fd_; }

  void set(int level, int option, int value) const;

  /// Enables TCP keepalive probes every second. The kernel ends the connection, or the attempt to make it, within
  /// `limit` of the other host's last answer. That host's kernel answers the probes, so a stopped or busy process does
  /// not time out.
  void expect_answers(Duration limit) const;
  /// The time since the other end last acknowledged anything.
  Duration silence() const;
  /// Whether the latest keepalive probe went unanswered.
  bool has_missed_probes() const;
  /// Whether the other host's kernel has yet to acknowledge the SYN, a retransmitted packet or a keepalive probe. A
  /// process that is merely stopped or busy does not cause this, unless its listen queue is full. Always false for a
  /// Unix socket. A TCP socket needs `expect_answers`, or this is also true when it is merely idle.
  bool is_losing_packets() const;
  /// Undoes `expect_answers`, whose timeout would also end a connection on which the receiver is merely slow.
  void extend_timeout() const;

 private:
  Descriptor fd_;
  std::unique_ptr<TlsStream> tls_;
};

/// The limit on each kind of connection that may be dropped, such as a port's unauthenticated clients and the pooled
/// RPC connections. It is a small share of `ulimit -n`.
std::size_t connection_quota();

inline std::error_code last_error() { return {errno, std::generic_category()}; }

inline bool lacks_descriptors(std::error_code error) {
  return error == std::errc::too_many_files_open || error == std::errc::too_many_files_open_in_system;
}

/// Whether a connect failed with no reply from the other host. A refusal, by contrast, shows that the host is up.
inline bool is_silence(std::error_code error) {
  return error == std::errc::timed_out || error == std::errc::host_unreachable;
}

}  // namespace colligo::control
