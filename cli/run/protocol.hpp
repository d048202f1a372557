// The protocol between the launcher and its agent on each host.
//
// An agent connects to the launcher's bootstrap store and reads the `LaunchSpec` from it. The agent then opens a
// control connection, and one connection for each standard stream that passes through the launcher. Each starts with
// the handshake, whose note is an `AgentHello`. The control connection then carries `ControlMessage`s.
#pragma once

#include <optional>
#include <string>

#include "control/framed_socket.hpp"
#include "control/handshake.hpp"
#include "run/io_forwarder.hpp"
#include "run/job.hpp"

namespace colligo::cli {

inline constexpr const char* launch_spec_key = "colligo/launch-spec";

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

  /// Derives the job's token from the bootstrap store's, so that it is never sent over the network.
  std::string token(const std::string& bootstrap_token) const;

  std::string write() const;
  /// Throws InvalidArgument if another version of Colligo wrote `text`.
  static LaunchSpec read(const std::string& text);

  static auto fields(auto& self) {
    auto& job = self.job;
    return std::tie(self.run_id, self.store_port, self.control_port, self.folder, self.environment, self.terminals,
                    job.programs, job.environment, job.bind, job.cpus, job.tag, job.hosts, job.on_failure,
                    job.max_restarts);
  }
};

struct AgentHello {
  static constexpr int control = 3;  ///< The value of `stream` that marks the control connection.

  int stream = control;
  int node = 0;
  int nodes = 0;
  int ranks = 0;
  int master_port = 0;
  std::string host{};

  std::string write() const;
  static AgentHello read(const std::string& text);

  static auto fields(auto& self) {
    return std::tie(self.stream, self.node, self.nodes, self.ranks, self.master_port, self.host);
  }
};

struct ControlMessage {
  /// Each comment lists the `numbers`, and then the `text`.
  enum class Type : std::uint8_t {
    // To the agent.
    start,          ///< First rank, size, MASTER_PORT; MASTER_ADDR.
    signal,         ///< The signal.
    print,          ///< None; a line for the user.
    end,            ///< The job's exit status.
    replace,        ///< The arguments of `Ranks::replace`.
    check_stalled,  ///< The argument of `Ranks::stalled`. The agent replies with `stalled`.
    kill_stalled,   ///< The argument of `Ranks::kill_stalled`.
    // To the launcher.
    rank_exit,     ///< Rank, pid, wait status, whether it is a secondary failure.
    start_failed,  ///< An exit status; the error.
    stop,          ///< The signal that the agent got.
    stalled,       ///< The result of `Ranks::stalled`.
  };

  Type type = Type::start;
  std::array<int, 4> numbers{};
  std::string text{};

  static auto fields(auto& self) { return std::tie(self.type, self.numbers, self.text); }
};

inline control::HandshakeConfig control_handshake(const std::string& token) { return {"launcher", token}; }

/// Whether that standard stream of a host passes through a connection to the launcher.
inline bool is_carried(int stream, int node, Via via) {
  return via != Via::user && (stream != STDIN_FILENO || (node == 0 && via != Via::fork));
}

/// Makes the kernel end a connection whose other host has been silent for COLLIGO_HOST_TIMEOUT. Do not use it on the
/// writing end of a standard stream: the reader may pause for any time, which would also trigger the timeout.
void keep_alive(const control::Socket& socket);

/// A connection between the launcher and an agent.
class ControlConnection {
 public:
  ControlConnection() = default;
  explicit ControlConnection(control::Socket socket);

  /// From now on, this process gets SIGIO when data arrives or the connection is lost. It also raises one SIGIO now,
  /// for data that has already arrived.
  void watch();

  /// Sends one message, with its text cut to one short line. It reports no error: `receive` detects a lost connection.
  void send(ControlMessage message);
  /// The next message, if one has arrived whole. Does not block.
  std::optional<ControlMessage> receive();
  /// Why the connection was lost, once `receive` has detected that.
  const std::optional<std::string>& loss() const { return loss_; }

  const control::Socket& socket() const { return socket_.socket(); }

 private:
  control::FramedSocket socket_;
  std::optional<std::string> loss_;
};

}  // namespace colligo::cli
