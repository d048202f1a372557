#include "p2p/request_monitor.hpp"

#include <set>

namespace colligo::p2p {

void RequestMonitor::check(bool blocked) {
  // Look for lost ranks first and for packets second, because what a rank sent before it went still counts.
  // A request that is on its device has a watchdog of its own, and its peer may rightly have left.
  std::set<std::pair<int, bool>> needed;  // The peer, and whether it is needed as a receiver.
  for (const Request& request : pending_) {
    if (!request.on_device) needed.emplace(request.peer, request.sending());
  }
  std::vector<int> others;
  for (int rank = 0; needed.contains({any_source, false}) && rank < comm_state_.size(); ++rank) {
    if (rank != comm_state_.rank()) others.push_back(rank);
  }
  std::set<std::pair<int, bool>> lost = std::move(needed);
  std::erase_if(lost, [&](const std::pair<int, bool>& need) {
    if (need.first != any_source) return !is_lost(need.first, need.second);
    const auto gone = std::ranges::count_if(others, [&](int rank) { return is_lost(rank, false); });
    return others.empty() || gone < std::ssize(others);
  });
  protocol_.progress();

  for (const Request& request : pending_) {
    if (!request.on_device && lost.contains({request.peer, request.sending()}))
      return comm_state_.report(loss_of(request, others));
  }
  look_for_hangs(others, blocked);
}

/// Whether there is no point in waiting for `rank` to receive, or to send.
bool RequestMonitor::is_lost(int rank, bool as_receiver) {
  Connection& connection = protocol_.connection(comm_state_.members()[rank]);
  const bool remote = !connection.is_local();
  const bool send_failed = remote && !connection.send_error().empty();
  const bool gone = comm_state_.gone(rank, as_receiver ? shm::Stage::closing : shm::Stage::left);
  if (!send_failed && !gone) return false;
  if (!remote || comm_state_.cut_off(rank)) return true;
  auto& [due, ping] = drains_[rank];
  // Connecting to a silent host fails a little before the heartbeat does, which alone can say that it is cut off.
  constexpr Duration time_for_heartbeat = 9 * fault::CommState::gossip_delay;
  if (!gone && Clock::now() < due.at() + time_for_heartbeat) return false;
  if (!due.passed() || as_receiver) return due.passed();
  // A rank that has left this group keeps its connection open for its other groups.
  if (!ping) ping = connection.ping();
  return connection.has_arrived(*ping);
}

/// The peer of `request` is lost. For a recv from any source, that is all the `others`.
fault::Failure RequestMonitor::loss_of(const Request& request, const std::vector<int>& others) {
  const std::string subject = request.subject(comm_state_.rank());
  if (request.peer != any_source) {
    if (comm_state_.gone(request.peer)) return comm_state_.lost(subject, {request.peer});
    const Connection& connection = protocol_.connection(comm_state_.members()[request.peer]);
    return comm_state_.connection_failure(subject, request.peer, connection.send_error());
  }
  std::vector<int> dead = others;
  std::erase_if(dead, [&](int rank) { return !comm_state_.died(rank); });
  return comm_state_.lost(subject, dead.empty() ? others : dead);
}

/// Runs a hang detector for the requests that are nearest to their timeouts, at most one for each peer.
void RequestMonitor::look_for_hangs(const std::vector<int>& others, bool blocked) {
  constexpr std::size_t max_hang_detectors = 16;
  const Duration now = stopwatch_.read();
  const auto age = [&](const Request& request) { return now - request.began.value_or(now); };
  const auto time_left = [&](const Request& request) { return request.timeout - age(request); };

  std::map<int, const Request*> most_urgent;
  for (Request& request : pending_) {
    if (request.on_device) continue;
    if (!request.began) request.began = now;
    const Request*& first = most_urgent[request.peer];
    if (first == nullptr || time_left(request) < time_left(*first)) first = &request;
  }
  std::multimap<Duration, const Request*> by_urgency;
  for (const auto& [peer, request] : most_urgent) by_urgency.emplace(time_left(*request), request);

  auto earlier = std::exchange(hang_detectors_, {});
  for (const auto& entry : by_urgency) {
    const Request& request = *entry.second;
    if (hang_detectors_.size() == max_hang_detectors) break;
    if (age(request) < std::min(request.timeout, fault::HangDetector::threshold)) continue;
    hang_detectors_.insert(earlier.extract(request.serial));
    const fault::HangDetector::Config config{comm_state_.rank_map(), fault::Wait::message,
                                             request.subject(comm_state_.rank()), request.timeout};
    fault::HangDetector& detector = hang_detectors_.try_emplace(request.serial, config).first->second;

    const bool any = request.peer == any_source;
    const std::vector<int> missing = !any             ? std::vector{request.peer}
                                     : others.empty() ? std::vector{comm_state_.rank()}
                                                      : others;
    const auto failure = detector.poll_once({age(request), missing, blocked, std::chrono::microseconds(200)});
    if (!failure) continue;
    // A rank that ended without sending may just have finished, so it is blamed only now that nothing has come.
    const bool deaths = any && std::ranges::any_of(others, [this](int rank) { return comm_state_.died(rank); });
    return comm_state_.report(deaths ? loss_of(request, others) : *failure);
  }
}

}  // namespace colligo::p2p
