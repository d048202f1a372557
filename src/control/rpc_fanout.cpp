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
constexpr std::size_t max_answer = 64 << 20;
constexpr Duration pause_after_failure = 50ms;
/// The time slice of an attempt. If all `max_attempts` are in use and ranks are queued, an older attempt is dropped and
/// its rank requeued. Otherwise a slow attempt to another host gets a spare attempt beside it. The spare is restarted
/// after each slice, because TCP backs off exponentially when it retransmits a lost packet.
constexpr Duration time_slice = 250ms;
/// A requeued rank on another host gets as long as it has had before, up to this. Otherwise no handshake would ever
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

void RpcFanout::open(Attempt& attempt, Socket socket) const {
  attempt.accept_queue.reset();
  attempt.connection = {std::move(socket), max_answer};
  if (attempt.connection.socket()) attempt.connection.send(request_);
}

void RpcFanout::begin(int rank, bool spare) {
  PendingRequest& pending = pending_[rank];
  if (!pending.since) pending.since = now_;
  Attempt& attempt = attempts_.emplace_back(Attempt{.rank = rank, .begun = now_, .spare = spare});
  // If this process is out of descriptors, resets `pending.since`, so that the time does not count as the peer's
  // silence.
  try {
    if (const std::string rpc_server = directory_.rpc_server(rank); !rpc_server.empty()) {
      // A Unix socket connects at once, and its user id stands in for the handshake.
      Socket socket([&] { return Endpoint::abstract(rpc_server).dial(); });
      if (!socket && lacks_descriptors(last_error())) pending.since.reset();
      if (socket && !peer_is_other_user(socket)) open(attempt, std::move(socket));
    } else {
      attempt.accept_queue = std::make_shared<ConnectionManager::AcceptQueue>();
      directory_.connections->dial(rank, rpc_key, attempt.accept_queue, false);
    }
  } catch (const Error&) {
    pending.since.reset();
  }
}

void RpcFanout::requeue(int rank, bool behind_many) {
  queue_.push_back(rank);
  if (!behind_many) return;
  PendingRequest& pending = pending_[rank];
  pending = {pending.silence(std::max(now_, pending.retry)), std::nullopt, pending.retry};
}

void RpcFanout::launch() {
  std::vector<int> slow;
  const bool saturated = attempts_.size() >= max_attempts && !queue_.empty();
  attempts_.remove_if([&](const Attempt& attempt) {
    if (now_ - attempt.begun < time_slice) return false;
    if (attempt.spare) return true;
    const bool remote = directory_.rpc_server(attempt.rank).empty();
    if (!saturated) {
      if (remote) slow.push_back(attempt.rank);
      return false;
    }
    if (remote && now_ - attempt.begun < std::min(pending_[attempt.rank].earlier, longest_slice)) return false;
    requeue(attempt.rank, true);
    return true;
  });

  for (std::size_t left = queue_.size(); left > 0 && attempts_.size() < max_attempts; --left, queue_.pop_front()) {
    const auto pending = pending_.find(queue_.front());
    if (pending == pending_.end()) continue;
    pending->second.retry <= now_ ? begin(pending->first, false) : queue_.push_back(pending->first);
  }
  for (const int rank : slow) {
    if (attempts_.size() < max_attempts && std::ranges::count(attempts_, rank, &Attempt::rank) == 1) begin(rank, true);
  }
}

/// Advances `attempt`, and adds its response to `answers` if that is complete. Returns whether the attempt is over.
bool RpcFanout::poll_once(Attempt& attempt, std::vector<Answer>& answers) {
  const auto pending = pending_.find(attempt.rank);
  if (pending == pending_.end()) return true;
  if (attempt.accept_queue) {
    std::vector<ConnectionManager::Arrival> arrivals = attempt.accept_queue->take();
    if (arrivals.empty()) return false;
    if (arrivals.front().own_fault) pending->second.since.reset();
    open(attempt, std::move(arrivals.front().socket));
  }
  if (FramedSocket& connection = attempt.connection; connection.socket()) {
    connection.flush();
    if (const auto answer = connection.receive()) {
      answers.push_back({attempt.rank, std::string(*answer)});
      pending_.erase(pending);
      return true;
    }
    if (!connection.error()) return false;
  }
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
    for (const Attempt& attempt : attempts_) {
      watched.push_back(attempt.accept_queue ? pollfd{attempt.accept_queue->descriptor(), POLLIN, 0}
                                             : attempt.connection.interest());
    }
    sleep_on(watched, std::min(end.left(), tick));
  }
}

}  // namespace colligo::control
