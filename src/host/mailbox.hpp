#pragma once

#include <colligo/call.hpp>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "host/link.hpp"
#include "host/ring.hpp"

namespace colligo::host {

/// Moves bytes to or from memory that the host cannot touch. Called on any thread, one at a time; returns when the
/// bytes have moved. Throwing fails the group.
class Copier {
 public:
  virtual ~Copier() = default;
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
};

/// One send or recv.
struct Transfer {
  bool sending = false;
  int peer = any_source;
  std::int64_t tag = 0;
  Buffer buffer;  ///< Only read, when sending.
  Duration timeout{};
  std::unique_ptr<Copier> copier;  ///< Null for host memory.
  /// Called once, with no lock held, when the mailbox has finished with the buffer.
  std::function<void(Received, std::exception_ptr)> on_end;
};

/// Matches and moves one rank's messages. Thread-safe. It has no thread and never waits: someone must call
/// `progress` whenever `bell` rings, and once a `tick`, for as long as it is `busy`.
///
/// A short message travels at once, if the sender has credit. Any other is offered, and travels when a recv has
/// matched it. So a receiver sees every envelope, in order, but holds a bounded amount of payload.
class Mailbox {
 public:
  explicit Mailbox(Link& link);

  Bell& bell() const { return link_.layout().member(link_.rank()).mail; }
  bool busy() const { return sends_ + receives_ > 0; }
  bool receiving() const { return receives_ > 0; }

  void submit(Transfer transfer);

  /// Moves what can be moved now, and returns whether anything did. Fails the group if a transfer is overdue or
  /// needs a rank that is gone.
  bool progress();

  /// Ends the receives that have no message yet, and every later transfer, with `error`.
  void close(const std::exception_ptr& error);

 private:
  struct Pending : Transfer {
    explicit Pending(Transfer transfer)
        : Transfer(std::move(transfer)), deadline(timeout), bytes(buffer.size_bytes()) {}

    Deadline deadline;
    std::size_t bytes;  // The message's, once known.
    std::size_t moved = 0;
    std::uint64_t id = 0;
    std::exception_ptr error;
  };
  using List = std::list<Pending>;  // A transfer is spliced from list to list as it advances.

  struct Envelope {
    int source;
    Frame frame;
    std::vector<std::byte> payload;
  };

  struct Peer {
    Peer(const Layout& layout, int self, int other) : out(layout, self, other), in(layout, other, self) {}

    Ring out;
    Ring in;
    List unsent, offered, granted;  // Sends.
    List matched, filling;          // Receives.
  };

  template <class Action>
  void locked(Action action);
  template <class Visit>
  void for_each_list(Visit visit);
  void end(List& list, List::iterator transfer, std::exception_ptr error = nullptr);

  bool exchange();
  void inspect();
  bool push(Peer& peer);
  void accept(int source, const Frame& frame, const std::byte* payload);
  bool deliver(List& list, List::iterator recv, int source, const Frame& frame, const std::byte* payload);
  void post_recv(List& fresh);
  std::vector<int> awaited(const Pending& transfer) const;

  Link& link_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::unordered_map<std::int64_t, List> posted_;                  // Receives without a message, by tag.
  std::unordered_map<std::int64_t, std::list<Envelope>> arrived_;  // Messages without a recv, by tag.
  std::unordered_map<std::uint64_t, List::iterator> offers_;
  std::uint64_t next_id_ = 0;
  List ended_;
  std::exception_ptr closed_;
  Deadline next_inspection_{tick};
  // Transfers that have not ended. Lowered before the bell rings, on which those who read them wait.
  std::atomic<std::size_t> sends_ = 0;
  std::atomic<std::size_t> receives_ = 0;
};

}  // namespace colligo::host
