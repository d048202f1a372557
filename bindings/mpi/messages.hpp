// Sends and receives, as the operations that blocking calls, requests and neighbourhood collectives are made of.
#pragma once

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

class Send {
 public:
  /// With `always_copy`, the data may be overwritten once the send has started.
  Send(Function function, Data data, Route route, bool synchronous = false, bool always_copy = false)
      : function_(function), staging_(std::move(data), always_copy), route_(route), synchronous_(synchronous) {}

  void run() const {
    if (route_.group == nullptr) return;
    staging_.load();
    route_.group->send(staging_.buffer(), route_.peer, options());
  }

  /// The send may be moved after this.
  void start() {
    if (route_.group == nullptr) return;
    staging_.load();
    work_ = route_.group->send_async(staging_.buffer(), route_.peer, options());
  }
  const Work* pending() const { return work_.test() ? nullptr : &work_; }
  void finish(MPI_Status&) const { work_.wait(); }

 private:
  MessageOptions options() const {
    const Datatype& type = staging_.data().type();
    return {.tag = route_.tag,
            .synchronous = synchronous_,
            .lenient = true,
            .label = {function_.name, type.label, nullptr, type.message_code}};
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
    deliver(route_.group != nullptr ? route_.group->recv(staging_.buffer(), route_.peer, options()) : Received(),
            status);
  }

  /// The receive must not be moved after this.
  void start() {
    is_cancelled_ = false;
    if (route_.group != nullptr) work_ = route_.group->recv_async(staging_.buffer(), route_.peer, options());
  }
  const Work* pending() const { return work_.test() ? nullptr : &work_; }
  void finish(MPI_Status& status) const {
    is_cancelled_ ? set_cancelled(status, 1) : deliver(work_.received(), status);
  }
  void cancel() { is_cancelled_ = is_cancelled_ || work_.cancel(); }
  bool delivers_late() const { return staging_.is_copy(); }

 private:
  MessageOptions options() {
    return {.tag = route_.tag,
            .ticket = ticket_,
            .envelope = &envelope_,
            .lenient = true,
            .label = {function_.name, staging_.data().type().label}};
  }

  /// Unpacks the message and describes it. Then throws if its type or length is wrong.
  void deliver(const Received& received, MPI_Status& status) const;

  Function function_;
  Staging staging_;
  Route route_;
  std::uint32_t ticket_;
  bool must_fill_;
  bool is_cancelled_ = false;
  Envelope envelope_;
  Work work_;
};

/// Sends and receives that start and finish together. The status is that of the last receive.
struct Exchange {
  void start();
  const Work* pending() const;
  void finish(MPI_Status& status) const;
  bool delivers_late() const;

  std::vector<Send> sends;
  std::vector<Receive> receives;
};

}  // namespace colligo::mpi
