#include "transport/tcp/paths.hpp"

#include <cerrno>
#include <utility>

#include "control/endpoint.hpp"
#include "util/digest.hpp"

namespace colligo::transport {
namespace {

std::uint64_t test_context() { return Digest().add("test of a path").value(); }

}  // namespace

void Paths::attach(int index, SharedConnection& connection) {
  const std::lock_guard lock(mutex_);
  Path& path = paths_.at(index);
  path.recorded = {};
  if (std::exchange(path.connection, &connection) != nullptr || index == 0) return;
  several_ = true;
  connection.with_socket([&](const control::Socket& socket) { probe_when_idle(socket, silence_limit_); });
  static const std::array<std::byte, test_bytes> zeros{};
  path.test = std::make_unique<Test>(Test{connection.open(test_context())});
  connection.recv(path.test->stream, path.test->received, path.test->recv);
  connection.send(path.test->stream, zeros, path.test->send);
}

bool Paths::has(int index) {
  const std::lock_guard lock(mutex_);
  return paths_.at(index).connection != nullptr;
}

/// Further paths are made only for a peer with which long messages are exchanged, since each takes a descriptor.
void Paths::dial_once() {
  if (dialled_ || !dial_ || paths_[0].connection == nullptr) return;
  try {
    control::PathAddresses first;
    paths_[0].connection->with_socket([&](const control::Socket& socket) {
      first = {control::Endpoint::bound_to(socket).host(), {control::Endpoint::peer_of(socket).host()}};
    });
    dialled_ = !first.remote.empty();
    if (dialled_) dial_(first);
  } catch (const Error&) {
    dialled_ = true;  // The connection has ended, or the cards cannot be listed. No call needs a further path.
  }
}

bool Paths::passes_test(Path& path, const TcpState& state) {
  if (!path.test) return true;
  path.connection->progress(path.test->stream, POLLIN | POLLOUT);
  if (path.test->recv.state != Request::State::done || state.acknowledged < test_bytes) return false;
  path.connection->close(test_context());
  path.test.reset();
  return true;
}

/// Reads the state of a path. If it `counts`, tells the balancer what the path has done since the last sample.
std::optional<TcpState> Paths::sample(int index, bool counts) {
  Path& path = paths_[index];
  if (path.connection == nullptr) return std::nullopt;
  std::optional<TcpState> state;
  path.connection->with_socket([&](const control::Socket& socket) { state = tcp_state(socket); });
  if (!state) return std::nullopt;
  const TcpState before = std::exchange(path.recorded, *state);
  if (counts && state->acknowledged >= before.acknowledged && state->busy >= before.busy) {
    balancer_.record(index, static_cast<double>(state->acknowledged - before.acknowledged),
                     std::chrono::duration<double>(state->busy - before.busy).count());
  }
  return state;
}

Stripes Paths::split(std::size_t length, const std::array<std::size_t, max_paths>& unwritten) {
  const std::lock_guard lock(mutex_);
  dial_once();
  if (!several_) return {static_cast<std::uint32_t>(length)};
  Balancer::Backlogs backlogs;
  const bool measured = measuring_.exchange(true, std::memory_order_relaxed);
  backlogs[0] = unwritten[0] + sample(0, measured).value_or(TcpState()).backlog;
  for (int index = 1; index < max_paths; ++index) {
    const std::optional<TcpState> state = sample(index, !paths_[index].test);
    if (state && !state->silence && passes_test(paths_[index], *state))
      backlogs[index] = unwritten[index] + state->backlog;
  }
  return balancer_.split(length, backlogs);
}

void Paths::note_short_send() {
  if (!measuring_.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(mutex_);
  sample(0, measuring_.exchange(false, std::memory_order_relaxed));
}

void Paths::note_long_recv(int index) {
  const std::lock_guard lock(mutex_);
  dial_once();
  // The sender would count a delayed acknowledgement as time that the path has needed.
  if (several_ && paths_[index].connection != nullptr) paths_[index].connection->with_socket(acknowledge_now);
}

void Paths::check(int index) {
  const std::lock_guard lock(mutex_);
  SharedConnection& connection = *paths_.at(index).connection;
  bool broken = true;  // Unless it has a socket: a further path is never connected again.
  connection.with_socket(
      [&](const control::Socket& socket) { broken = tcp_state(socket).value_or(TcpState()).silence > silence_limit_; });
  if (broken) connection.fail(describe_end(ETIMEDOUT), false);
}

}  // namespace colligo::transport
