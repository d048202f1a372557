#include "run/protocol.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include <colligo/error.hpp>
#include <csignal>

#include "control/endpoint.hpp"
#include "control/tls_stream.hpp"
#include "util/process.hpp"
#include "util/rank_format.hpp"
#include "util/settings.hpp"

namespace colligo::cli {
namespace {

constexpr std::size_t max_text_bytes = 4096;

Duration host_timeout() { return settings::read_seconds(settings::host_timeout, std::chrono::seconds(10)); }

template <class Message>
Message unpack_or_throw(const std::string& text) {
  if (auto message = unpack<Message>(text)) return std::move(*message);
  throw Error("a message between the launcher and its agent is malformed");
}

}  // namespace

// What the serialiser sends of the types that a `LaunchSpec` holds.
template <class T>
requires std::same_as<const T, const Host>
auto fields(T& host) { return std::tie(host.name, host.ranks); }

template <class T>
requires std::same_as<const T, const TerminalInfo>
auto fields(T& info) { return std::tie(info.terminal, info.rows, info.columns); }

std::string LaunchSpec::token(const std::string& bootstrap_token) const {
  return control::derive_token(bootstrap_token, "job " + run_id);
}

std::string LaunchSpec::write() const { return pack(std::pair(std::string(version()), pack(*this))); }

LaunchSpec LaunchSpec::read(const std::string& text) {
  const auto [written_by, spec] = unpack_or_throw<std::pair<std::string, std::string>>(text);
  if (written_by != version()) {
    throw InvalidArgument(fmt::format("host {} has Colligo {}, but the job was started by Colligo {}", host_name(),
                                      version(), written_by));
  }
  return unpack_or_throw<LaunchSpec>(spec);
}

std::string AgentHello::write() const { return pack(*this); }
AgentHello AgentHello::read(const std::string& text) { return unpack_or_throw<AgentHello>(text); }

void keep_alive(const control::Socket& socket) { socket.expect_answers(host_timeout() + control::probe_margin); }

ControlConnection::ControlConnection(control::Socket socket) : socket_(std::move(socket), max_text_bytes + 32) {}

void ControlConnection::watch() {
  keep_alive(socket());
  fcntl(socket().get(), F_SETOWN, getpid());
  fcntl(socket().get(), F_SETFL, O_NONBLOCK | O_ASYNC);
  kill(getpid(), SIGIO);
}

void ControlConnection::send(ControlMessage message) {
  if (!socket()) return;
  message.text.resize(clip(message.text, max_text_bytes).size());
  std::ranges::replace(message.text, '\n', ' ');
  for (socket_.send(pack(message)); !socket_.flush();) {
    if (!control::await(socket(), POLLOUT, Deadline(host_timeout()))) shutdown(socket().get(), SHUT_WR);
  }
}

std::optional<ControlMessage> ControlConnection::receive() {
  auto message = socket() ? socket_.receive<ControlMessage>() : std::nullopt;
  if (const std::error_code error = socket_.error()) {
    loss_ = error == std::errc::connection_reset || error == std::errc::bad_message ? "it has ended" : error.message();
    socket_ = {};
  }
  return message;
}

}  // namespace colligo::cli
