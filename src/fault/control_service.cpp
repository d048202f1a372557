#include "fault/control_service.hpp"

#include <algorithm>

#include "util/serialize.hpp"

namespace colligo::fault {

ControlService::ControlService(const std::string& fd_exchange, int rank, int size)
    : unmet_{.name = fd_exchange,
             .size = size,
             .met = false,
             .locals = {{rank, getpid(), rpc_server_name(fd_exchange)}}},
      rpc_server_(rpc_server_name(fd_exchange),
                  {std::bind_front(&ControlService::answer, this), [this] { return tidy(); }}) {}

void ControlService::listen(control::ConnectionManager& connections) {
  rpc_server_.accept_from(connections.open(control::rpc_key));
}

void ControlService::serve(const std::shared_ptr<const PeerTable>& job) {
  {
    const std::lock_guard lock(mutex_);
    job_ = job;
  }
  registration_.emplace(*job->registry, StatusRegistry::JobEntry{job, [this] { rpc_server_.wake_up(); }});
}

std::shared_ptr<const PeerTable> ControlService::job() {
  const std::lock_guard lock(mutex_);
  return job_;
}

Duration ControlService::disputed_for(std::uint64_t group) {
  const std::lock_guard lock(mutex_);
  const auto first = agreements_.find({group, 0});
  return first == agreements_.end() ? Duration::zero() : Clock::now() - first->second.since;
}

std::optional<std::string> ControlService::vote(const RpcRequest& question, int job_size) {
  constexpr std::ptrdiff_t max_unjoined = 1024;
  if (!question.paxos_message.decision.fits(job_size)) return std::nullopt;

  const std::lock_guard lock(mutex_);
  const std::pair key(question.group, question.number);
  const auto unjoined = [](const auto& entry) { return !entry.second.acceptor.note; };
  if (!agreements_.contains(key) && std::ranges::count_if(agreements_, unjoined) >= max_unjoined) return std::nullopt;
  Acceptor& acceptor = agreements_[key].acceptor;
  acceptor.hear(question.paxos_message);
  if (acceptor.decided) wakeup_.notify();
  return pack(acceptor.answer_to(question.paxos_message));
}

std::optional<std::string> ControlService::answer(std::string_view bytes) {
  using Topic = RpcRequest::Topic;
  const auto question = unpack<RpcRequest>(bytes);
  const auto own = job();
  if (!question) return std::nullopt;
  if (!own && question->topic == Topic::snapshot) return pack(RankSnapshot());
  if (!own) return question->topic == Topic::job ? std::optional(pack(unmet_)) : std::nullopt;

  switch (question->topic) {
    case Topic::job: {
      const bool widest = own->registry->widest(own) == own;
      return pack(JobSummary{own->name(), own->size(), true, widest ? unmet_.locals : std::vector<LocalRank>()});
    }
    case Topic::status: {
      if (!collector_) collector_.emplace(own);
      const std::optional<JobStatus> result = collector_->advance();
      if (result) collector_.reset();
      return pack(result);
    }
    case Topic::snapshot: return pack(own->registry->show(question->group, question->number, question->asker));
    case Topic::paxos_message: return vote(*question, own->size());
    case Topic::activity: return pack(own->registry->activity(false));
    case Topic::all_activity: return pack(own->registry->activity(true));
    case Topic::deadlock: own->registry->announce(question->deadlock); return "";
  }
  return std::nullopt;
}

Duration ControlService::tidy() {
  if (collector_ && collector_->abandoned()) collector_.reset();
  const auto own = job();
  return std::min<Duration>(own ? own->registry->tidy() : std::chrono::hours(24),
                            collector_ ? std::chrono::seconds(1) : Duration::max());
}

}  // namespace colligo::fault
