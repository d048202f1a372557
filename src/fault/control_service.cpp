#include "fault/control_service.hpp"

#include <algorithm>

#include "util/serialize.hpp"

namespace colligo::context {

Office::Office(const std::string& door, int rank, int size)
    : unmet_{.name = door, .size = size, .met = false, .locals = {{rank, getpid(), host::clerk_name(door)}}},
      clerk_(host::clerk_name(door), {std::bind_front(&Office::answer, this), [this] { return tidy(); }}) {}

void Office::serve(const std::shared_ptr<const host::Job>& job) {
  {
    const std::lock_guard lock(mutex_);
    job_ = job;
  }
  pin_.emplace(*job->board, host::Board::JobEntry{job, [this] { clerk_.rouse(); }});
  if (job->switchboard) clerk_.attend(job->switchboard->open(net::errand_key));
}

std::shared_ptr<const host::Job> Office::job() {
  const std::lock_guard lock(mutex_);
  return job_;
}

Duration Office::disputed_for(std::uint64_t group) {
  const std::lock_guard lock(mutex_);
  const auto first = agreements_.find({group, 0});
  return first == agreements_.end() ? Duration::zero() : Clock::now() - first->second.since;
}

std::optional<std::string> Office::vote(const health::Question& question, int job_size) {
  constexpr std::ptrdiff_t max_unjoined = 1024;
  const health::Verdict& verdict = question.motion.verdict;
  if (std::ssize(verdict.ranks) > job_size || verdict.notes.size() != verdict.ranks.size()) return std::nullopt;

  const std::lock_guard lock(mutex_);
  const std::pair key(question.group, question.number);
  const auto unjoined = [](const auto& entry) { return !entry.second.voter.note; };
  if (!agreements_.contains(key) && std::ranges::count_if(agreements_, unjoined) >= max_unjoined) return std::nullopt;
  health::Voter& voter = agreements_[key].voter;
  voter.hear(question.motion);
  if (voter.decided) bell_.ring();
  return pack(voter.answer_to(question.motion));
}

std::optional<std::string> Office::answer(std::string_view bytes) {
  using Topic = health::Question::Topic;
  const auto question = unpack<health::Question>(bytes);
  const auto own = job();
  if (!question) return std::nullopt;
  if (!own && question->topic == Topic::sighting) return pack(health::Sighting());
  if (!own) return question->topic == Topic::job ? std::optional(pack(unmet_)) : std::nullopt;

  switch (question->topic) {
    case Topic::job: {
      const bool widest = own->board->widest(own) == own;
      return pack(JobSummary{own->name(), own->size(), true, widest ? unmet_.locals : std::vector<LocalRank>()});
    }
    case Topic::status: {
      if (!census_) census_.emplace(own);
      const std::optional<JobStatus> result = census_->advance();
      if (result) census_.reset();
      return pack(result);
    }
    case Topic::sighting: return pack(own->board->show(question->group, question->number, question->asker));
    case Topic::motion: return vote(*question, own->size());
  }
  return std::nullopt;
}

Duration Office::tidy() {
  if (census_ && census_->abandoned()) census_.reset();
  const auto own = job();
  return std::min<Duration>(own ? own->board->tidy() : std::chrono::hours(24),
                            census_ ? std::chrono::seconds(1) : Duration::max());
}

}  // namespace colligo::context
