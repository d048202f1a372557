#pragma once

#include <colligo/group.hpp>
#include <map>
#include <memory>
#include <mutex>

#include "context/context.hpp"
#include "device/routes.hpp"
#include "group/courier.hpp"
#include "group/queue.hpp"
#include "host/collectives.hpp"

namespace colligo::group {

/// `colligo::init`, with the parts that tests replace.
Group init(const Options& options, context::Seams seams);

/// What a `Group` refers to. Thread-safe.
class State {
 public:
  struct Charter {
    std::shared_ptr<context::Context> context;
    std::string name;
    std::uint64_t key;         ///< Equal on all members, and different for each of the job's groups.
    std::vector<int> members;  ///< Their ranks in the job.
    const host::Link* parent = nullptr;

    /// A member who found the parent failed will not come.
    std::exception_ptr parent_error() const { return parent != nullptr ? parent->error() : nullptr; }
  };

  /// Waits for all members, and returns the first handle.
  static Group form(const Charter& charter);

  const context::Context& context() const { return *context_; }
  const host::Link& link() const { return *link_; }
  bool forked() const { return origin_.forked(); }

  void run(const Call& call);
  Work start(Call call);
  Work transfer(bool sending, Buffer data, int peer, MessageOptions options, bool blocking);
  Group subgroup(const std::vector<int>& ranks);
  void abort(const std::string& reason);
  std::exception_ptr error() const;
  void shutdown();

 private:
  State(const Charter& charter, host::Link::Setup setup);

  void meet(const Charter& charter);
  void check_origin() const;
  std::shared_ptr<device::Ticket> admit(Call& call) const;
  void perform(const Call& call, device::Ticket* ticket);
  void run(const Call& call, device::Ticket* ticket);
  template <class Wait>
  void see_through(Completion& completion, Wait wait);

  Origin origin_;
  std::shared_ptr<context::Context> context_;
  std::uint64_t key_;
  std::shared_ptr<host::Link> link_;
  host::Collectives collectives_;
  device::Routes routes_;
  // Shared with their threads, because the last handle may be released on one of those.
  std::shared_ptr<Queue> queue_;
  std::shared_ptr<Courier> courier_;
  std::shared_ptr<Callbacks> callbacks_;

  std::mutex mutex_;
  std::map<std::uint64_t, std::uint64_t> subgroups_;  // How often each set of members has been asked for.
  bool shut_down_ = false;
};

}  // namespace colligo::group
