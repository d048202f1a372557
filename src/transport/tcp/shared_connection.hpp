#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "control/socket.hpp"
#include "transport/tcp/frames.hpp"
#include "transport/transport.hpp"
#include "util/event_fd.hpp"

namespace colligo::transport {

/// The one TCP connection between two ranks that the collectives of all their groups share. Thread-safe.
///
/// Each group has a *stream* on it, named by the group's context id. A stream is used by one thread at a time, its
/// *owner*. Whichever thread holds the lock moves the frames of all streams, but only the owner completes its requests.
///
/// The socket is read only while some stream waits for input. A payload whose recv is posted goes straight into that
/// buffer. Any other payload blocks the frames behind it, so it is buffered as an *unexpected* message, or dropped if
/// its context is closed.
///
/// Credit bounds that buffering: a stream may start a message only while it is less than `credit_window` ahead of what
/// the peer has matched with recvs. Credit returns in the headers of the stream's own messages. A frame of credit alone
/// is sent only when the peer cannot go on without it, so that the peer is sure to read it. A process that exits with
/// unread input resets the connection, which discards whatever its kernel has yet to send.
///
/// When the socket breaks, so do the streams that it has carried, since they may have lost frames. Later streams get a
/// new socket.
class SharedConnection {
 public:
  struct Header {
    static constexpr std::uint32_t credit_only = UINT32_MAX;

    std::uint64_t context;
    std::uint32_t length;  ///< Of the payload, or `credit_only`.
    std::uint32_t credit;  ///< Bytes that the receiver of this frame may add to its limit.
  };

  /// About as much as the kernel would buffer for a socket of the stream's own.
  static constexpr std::size_t credit_window = 8 << 20;
  /// The credit that a message takes beyond its length, so that empty ones are bounded too.
  static constexpr std::size_t message_overhead = 64;
  /// The most that is buffered for all contexts that this rank has yet to open.
  static constexpr std::size_t max_early_bytes = 64 << 20;

  enum class ContextState : std::uint8_t { unknown, open, closed };

  /// Both functions are called under the connection's lock.
  struct Setup {
    std::function<ContextState(std::uint64_t context)> state_of;
    /// Starts to connect, which ends in `attach` or `fail`. Empty on the rank that waits for the other to connect.
    std::function<void()> dial;
  };

  struct Stream;

  /// What a stream's owner learns from `progress`.
  struct Progress {
    bool moved;    ///< Some of the stream's bytes have moved, on any thread.
    bool pending;  ///< The stream has requests left.
  };

  explicit SharedConnection(Setup setup);
  ~SharedConnection();

  /// Starts to use `socket`. An earlier socket is read to its end, and counts as broken.
  void attach(control::Socket socket);
  /// Breaks all streams, because connecting has failed. With `own_fault`, the cause is in this process, and the
  /// streams' owners throw.
  void fail(const std::string& reason, bool own_fault);

  /// The stream is valid until `close`.
  Stream& open(std::uint64_t context);
  /// Drops the stream of `context`, if it has one. None of its buffers or requests is touched afterwards.
  void close(std::uint64_t context) noexcept;

  /// As in `Transport`. Each returns whether the stream has pending requests.
  bool send(Stream& stream, ConstBytes message, Request& request);
  bool recv(Stream& stream, Bytes buffer, Request& request);

  /// What to poll for the stream. If there is a `sleeper`, it is notified when another thread advances the stream,
  /// until the next call of this method or of `progress`.
  pollfd watch(Stream& stream, const EventFd* sleeper = nullptr);
  /// Moves what can move, given the `events` that polling reported, and completes the stream's requests.
  Progress progress(Stream& stream, int events);

  /// Whether the socket has delivered any of the stream's frames, or anything at all since the last call, and may
  /// deliver more.
  bool hears(Stream& stream);
  /// Whether the kernel holds bytes of the stream that it has not transmitted yet.
  bool has_unsent(const Stream& stream);

  /// Calls `visit` with the socket under the lock, unless there is none.
  template <class Visit>
  void with_socket(Visit visit) {
    const std::lock_guard lock(mutex_);
    if (socket_) visit(socket_);
  }

 private:
  /// A copy of a payload, or of part of one.
  struct Copy {
    Scratch memory;
    Bytes bytes;
  };

  /// The frame that is being written.
  struct Outgoing {
    Stream* stream;  // Null once the stream is closed.
    Header header;
    ConstBytes unwritten;  // Of the payload.
    std::size_t written = 0;
    Copy copy{};  // Holds `unwritten` once the stream is closed.
  };

  /// The frame whose payload is being read.
  struct Incoming {
    Stream* stream;  // Null if the payload is to be dropped.
    std::size_t length;
    std::byte* destination = nullptr;
    std::size_t received = 0;
    bool unexpected = false;  // Whether no recv was posted...
    Copy copy{};              // ...in which case this holds `destination`.
  };

  Stream& stream_of(std::uint64_t context);
  void update(Stream& stream);
  void notify(Stream& stream);
  bool complete_requests(Stream& stream);
  void transfer();
  void drain_and_end(const std::string& reason);
  void end(const std::string& reason);

  void write();
  void start_frame(Stream& stream);
  bool read();
  bool read_header();
  Stream* receiver_of(const Header& header, std::size_t length);
  bool read_payload();
  void match_unexpected(Stream& stream);

  const Setup setup_;
  std::mutex mutex_;  // Guards all below, and every stream.
  control::Socket socket_;
  // Only a sender that runs BBR needs prompt acknowledgements. The peer is assumed to run what this socket runs.
  bool runs_bbr_ = false;
  bool dialling_ = false;
  std::map<std::uint64_t, std::unique_ptr<Stream>> streams_;
  std::size_t early_bytes_ = 0;

  bool writable_ = false;
  std::uint64_t written_ = 0;
  std::deque<Stream*> writers_;  // The streams that have a frame to start. They take turns, one frame each.
  std::optional<Outgoing> outgoing_;

  FrameReader reader_;
  int readers_ = 0;  // The streams that wait for input.
  std::optional<Incoming> incoming_;
  std::string violation_;  // How the peer has broken the protocol, if it has.
};

}  // namespace colligo::transport
