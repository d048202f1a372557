// `Runtime::share`: one member creates a segment, and passes its descriptor to the others on its host.
#include <fmt/core.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <thread>

#include "bootstrap/secondary_failure.hpp"
#include "comm/runtime.hpp"
#include "fault/hang_detector.hpp"
#include "util/process.hpp"
#include "util/stopwatch.hpp"

namespace colligo::comm {

shm::Segment Runtime::share(const Request& request) {
  const fault::RankMap& rank_map = request.rank_map;
  const auto first = std::ranges::min_element(rank_map.members, {},
                                              [&](int rank) { return std::pair(!rank_map.job->is_local(rank), rank); });
  if (*first != options_.rank) return test_hooks_.map(await(request, rank_map.rank_of(*first)).memory);

  const shm::FdMessage fd_message{rank_map.context_id, shm::create_memory(request.bytes)};
  shm::Segment segment = test_hooks_.map(fd_message.memory);
  request.prepare(segment);
  distribute(request, fd_message);
  return segment;
}

void Runtime::distribute(const Request& request, const shm::FdMessage& fd_message) {
  const fault::RankMap& rank_map = request.rank_map;
  Stopwatch stopwatch;
  for (int member = 0; member < rank_map.size(); ++member) {
    const int in_job = rank_map.members[member];
    if (in_job == options_.rank || !rank_map.job->is_local(in_job)) continue;
    // Retry only while the member is busy, and skip one that has exited. The other members detect that loss together,
    // through the segment that they now share.
    while (shm::FdExchange::deliver(rank_map.job->peer_infos[in_job].fd_exchange, rank_map.job->secret, fd_message) ==
           shm::FdExchange::Answer::busy) {
      keep_waiting(request, stopwatch.read(), member);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

/// Waits for the segment from `founder`, the group rank of the member that creates it.
shm::FdMessage Runtime::await(const Request& request, int founder) {
  const fault::RankMap& rank_map = request.rank_map;
  const int sender = rank_map.members[founder];
  Stopwatch stopwatch;
  std::optional<fault::HangDetector> hang_detector;
  if (job_)
    hang_detector.emplace(fault::HangDetector::Config{
        rank_map, 0, "while forming", request.timeout.value_or(*options_.timeout), [](int) { return true; }, false});
  for (bool gone = false;;) {
    // After the founder has gone, poll once more without waiting: it may have sent the segment before it left.
    const Duration limit = gone || (hang_detector && hang_detector->busy()) ? Duration::zero() : tick;
    if (auto fd_message = fd_exchange_->collect(rank_map.job->secret, rank_map.context_id, limit))
      return std::move(*fd_message);
    if (gone) {
      bootstrap::report_secondary_failure();
      throw PeerLost(headline(request, rank_map.introduce(founder) + " has died or left"), {founder});
    }
    keep_waiting(request, hang_detector ? Duration::zero() : stopwatch.read(), founder);
    if (hang_detector) {
      const auto failure = hang_detector->poll_once({stopwatch.read(), {founder}, true, std::chrono::milliseconds(1)});
      if (failure) std::rethrow_exception(failure->error());
    }
    gone = job_ ? job_->loss(sender).peer_state != transport::PeerState::present
                : !shm::FdExchange::answers(rank_map.job->peer_infos[sender].fd_exchange);
    gone = gone || (request.deserted && request.deserted(sender));
  }
}

void Runtime::keep_waiting(const Request& request, Duration lasted, int member) const {
  if (request.watch) request.watch();
  if (options_.interrupted && !on_library_thread() && options_.interrupted())
    throw Aborted(headline(request, "interrupted"));
  if (const Duration timeout = job_ ? request.timeout.value_or(*options_.timeout) : rendezvous_timeout_;
      lasted >= timeout) {
    throw Timeout(headline(request, fmt::format("timed out after {:g} s waiting for {}{}", seconds(timeout),
                                                request.rank_map.introduce(member),
                                                job_ ? "" : "; do all ranks run as one user, with one COLLIGO_TOKEN?")),
                  {member});
  }
}

std::string Runtime::headline(const Request& request, const std::string& text) const {
  return job_ ? request.rank_map.headline("while forming", text) : "colligo: init: " + text;
}

}  // namespace colligo::comm
