// Sends and receives, as the operations that blocking calls, requests and neighbourhood collectives are made of.
#pragma once

#include <colligo/error.hpp>
#include <colligo/group.hpp>
#include <vector>

#include "communicators.hpp"
#include "packing.hpp"
#include "status.hpp"

namespace colligo::mpi {

/// The other end of a message. The arguments have been checked, and the wildcards are Colligo's.
struct Route {
  const Group* group;  ///< Null for MPI_PROC_NULL.
  int peer;
  std::int64_t tag;
};

inline Label label_for(Function function, const Data& data) {
  return {function.name, data.type().label, nullptr, data.type().message_code};
}

/// Waits for a message, and returns nothing if it has been cancelled, which `status` then says. Another thread may do
/// that during the wait.
inline std::optional<Received> wait_unless_cancelled(const Work& work, MPI_Status& status) {
  try {
    return work.received();
  } catch (const Aborted&) {
    if (!work.cancelled()) throw;
    set_cancelled(status, 1);
    return std::nullopt;
  }
}

class Send {
 public:
  /// With `always_copy`, the data may be overwritten once the send has started.
  Send(Function function, Data data, Route route, bool synchronous = false, bool always_copy = false)
      : function_(function), staging_(std::move(data), always_copy), route_(route), synchronous_(synchronous) {}

  void run() const {
    if (route_.group == nullptr) return;
    staging_.load();
    route_.group->send(staging_.buffer(), route_.peer, options(label_for(function_, staging_.data())));
  }

  /// The send may be moved after this.
  void start() {
    if (route_.group == nullptr) return;
    staging_.load();
    work_ = route_.group->send_async(staging_.buffer(), route_.peer, options(label_for(function_, staging_.data())));
  }
  const Work* pending() const { return work_.test() ? nullptr : &work_; }
  void finish(MPI_Status& status) const { wait_unless_cancelled(work_, status); }
  void cancel() const { work_.cancel(); }

 private:
  MessageOptions options(const Label& label) const {
    return {.tag = route_.tag, .synchronous = synchronous_, .lenient = true, .label = &label};
  }

  Function function_;
  Staging staging_;
  Route route_;
  bool synchronous_;
  Work work_;
};

class Receive {
 public:
  /// `ticket` is that of a matched probe. A block of a collective `must_fill` its buffer.
  Receive(Function function, Data data, Route route, std::uint32_t ticket = 0, bool must_fill = false)
      : function_(function), staging_(std::move(data)), route_(route), ticket_(ticket), must_fill_(must_fill) {}

  void run(MPI_Status& status) {
    deliver(route_.group != nullptr
                ? route_.group->recv(staging_.buffer(), route_.peer, options(label_for(function_, staging_.data())))
                : Received(),
            status);
  }

  /// The receive must not be moved after this.
  void start() {
    if (route_.group != nullptr)
      work_ = route_.group->recv_async(staging_.buffer(), route_.peer, options(label_for(function_, staging_.data())));
  }
  const Work* pending() const { return work_.test() ? nullptr : &work_; }
  void finish(MPI_Status& status) const {
    if (const std::optional<Received> received = wait_unless_cancelled(work_, status)) deliver(*received, status);
  }
  void cancel() const { work_.cancel(); }
  bool unpacks_in_finish() const { return staging_.is_copy(); }

 private:
  MessageOptions options(const Label& label) {
    return {.tag = route_.tag, .lenient = true, .ticket = ticket_, .envelope = &envelope_, .label = &label};
  }

  /// Unpacks the message and describes it. Then throws if its type or length is wrong.
  void deliver(const Received& received, MPI_Status& status) const;

  Function function_;
  Staging staging_;
  Route route_;
  std::uint32_t ticket_;
  bool must_fill_;
  Envelope envelope_;
  Work work_;
};

/// Sends and receives that start and finish together. The status is that of the last receive.
struct Exchange {
  [[gnu::noinline]] void start();
  const Work* pending() const;
  [[gnu::noinline]] void finish(MPI_Status& status) const;
  bool unpacks_in_finish() const;

  std::vector<Send> sends;
  std::vector<Receive> receives;
};

}  // namespace colligo::mpi
