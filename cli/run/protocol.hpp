// What the launcher and its agent on each host tell each other.
//
// An agent finds the launcher's bootstrap store, a store that holds the orders. It then opens a line, and a connection
// for each standard stream that passes through the launcher. Each of these starts with the handshake, whose note is a
// hello. On the line follow
//   to the agent:     go FIRST_RANK SIZE MASTER_PORT MASTER_ADDR | signal NUMBER | say TEXT | end STATUS
//                     | replace RANK COUNT | look IS_BROKEN | cull IS_BROKEN
//   to the launcher:  ended RANK PID WAIT_STATUS IS_BYSTANDER | failed STATUS TEXT | stop SIGNAL | stalled IS_IT
#pragma once

#include <optional>
#include <sstream>
#include <string>

#include "control/handshake.hpp"
#include "run/io_forwarder.hpp"
#include "run/job.hpp"
#include "util/descriptor.hpp"

namespace colligo::cli {

inline constexpr const char* launch_spec_key = "colligo/orders";

struct LaunchSpec {
  std::string run_id;
  int store_port = 0;
  int control_port = 0;
  // A copy that the user started has the rest of its own, and is not told.
  Job job{};
  std::string folder{};
  Environment environment{};
  Terminals terminals{};

  /// The job's token follows from the bootstrap store's, so that it crosses no network.
  std::string token(const std::string& pass) const;

  std::string write() const;
  /// Throws InvalidArgument if another version wrote them.
  static LaunchSpec read(const std::string& text);
};

struct AgentHello {
  static constexpr int line = 3;  ///< In place of a standard stream's number.

  int stream = line;
  int node = 0;
  int nodes = 0;
  int ranks = 0;
  int master_port = 0;
  std::string host{};

  std::string write() const;
  static AgentHello read(const std::string& text);
};

inline control::HandshakeConfig control_handshake(const std::string& token) { return {"launcher", token}; }

/// Whether that standard stream of a host passes through a connection to the launcher.
inline bool is_carried(int stream, int node, Via via) {
  return via != Via::user && (stream != STDIN_FILENO || (node == 0 && via != Via::fork));
}

/// Has the kernel end a connection whose other host has been silent for COLLIGO_HOST_TIMEOUT. Not for the end that
/// writes a stream, whose reader may pause for as long as it likes.
void keep_alive(const Descriptor& socket);

/// Short lines of text over a socket.
class ControlConnection {
 public:
  ControlConnection() = default;
  explicit ControlConnection(Descriptor socket) : socket_(std::move(socket)) {}

  /// From now on, this process gets SIGIO when something arrives or the other end is lost. It gets one at once.
  void watch();

  /// A lost connection is for `receive` to find.
  void send(std::string text);
  /// The next line, if one has arrived whole.
  std::optional<std::istringstream> receive();
  /// Why the line is dead, once `receive` has found that.
  const std::optional<std::string>& loss() const { return loss_; }

  Descriptor& socket() { return socket_; }

 private:
  Descriptor socket_;
  std::string received_;
  std::optional<std::string> loss_;
};

template <class Value>
Value take(std::istream& words) {
  Value value{};
  words >> value;
  return value;
}

inline std::string take_rest(std::istream& words) {
  std::string rest;
  std::getline(words >> std::ws, rest);
  return rest;
}

}  // namespace colligo::cli
