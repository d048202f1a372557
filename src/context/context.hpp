#pragma once

#include <colligo/group.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.hpp"
#include "host/door.hpp"
#include "host/roster.hpp"
#include "host/tuning.hpp"

namespace colligo::net {
class Heartbeat;
class Switchboard;
}  // namespace colligo::net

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
  Context(Options options, Seams seams);

  /// The caller's options, with the rank, size, store and timeout filled in.
  const Options& options() const { return options_; }
  const Seams& seams() const { return seams_; }
  const std::shared_ptr<const host::Roster>& roster() const { return roster_; }

  /// This rank's place among the job's ranks on this host, and their number.
  int local_rank() const { return local_rank_; }
  int local_size() const { return local_size_; }

  /// The transport that was asked for, or `automatic`.
  Backend transport() const { return transport_; }
  /// Null for a job on one host, which opens no port.
  const std::shared_ptr<net::Switchboard>& switchboard() const { return switchboard_; }
  const std::shared_ptr<net::Heartbeat>& heartbeat() const { return heartbeat_; }

  struct Request {
    std::uint64_t key;         ///< Equal for the members, and used once.
    std::vector<int> members;  ///< Their ranks in the job, in the group's order.
    std::size_t bytes;
    std::string title;                                  ///< Opens an error's text.
    std::function<void(const host::Segment&)> prepare;  ///< Called on the rank that makes the memory.
    std::function<void()> watch{};                      ///< Called while waiting, to throw if there is no point.
    std::function<bool(int)> deserted{};                ///< Whether that rank of the job, though alive, will not come.
  };

  /// Gives all members on this host the same new memory. The one with the lowest rank in the job makes it and does not
  /// wait for the others, who wait only for that one. The store is not involved, since its host may have finished.
  host::Segment share(const Request& request);

 private:
  void join_hosts(Card card, const std::string& job);
  bool is_local(int rank) const { return identities_[rank].host_number == identities_[*options_.rank].host_number; }
  void hand_out(const Request& request, const host::Parcel& parcel);
  host::Parcel await(const Request& request, int founder);
  void keep_waiting(const Request& request, const Deadline& deadline, int member) const;
  std::string introduce(const Request& request, int member) const;

  Options options_;
  Seams seams_;
  host::Door door_;
  std::string secret_;
  std::vector<host::Identity> identities_;
  int local_rank_ = 0;
  int local_size_ = 0;
  Backend transport_;
  std::shared_ptr<net::Switchboard> switchboard_;
  std::shared_ptr<net::Heartbeat> heartbeat_;
  std::shared_ptr<const host::Roster> roster_;
  std::shared_ptr<const Departure> departure_;
};

}  // namespace colligo::context
