#pragma once

#include <colligo/call.hpp>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "fault/comm_state.hpp"
#include "fault/hang_detector.hpp"
#include "p2p/device_buffer.hpp"
#include "transport/eager_buffers.hpp"
#include "transport/shm/ring.hpp"
#include "transport/shm/tuning.hpp"

namespace colligo::p2p {

/// One send or recv.
struct Transfer {
  bool sending = false;
  int peer = any_source;
  std::int64_t tag = 0;
  Buffer buffer;  ///< Only read, when sending.
  Duration timeout{};
  std::unique_ptr<DeviceBuffer> device;  ///< Null for host memory.
  /// Called once, with no lock held, when the message engine has finished with the buffer.
  std::function<void(Received, std::exception_ptr)> on_end;
};

/// Matches and moves one rank's messages. Thread-safe. It has no thread and never waits: someone must call
/// `progress` whenever `wakeup` rings, and once a `poll_interval`, for as long as it is `busy`.
///
/// A short message travels at once, if the sender has credit. Any other is offered, and travels when a recv has
/// matched it. So a receiver sees every envelope, in order, but holds a bounded amount of payload.
class MessageEngine {
 public:
  /// `waiters` counts the threads that wait for a transfer.
  MessageEngine(fault::CommState& comm_state, const std::atomic<int>& waiters);

  EventCount& wakeup() const { return comm_state_.layout().member(comm_state_.local_rank(comm_state_.rank())).mail; }
  bool busy() const { return sends_ + receives_ > 0; }
  bool receiving() const { return receives_ > 0; }
  /// Short while a transfer waits for a device, which rings no event count.
  Duration poll_interval() const { return polling_ ? std::chrono::microseconds(50) : tick; }

  void tune(const shm::Tuning& tuning);

  /// The way to members on other hosts. `progress` is also due when the result of `arm` says so.
  void connect(std::unique_ptr<transport::Transport> transport);
  int arm();
  void disconnect();

  void submit(Transfer transfer);

  /// Moves what can be moved now, and returns whether anything did. Fails the group if a transfer is overdue or
  /// needs a rank that is gone.
  bool progress();

  /// Ends the receives that have no message yet, and every later transfer, with `error`.
  void close(const std::exception_ptr& error);

 private:
  struct Pending : Transfer {
    explicit Pending(Transfer transfer) : Transfer(std::move(transfer)), bytes(buffer.size_bytes()) {}

    Duration left(Duration now) const { return timeout - (now - begun); }

    Duration begun{};  // On the message engine's stopwatch.
    std::uint64_t serial = 0;
    std::size_t bytes;  // The message's, once known.
    std::size_t moved = 0;
    std::uint64_t id = 0;
    std::uint64_t last_letter = 0;
    std::string invitation;  // The receiver's, while a send may still go through a vendor's library.
    bool proposed = false;   // A proposal to do so awaits its answer.
    std::exception_ptr error;
  };
  using List = std::list<Pending>;  // A transfer is spliced from list to list as it advances.

  struct Envelope {
    int source;
    shm::Frame frame;
    std::vector<std::byte> payload;
  };

  struct Peer {
    int rank;
    std::optional<shm::Ring> out{}, in{};                     // If it is on this host.
    List unsent{}, offered{}, granted{}, leaving{};           // Sends.
    List matched{}, filling{};                                // Receives.
    std::list<std::pair<shm::Frame, std::string>> control{};  // Proposals and answers that wait for room.
    std::size_t borrowed = 0;                                 // Credit that it has yet to return.
    std::size_t owed = 0;                                     // Credit that it has yet to be given back.
    std::optional<Deadline> last_word{};                      // For what it sent before it went, from another host.
  };

  template <class Action>
  void locked(Action action);
  template <class Visit>
  void for_each_list(Visit visit);
  void end(List& list, List::iterator transfer, std::exception_ptr error = nullptr);

  bool exchange();
  void inspect();
  Peer& peer_of(int rank);
  bool write(Peer& peer, shm::Frame frame, ConstBytes payload, Pending* send = nullptr);
  bool await_device(bool done);
  ConstBytes next_bytes(Pending& send, std::size_t limit);
  bool goes_through_host(Peer& peer, Pending& send);
  bool end_device_transfers();
  void end_recv(List& list, List::iterator recv);
  bool push(Peer& peer);
  bool is_lost(int rank, bool as_receiver);
  fault::Failure loss_of(const Pending& transfer, const std::vector<int>& others);
  void inquire(const std::vector<int>& others);
  void accept(int source, const shm::Frame& frame, const std::byte* payload);
  bool deliver(List& list, List::iterator recv, int source, const shm::Frame& frame, const std::byte* payload);
  void post_recv(List& fresh);

  fault::CommState& comm_state_;
  const std::atomic<int>& waiters_;
  std::mutex mutex_;
  std::size_t credit_;  // The bytes of whole messages that each peer may have here unreceived.
  std::size_t least_claimed_ = SIZE_MAX;
  std::map<int, Peer> peers_;
  std::optional<transport::EagerBuffers> letters_;
  std::unordered_map<std::int64_t, List> posted_;                  // Receives without a message, by tag.
  std::unordered_map<std::int64_t, std::list<Envelope>> arrived_;  // Messages without a recv, by tag.
  std::unordered_map<std::uint64_t, List::iterator> offers_;
  std::uint64_t next_id_ = 0;
  List on_device_;                     // Transfers that need no more frames, and wait only for their `DeviceBuffer`.
  bool awaits_device_ = false;         // Whether the current `exchange` has found a transfer that does so.
  std::atomic<bool> polling_ = false;  // The same of the last one. Set before the event count rings.
  List ended_;
  std::exception_ptr closed_;
  Deadline next_inspection_{tick};
  Stopwatch stopwatch_;
  std::uint64_t submitted_ = 0;
  std::map<std::uint64_t, fault::HangDetector>
      hang_detectors_;  // Into the most urgent transfer with each peer, by its serial.
  // Transfers that have not ended. Lowered before the event count rings, on which those who read them wait.
  std::atomic<std::size_t> sends_ = 0;
  std::atomic<std::size_t> receives_ = 0;
};

}  // namespace colligo::p2p
