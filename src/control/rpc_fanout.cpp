#include "control/rpc_fanout.hpp"

#include <algorithm>
#include <cerrno>
#include <colligo/error.hpp>

#include "control/endpoint.hpp"
#include "util/wait.hpp"

namespace colligo::control {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_attempts = 32;
constexpr Duration pause_after_failure = 50ms;
/// The time slice of an attempt. If all `max_attempts` are in use and ranks are queued, an older attempt is dropped and
/// its rank requeued. Otherwise an attempt that is losing packets gets a spare attempt on a new connection, because TCP
/// backs off exponentially when it retransmits. The spare is restarted after each slice in which it loses packets too.
constexpr Duration time_slice = 250ms;
/// A requeued rank on another host gets as long as it has had before, up to this. Otherwise no request would ever
/// finish on a host so busy that one takes longer than a slice.
constexpr Duration longest_slice = 2s;

}  // namespace

void RpcFanout::ask(int rank) {
  if (pending_.try_emplace(rank).second) queue_.push_back(rank);
}

void RpcFanout::forget(int rank) {
  pending_.erase(rank);
  attempts_.remove_if([rank](const Attempt& attempt) { return attempt.rank == rank; });
}

std::map<int, Duration> RpcFanout::silences() const {
  std::map<int, Duration> all;
  for (const auto& [rank, pending] : pending_) all.emplace_hint(all.end(), rank, pending.silence(now_));
  return all;
}

/// Returns null on failure. If this process is out of descriptors, also resets `pending.since`, so that the time does
/// not count as the peer's silence.
std::shared_ptr<RpcConnection> RpcFanout::connect(int rank, PendingRequest& pending) const try {
  const std::string rpc_server = directory_.rpc_server(rank);
  if (rpc_server.empty()) return directory_.pool->get(rank);
  // Unix sockets are not pooled: they connect at once, and a check of the peer's user id replaces the handshake.
  Socket socket([&] { return Endpoint::abstract(rpc_server).dial(); });
  if (!socket && lacks_descriptors(last_error())) pending.since.reset();
  return socket && !peer_is_other_user(socket) ? std::make_shared<RpcConnection>(std::move(socket)) : nullptr;
} catch (const Error&) {
  pending.since.reset();
  return nullptr;
}

void RpcFanout::begin(int rank, bool spare) {
  PendingRequest& pending = pending_[rank];
  if (!pending.since) pending.since = now_;
  const std::shared_ptr<RpcConnection> connection = connect(rank, pending);
  attempts_.push_back({rank, now_, spare, connection, connection ? connection->call(request_) : nullptr});
}

void RpcFanout::requeue(int rank, bool behind_many) {
  queue_.push_back(rank);
  if (!behind_many) return;
  PendingRequest& pending = pending_[rank];
  pending = {pending.silence(std::max(now_, pending.retry)), std::nullopt, pending.retry};
}

void RpcFanout::launch() {
  std::vector<int> losing_packets;
  const bool saturated = attempts_.size() >= max_attempts && !queue_.empty();
  attempts_.remove_if([&](const Attempt& attempt) {
    if (now_ - attempt.begun < time_slice) return false;
    if (attempt.spare) return saturated || attempt.connection->is_losing_packets();
    if (!saturated) {
      if (attempt.connection->is_losing_packets()) losing_packets.push_back(attempt.rank);
      return false;
    }
    const bool remote = directory_.rpc_server(attempt.rank).empty();
    if (remote && now_ - attempt.begun < std::min(pending_[attempt.rank].earlier, longest_slice)) return false;
    requeue(attempt.rank, true);
    return true;
  });

  for (std::size_t left = queue_.size(); left > 0 && attempts_.size() < max_attempts; --left, queue_.pop_front()) {
    const auto pending = pending_.find(queue_.front());
    if (pending == pending_.end()) continue;
    pending->second.retry <= now_ ? begin(pending->first, false) : queue_.push_back(pending->first);
  }
  for (const int rank : losing_packets) {
    if (attempts_.size() < max_attempts && std::ranges::count(attempts_, rank, &Attempt::rank) == 1) begin(rank, true);
  }
}

/// Advances `attempt`, and adds its response to `answers` if that is complete. Returns whether the attempt is over.
bool RpcFanout::poll_once(Attempt& attempt, std::vector<Answer>& answers) {
  const auto pending = pending_.find(attempt.rank);
  if (pending == pending_.end()) return true;
  using Status = RpcConnection::Status;
  const Status status = attempt.connection ? attempt.connection->poll(*attempt.call) : Status::failed;
  if (status == Status::pending) return false;
  if (status == Status::answered) {
    if (directory_.rpc_server(attempt.rank).empty()) directory_.pool->keep(attempt.rank, attempt.connection);
    answers.push_back({attempt.rank, std::move(*attempt.call->answer)});
    pending_.erase(pending);
    return true;
  }
  if (status == Status::own_fault) pending->second.since.reset();
  pending->second.retry = now_ + pause_after_failure;
  if (!attempt.spare) requeue(attempt.rank, queue_.size() >= max_attempts);
  return true;
}

std::vector<RpcFanout::Answer> RpcFanout::advance(Duration limit) {
  std::vector<Answer> answers;
  for (const Deadline end(limit > Duration::zero() ? limit + 2us * std::ssize(pending_) : limit);;) {
    const std::size_t before = answers.size();
    now_ = stopwatch_.read();
    launch();
    attempts_.remove_if([&](Attempt& attempt) { return poll_once(attempt, answers); });
    for (std::size_t i = before; i < answers.size(); ++i) forget(answers[i].rank);
    if (pending_.empty() || end.passed()) return answers;
    if (answers.size() > before) continue;

    std::vector<pollfd> watched;
    for (const Attempt& attempt : attempts_) watched.push_back(attempt.connection->interest());
    sleep_on(watched, std::min(end.left(), tick));
  }
}

}  // namespace colligo::control
