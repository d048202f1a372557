#include "run/protocol.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cerrno>
#include <colligo/error.hpp>
#include <csignal>
#include <iomanip>
#include <system_error>

#include "control/endpoint.hpp"
#include "util/hmac.hpp"
#include "util/process.hpp"
#include "util/rank_format.hpp"
#include "util/settings.hpp"

namespace colligo::cli {
namespace {

constexpr std::size_t longest_line = 4096;

Duration host_timeout() { return settings::read_seconds(settings::host_timeout, std::chrono::seconds(10)); }

void set_tcp_option(const Descriptor& socket, int name, std::int64_t value) {
  const int option = static_cast<int>(value);
  setsockopt(socket.get(), IPPROTO_TCP, name, &option, sizeof option);
}

/// Serialises values to text or parses them from text, so that one list of fields serves both directions.
class Archive {
 public:
  Archive() = default;
  explicit Archive(const std::string& text) : text_(text), reading_(true) {}

  template <class... Values>
  void operator()(Values&... values) {
    (move(values), ...);
  }
  std::string text() const { return text_.str(); }
  bool sound() const { return !text_.fail(); }

 private:
  void move(std::integral auto& number) { reading_ ? void(text_ >> number) : void(text_ << number << ' '); }
  void move(std::string& word) {
    reading_ ? void(text_ >> std::quoted(word)) : void(text_ << std::quoted(word) << ' ');
  }
  void move(OnFailure& policy) {
    int number = static_cast<int>(policy);
    move(number);
    policy = static_cast<OnFailure>(number);
  }
  void move(Host& host) { (*this)(host.name, host.ranks); }
  void move(TerminalInfo& terminal_info) { (*this)(terminal_info.terminal, terminal_info.rows, terminal_info.columns); }
  void move(std::pair<std::string, std::string>& entry) { (*this)(entry.first, entry.second); }
  void move(Environment& environment) {
    std::vector<std::pair<std::string, std::string>> entries(environment.begin(), environment.end());
    move(entries);
    environment = {entries.begin(), entries.end()};
  }
  template <class Value>
  void move(std::vector<Value>& values) {
    std::size_t count = values.size();
    move(count);
    // Grows `values` one element at a time, so that a corrupt count cannot exhaust memory.
    for (std::size_t i = 0; i < count && sound(); ++i) move(reading_ ? values.emplace_back() : values[i]);
  }

  std::stringstream text_;
  bool reading_ = false;
};

void transfer(Archive& archive, LaunchSpec& spec) {
  std::string written_by(version());
  archive(written_by);
  if (written_by != version()) {
    throw InvalidArgument(fmt::format("host {} has Colligo {}, but the job was started by Colligo {}", host_name(),
                                      version(), written_by));
  }
  Job& job = spec.job;
  archive(spec.run_id, spec.store_port, spec.control_port, spec.folder, spec.environment);
  archive(spec.terminals[1], spec.terminals[2], job.command, job.environment, job.bind, job.cpus, job.tag, job.hosts);
  archive(job.on_failure, job.max_restarts);
}

void transfer(Archive& archive, AgentHello& hello) {
  archive(hello.stream, hello.node, hello.nodes, hello.ranks, hello.master_port, hello.host);
}

template <class Message>
std::string to_text(Message message) {
  Archive archive;
  transfer(archive, message);
  return archive.text();
}

template <class Message>
Message from_text(const std::string& text) {
  Archive archive(text);
  Message message;
  transfer(archive, message);
  if (!archive.sound()) throw Error("a message between the launcher and its agent is malformed");
  return message;
}

}  // namespace

std::string LaunchSpec::token(const std::string& pass) const { return derive_token(pass, "job " + run_id); }
std::string LaunchSpec::write() const { return to_text(*this); }
LaunchSpec LaunchSpec::read(const std::string& text) { return from_text<LaunchSpec>(text); }
std::string AgentHello::write() const { return to_text(*this); }
AgentHello AgentHello::read(const std::string& text) { return from_text<AgentHello>(text); }

void keep_alive(const Descriptor& socket) {
  constexpr int probes = 4;
  const auto pause = std::clamp<std::int64_t>(host_timeout() / std::chrono::seconds(probes + 1), 1, 3600);
  const int on = 1;
  setsockopt(socket.get(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  set_tcp_option(socket, TCP_KEEPIDLE, pause);
  set_tcp_option(socket, TCP_KEEPINTVL, pause);
  // Uses TCP_USER_TIMEOUT and not a count of probes, because no probe is sent while any data is unacknowledged, even
  // the last bytes of the handshake.
  set_tcp_option(socket, TCP_USER_TIMEOUT,
                 std::min<std::int64_t>(host_timeout() / std::chrono::milliseconds(1), INT32_MAX));
}

void ControlConnection::watch() {
  keep_alive(socket_);
  fcntl(socket_.get(), F_SETOWN, getpid());
  fcntl(socket_.get(), F_SETFL, O_NONBLOCK | O_ASYNC);
  kill(getpid(), SIGIO);
}

void ControlConnection::send(std::string text) {
  text.resize(clip(text, longest_line).size());
  std::ranges::replace(text, '\n', ' ');
  text += '\n';
  for (std::string_view rest = text; !rest.empty() && socket_;) {
    const auto count = ::send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      rest.remove_prefix(count);
    } else if (errno != EAGAIN || !control::await(socket_, POLLOUT, Deadline(host_timeout()))) {
      shutdown(socket_.get(), SHUT_WR);
      return;
    }
  }
}

std::optional<std::istringstream> ControlConnection::receive() {
  std::size_t end = 0;
  while ((end = received_.find('\n')) == std::string::npos) {
    if (!socket_) return std::nullopt;
    std::array<char, longest_line> buffer;
    const auto count = recv(socket_.get(), buffer.data(), buffer.size(), 0);
    if (count < 0 && errno == EAGAIN) return std::nullopt;
    if (count > 0 && received_.size() <= longest_line) {
      received_.append(buffer.data(), count);
    } else {
      loss_ = count < 0 && errno != ECONNRESET ? std::generic_category().message(errno) : "it has ended";
      socket_ = {};
    }
  }
  std::istringstream line(received_.substr(0, end));
  received_.erase(0, end + 1);
  return line;
}

}  // namespace colligo::cli
