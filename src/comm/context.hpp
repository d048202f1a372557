#pragma once

#include <colligo/group.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fault/control_service.hpp"
#include "fault/rank_map.hpp"
#include "transport/shm/fd_exchange.hpp"
#include "transport/shm/tuning.hpp"

namespace colligo::journal {
class Timeline;
}

namespace colligo::context {

struct Card;
class Departure;

/// What tests replace.
struct Seams {
  /// Ranks that are threads must share one mapping, or a race detector sees nothing.
  std::function<host::Segment(const Descriptor&)> map = host::map_memory;
  std::optional<host::Tuning> tuning{};
  std::string machine{};  ///< Ranks that give different names take each other for different hosts.
};

/// What all the groups that descend from one `init` share. Thread-safe.
class Context {
 public:
  /// Meets the job's other ranks.
  Context(Options options, Seams seams) : Context(std::move(options), std::move(seams), nullptr) {}

  /// Meets them again, along with the processes that wait to take the places of lost ones.
  std::shared_ptr<Context> reunite() const { return std::shared_ptr<Context>(new Context(options_, seams_, this)); }
  /// The ranks that did so in this meeting.
  const std::vector<int>& newcomers() const { return newcomers_; }

  /// The caller's options, with the rank, size, store and timeout filled in.
  const Options& options() const { return options_; }
  const Seams& seams() const { return seams_; }
  const std::shared_ptr<const host::Job>& job() const { return job_; }
  Office& office() { return *office_; }

  /// This rank's place among the job's ranks on this host, and their number.
  int local_rank() const { return local_rank_; }
  int local_size() const { return local_size_; }

  /// The transport that was asked for, or `automatic`.
  Backend transport() const { return transport_; }

  /// Null unless the user wants a trace.
  const std::shared_ptr<journal::Timeline>& timeline() const { return timeline_; }

  struct Request {
    const host::Party& party;  ///< Its key is used once.
    std::size_t bytes;
    std::function<void(const host::Segment&)> prepare;  ///< Called on the rank that makes the memory.
    std::function<void()> watch{};                      ///< Called while waiting, to throw if there is no point.
    std::function<bool(int)> deserted{};                ///< Whether that rank of the job, though alive, will not come.
  };

  /// Gives all members on this host the same new memory. The one with the lowest rank in the job makes it and does not
  /// wait for the others, who wait only for that one. The store is not involved, since its host may have finished.
  host::Segment share(const Request& request);

 private:
  Context(Options options, Seams seams, const Context* before);

  void enrol(host::Job& job, const std::vector<Card>& cards);
  void join_hosts(host::Job& job, Card card);
  void hand_out(const Request& request, const host::Parcel& parcel);
  host::Parcel await(const Request& request, int founder);
  void keep_waiting(const Request& request, Duration lasted, int member) const;
  std::string headline(const Request& request, const std::string& text) const;

  Options options_;
  Seams seams_;
  Duration meeting_timeout_{};
  std::shared_ptr<host::Door> door_ = std::make_shared<host::Door>();
  std::string token_;
  std::vector<int> newcomers_;
  int local_rank_ = 0;
  int local_size_ = 0;
  Backend transport_;
  std::shared_ptr<journal::Timeline> timeline_;
  std::shared_ptr<const host::Job> job_;  // Null until the job has met.
  std::optional<Office> office_;
  std::shared_ptr<const Departure> departure_;
};

}  // namespace colligo::context
