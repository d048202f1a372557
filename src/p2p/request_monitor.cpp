#include "p2p/request_monitor.hpp"

#include <fmt/core.h>

#include <set>

namespace colligo::p2p {
namespace {

using namespace std::chrono_literals;

/// Two waits for the same request count as one if the gap between them is this short, as in a loop of `wait(timeout)`.
constexpr Duration longest_pause_in_wait = 100ms;
/// A program may poll a dead rank for this long, as it does to collect that rank's last messages.
constexpr Duration time_to_poll_the_dead = 1s;
constexpr std::size_t max_hang_detectors = 16;

}  // namespace

void RequestMonitor::check() {
  // Look for lost ranks first and for packets second, because what a rank sent before it went still counts.
  // A request that is on its device has a watchdog of its own, and its peer may rightly have left.
  std::set<std::pair<int, bool>> lost;  // The peer, and whether it is needed as a receiver.
  for (const Request& request : context_.pending()) {
    if (!request.on_device) lost.emplace(request.peer, request.sending());
  }
  std::erase_if(lost, [&](const std::pair<int, bool>& need) {
    if (need.first != any_source) return !is_lost(need.first, need.second);
    lost_senders_.clear();  // A broken connection may have been made again.
    for (const int rank : other_ranks()) {
      if (is_lost(rank, false)) lost_senders_.insert(rank);
    }
    return lost_senders_.empty() || std::ssize(lost_senders_) < comm_state_.size() - 1;
  });
  for (const auto& [peer, as_receiver] : lost) {
    if (peer != any_source && !as_receiver) lost_senders_.insert(peer);
  }
  protocol_.progress();

  for (const Request& request : context_.pending()) {
    if (request.on_device || !lost.contains({request.peer, request.sending()}) || is_left_without_source(request))
      continue;
    for (auto& entry : hang_detectors_) {
      if (const auto deadlock = entry.second.announced_deadlock()) return comm_state_.report(*deadlock);
    }
    return comm_state_.report(loss_of(request));
  }
  advance_clocks();
  look_for_hangs();
}

void RequestMonitor::note_empty_probe(const Transfer& probe) {
  const int source = probe.peer;
  if (!next_probe_check_.passed()) return;
  next_probe_check_ = Deadline(tick);
  // A rank that has shut the group down is no error. The program may be polling for messages that are optional.
  const auto is_gone = [this](int rank) { return is_lost(rank, false); };
  const auto has_died = [this](int rank) { return comm_state_.died(rank); };
  const std::vector<int> senders = source == any_source ? other_ranks() : std::vector{source};
  if (!std::ranges::all_of(senders, is_gone) || std::ranges::none_of(senders, has_died)) return;
  if (!probes_of_dead_.try_emplace(source, time_to_poll_the_dead).first->second.passed()) return;
  comm_state_.report(loss_of(probe));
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

/// Whether `request` is a lenient recv that stays posted although all its sources have shut down. A wait for it may
/// still end: through another call in the same `wait_any`, or because another thread cancels it or, for a recv from any
/// source, sends to it. The deadlock detector decides that, since it alone sees all threads and groups.
bool RequestMonitor::is_left_without_source(const Request& request) const {
  if (!request.lenient || request.stage != Request::Stage::posted || lost_senders_.empty()) return false;
  const auto has_left = [this](int rank) {
    return lost_senders_.contains(rank) && comm_state_.gone(rank) && !comm_state_.died(rank);
  };
  if (request.peer == any_source) return std::ranges::all_of(other_ranks(), has_left);
  return request.interest().can_cancel && has_left(request.peer);
}

std::vector<int> RequestMonitor::other_ranks() const {
  std::vector<int> others;
  for (int rank = 0; rank < comm_state_.size(); ++rank) {
    if (rank != comm_state_.rank()) others.push_back(rank);
  }
  return others;
}

/// The ranks of which any one could end `request`. That is this rank only if there is no other.
std::vector<int> RequestMonitor::awaited_ranks(const Request& request) const {
  if (request.peer != any_source) return {request.peer};
  std::vector<int> senders = other_ranks();
  std::erase_if(senders, [this](int rank) { return lost_senders_.contains(rank); });
  if (senders.empty()) senders.push_back(comm_state_.rank());
  return senders;
}

/// The peer of `transfer` is lost. For a recv from any source, names the dead, or else all other ranks.
fault::Failure RequestMonitor::loss_of(const Transfer& transfer) {
  const std::string subject = transfer.subject(comm_state_.rank());
  if (transfer.peer != any_source && !comm_state_.gone(transfer.peer)) {
    const Connection& connection = protocol_.connection(comm_state_.members()[transfer.peer]);
    return comm_state_.connection_failure(subject, transfer.peer, connection.send_error());
  }
  const std::vector<int> peers = transfer.peer == any_source ? other_ranks() : std::vector{transfer.peer};
  std::vector<int> dead = peers;
  std::erase_if(dead, [&](int rank) { return !comm_state_.died(rank); });
  fault::Failure failure = comm_state_.lost(subject, dead.empty() ? peers : dead);
  if (const std::string hint = similar_message(transfer); !hint.empty()) failure.text += "\n  " + hint;
  return failure;
}

/// Names a message that the recv or probe would match but for its tag, or but for its source.
std::string RequestMonitor::similar_message(const Transfer& transfer) {
  if (transfer.sending()) return {};
  std::optional<Received> other = Protocol::peek(context_, transfer.peer, any_tag);
  if (!other) other = Protocol::peek(context_, any_source, transfer.tag);
  return other ? fmt::format("a message from {} with tag {} is waiting", other->source, other->tag) : "";
}

/// What a warning or a deadlock's description adds about `request`.
std::string RequestMonitor::hint_for(const Request& request) {
  std::string message = similar_message(request);
  if (!is_left_without_source(request)) return message;
  const std::string source = request.peer == any_source ? "every other rank" : fmt::format("rank {}", request.peer);
  return fmt::format("{} has left the group{}{}", source, message.empty() ? "" : "; ", message);
}

void RequestMonitor::advance_clocks() {
  now_ = stopwatch_.read();
  for (Request& request : context_.pending()) {
    if (request.on_device) continue;
    if (!request.began) request.began = now_;
    if (!is_awaited(request)) {
      if (request.device && !request.timed_from_posting) request.device->restart_timeout();
      continue;
    }
    const WaitClock fresh{now_, now_, request.interest().restarts};
    WaitClock& clock = wait_clocks_.try_emplace(request.serial, fresh).first->second;
    // The request was not waited for at the checks in between. One long gap only means that this process did not run.
    const bool paused = clock.seen < previous_check_ && now_ - clock.seen > longest_pause_in_wait;
    if (paused || clock.restarts != fresh.restarts) clock = fresh;
    clock.seen = now_;
  }
  previous_check_ = now_;
}

/// The time that counts towards the timeout of `request`.
Duration RequestMonitor::counted(const Request& request) const {
  if (request.timed_from_posting) return now_ - request.began.value_or(now_);
  const auto clock = wait_clocks_.find(request.serial);
  const bool running = clock != wait_clocks_.end() && now_ - clock->second.seen <= longest_pause_in_wait;
  return running ? clock->second.seen - clock->second.began : Duration::zero();
}

Duration RequestMonitor::time_left(const Request& request) const {
  const Duration used = counted(request);
  const bool running = request.timed_from_posting || used > Duration::zero() || is_awaited(request);
  return running ? request.timeout - used : Duration::max();
}

RequestMonitor::Pending RequestMonitor::survey() const {
  Pending pending;
  for (const Request& request : context_.pending()) {
    if (request.on_device) continue;
    if (request.moved > 0) pending.moved[request.peer] += request.moved;
    // Between two waits of a loop, the request stays with those that are waited for.
    const bool awaited = is_awaited(request) || (!request.timed_from_posting && counted(request) > Duration::zero());
    PeerRequests& alike = pending.by_peer[{request.peer, awaited}];
    if (alike.most_urgent == nullptr || time_left(request) < time_left(*alike.most_urgent))
      alike.most_urgent = &request;
    alike.has_callback = alike.has_callback || request.interest().has_callback;
  }
  return pending;
}

/// Runs a hang detector for the requests that are nearest to their timeouts.
void RequestMonitor::look_for_hangs() {
  Pending pending = survey();
  // While an awaited request can still end, a recv without a source is not what holds the wait up.
  const bool awaits_a_peer = std::ranges::any_of(pending.by_peer, [this](const auto& entry) {
    return entry.first.second && !is_left_without_source(*entry.second.most_urgent);
  });
  std::multimap<Duration, std::pair<PeerRequests, bool>> by_urgency;
  for (const auto& [key, alike] : pending.by_peer) {
    if (awaits_a_peer && !alike.most_urgent->timed_from_posting && is_left_without_source(*alike.most_urgent)) continue;
    by_urgency.emplace(time_left(*alike.most_urgent), std::pair(alike, key.second));
  }

  auto earlier = std::exchange(hang_detectors_, {});
  frozen_senders_.clear();
  bool seeking = false;
  for (const auto& entry : by_urgency) {
    const auto& [alike, awaited] = entry.second;
    const Request& request = *alike.most_urgent;
    const Duration age = now_ - *request.began;
    if (hang_detectors_.size() == max_hang_detectors) break;
    if (age < std::min(request.timeout, fault::HangDetector::threshold)) continue;
    hang_detectors_.insert(earlier.extract(request.serial));
    const fault::HangDetector::Config config{comm_state_.rank_map(), fault::Wait::message,
                                             request.subject(comm_state_.rank()), request.timeout};
    fault::HangDetector& detector = hang_detectors_.try_emplace(request.serial, config).first->second;

    const auto failure = detector.poll_once({
        .lasted = age,
        .missing = awaited_ranks(request),
        .attended = awaited,
        .spare = 200us,
        .progress = pending.moved[request.peer],
        .counted = counted(request),
        .has_callback = alike.has_callback,
        .seeks_deadlock = (awaited || alike.has_callback) && !std::exchange(seeking, true),
        .hint = hint_for(request),
    });
    if (request.peer == any_source) frozen_senders_.merge(detector.frozen_ranks());
    if (failure)
      return comm_state_.report(is_left_without_source(request) ? loss_of(request) : blame_lost_senders(*failure));
  }
}

/// A sender that has died may just have finished, and a frozen one may not be needed. So a recv from any source blames
/// them only once it has failed for a timeout or a deadlock.
fault::Failure RequestMonitor::blame_lost_senders(const fault::Failure& failure) {
  const auto has_died = [this](int rank) { return comm_state_.died(rank); };
  for (const Request& request : context_.pending()) {
    if (request.peer != any_source || !(is_awaited(request) || time_left(request) <= 0s)) continue;
    if (std::ranges::any_of(other_ranks(), has_died)) return loss_of(request);
    if (failure.fault != Fault::timeout || frozen_senders_.empty()) continue;
    const std::vector<int> frozen(frozen_senders_.begin(), frozen_senders_.end());
    const std::string text = fmt::format("{} {} frozen or cut off, and no other rank can send",
                                         comm_state_.rank_map().introduce(frozen), frozen.size() == 1 ? "is" : "are");
    return {Fault::unresponsive, frozen, comm_state_.headline(request.subject(comm_state_.rank()), text)};
  }
  return failure;
}

void RequestMonitor::report(fault::ActivityReport& report, std::uint64_t channel) {
  std::map<std::tuple<int, bool, Duration>, const Request*> distinct;  // By peer, `attended` and timeout.
  std::set<int> moving;
  for (const Request& request : context_.pending()) {
    report.digest.add(request.serial).add(request.moved);
    // A device wakes nobody when it is ready, and no packet shows that it is awaited.
    if (request.on_device || (request.device && protocol_.awaits_device())) report.busy = true;
    if (request.moved > 0 || request.on_device) moving.insert(request.peer);
    const bool attended = is_awaited(request);
    if (!attended && !request.interest().has_callback) continue;
    const Duration timeout = attended || request.timed_from_posting ? request.timeout : Duration::max();
    distinct.emplace(std::tuple(request.peer, attended, timeout), &request);
  }

  const fault::RankMap& rank_map = comm_state_.rank_map();
  for (const auto& [key, request] : distinct) {
    const auto [peer, attended, timeout] = key;
    // Only a thread of this rank can end a recv without a source, so that recv waits for this rank.
    const bool without_source = is_left_without_source(*request);
    std::vector<int> ranks = without_source ? std::vector{comm_state_.rank()} : awaited_ranks(*request);
    bool lost_sender = false;
    if (peer == any_source) {
      lost_sender = std::erase_if(ranks, [this](int rank) { return frozen_senders_.contains(rank); }) > 0 ||
                    std::ranges::any_of(lost_senders_, [this](int rank) { return comm_state_.died(rank); });
    }
    const auto clock = wait_clocks_.find(request->serial);
    const Duration began =
        attended && clock != wait_clocks_.end() ? clock->second.began : request->began.value_or(now_);
    fault::Wait wait{rank_map.context_id, rank_map.name, fault::Wait::message,  request->subject(comm_state_.rank()),
                     rank_map.ids(ranks), now_ - began,  moving.contains(peer), hint_for(*request)};
    auto& stalls = without_source ? report.without_source : report.activity.stalls;
    stalls.push_back({std::move(wait), timeout, time_left(*request), attended, channel, lost_sender});
  }
}

}  // namespace colligo::p2p
