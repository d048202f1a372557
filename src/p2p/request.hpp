#pragma once

#include <colligo/call.hpp>
#include <exception>
#include <memory>
#include <optional>
#include <string>

#include "p2p/device_buffer.hpp"
#include "transport/shm/remote_memory.hpp"
#include "util/intrusive_list.hpp"

namespace colligo::p2p {

class Context;

enum class Operation : std::uint8_t { send, recv, probe };

/// The arguments of a send, recv or probe, once they have been checked.
struct Transfer {
  Operation operation;
  int peer;          ///< May be a wildcard, which a match replaces.
  std::int64_t tag;  ///< Likewise.
  Buffer buffer;     ///< A send only reads it, and a probe has none.
  Duration timeout;
  std::unique_ptr<DeviceBuffer> device;  ///< Null for host memory.
  bool timed_from_posting = false;       ///< Otherwise `timeout` runs only while a thread waits.
  // The rest is as in `MessageOptions`.
  bool synchronous = false;
  bool reserves = false;
  bool lenient = false;
  std::uint32_t ticket = 0;  ///< A match sets it for a probe that reserves.
  Envelope* envelope = nullptr;
  Label label{};

  bool sending() const { return operation == Operation::send; }

  /// What errors call it on rank `self`, as in "recv on 0 from 1 with tag 7".
  std::string subject(int self) const;
};

/// A transfer in progress. Its maker owns it, and keeps it until `complete` has been called.
class Request : public Transfer {
 public:
  explicit Request(Transfer&& transfer) : Transfer(std::move(transfer)), bytes(buffer.size_bytes()) {}
  virtual ~Request() = default;

  enum class Next { nothing, release };  ///< After `nothing` the engine never touches the request again.

  /// Called once, under the engine's lock, when the engine has finished with the buffer.
  virtual Next complete() = 0;
  /// These follow `Next::release`, in this order and with no lock held. Only `release` may block or make calls.
  virtual void start_callbacks() {}
  virtual void release() {}

  /// Who is waiting for the request to end. The defaults describe a blocking call.
  struct Interest {
    unsigned waiters = 1;
    unsigned restarts = 0;  ///< Counts waits that another call's completion ended. Each restarts the timeout.
    bool has_callback = false;
    bool can_cancel = false;  ///< Whether the program holds a `Work` for it.
  };
  virtual Interest interest() const { return {}; }

  Received received() const { return sending() ? Received() : Received{peer, bytes, tag}; }

  /// Its outcome. Before that, what a send will end with if its receiver accepts a `revoke`.
  std::exception_ptr error;

  // The rest is the engine's.
  /// The stages in which a request can be cancelled: a recv that is in the `Matcher`, a send of which nothing has been
  /// written, and one whose RTS has no answer yet.
  enum class Stage : std::uint8_t { other, posted, unsent, announced };

  Context* context = nullptr;
  ListLink<Request> in_queue{this};    ///< The queue for its present stage.
  ListLink<Request> in_pending{this};  ///< Its context's requests that have not ended.
  std::uint64_t serial = 0;            ///< Counts the requests in the order of their posting.
  std::size_t bytes;                   ///< Of the message, once known.
  std::size_t moved = 0;
  std::uint64_t rts = 0;  ///< The number of a send's RTS, or of the one that a recv has matched.
  Stage stage = Stage::other;
  bool on_device = false;  ///< It needs no more packets, and waits only for its `DeviceBuffer`.
  bool proposed = false;   ///< A send's proposal to use a vendor's library awaits its answer.
  std::string invitation;  ///< The receiver's, while a send may still go through such a library.
  shm::Exposure exposure;  ///< Of a send whose receiver may read its buffer.
  std::optional<shm::RemoteBuffer> remote_buffer;  ///< That buffer, for the recv.
  std::uint64_t last_packet = 0;                   ///< The number of a send's last packet to another host.
  std::uint64_t trace_id = 0;                      ///< For `FlightRecorder::end`.
  std::optional<Duration> began;                   ///< When the `RequestMonitor` first saw it. Posting reads no clock.
};

}  // namespace colligo::p2p
