// The protocol between the launcher and its agent on each host.
//
// An agent connects to the launcher's bootstrap store and reads the `LaunchSpec` from it. The agent then opens a
// control connection, and one connection for each standard stream that passes through the launcher. Each starts with
// the handshake, whose note is an `AgentHello`. The control connection then carries these messages, one to a line:
//   to the agent:     go FIRST_RANK SIZE MASTER_PORT MASTER_ADDR | signal NUMBER | say TEXT | end STATUS
//                     | replace RANK COUNT | look IS_BROKEN | cull IS_BROKEN
//   to the launcher:  ended RANK PID WAIT_STATUS IS_SECONDARY_FAILURE | failed STATUS TEXT | stop SIGNAL
//                     | stalled IS_STALLED
// `look` calls `Ranks::stalled` on the agent, which replies with `stalled`. `cull` calls `Ranks::kill_stalled`.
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
  // A copy that the user started has its own command, folder, environment and terminals. From these fields it takes
  // only the failure policy.
  Job job{};
  std::string folder{};
  Environment environment{};
  Terminals terminals{};

  /// Derives the job's token from `pass`, the bootstrap store's token, so that it is never sent over the network.
  std::string token(const std::string& pass) const;

  std::string write() const;
  /// Throws InvalidArgument if another version of Colligo wrote `text`.
  static LaunchSpec read(const std::string& text);
};

struct AgentHello {
  static constexpr int line = 3;  ///< The value of `stream` that marks the control connection.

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

/// Makes the kernel end a connection whose other host has been silent for COLLIGO_HOST_TIMEOUT. Do not use it on the
/// writing end of a standard stream: the reader may pause for any time, which would also trigger the timeout.
void keep_alive(const Descriptor& socket);

/// A connection between the launcher and an agent. Each message is a short line of text.
class ControlConnection {
 public:
  ControlConnection() = default;
  explicit ControlConnection(Descriptor socket) : socket_(std::move(socket)) {}

  /// From now on, this process gets SIGIO when data arrives or the connection is lost. It also raises one SIGIO now,
  /// for data that has already arrived.
  void watch();

  /// Sends one message. It reports no error: `receive` detects a lost connection.
  void send(std::string text);
  /// The next message, if one has arrived whole. Does not block.
  std::optional<std::istringstream> receive();
  /// Why the connection was lost, once `receive` has detected that.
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
