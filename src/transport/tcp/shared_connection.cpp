#include "transport/tcp/shared_connection.hpp"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <cerrno>
#include <utility>

#include "control/congestion.hpp"
#include "transport/tcp/tcp_state.hpp"
#include "util/deadline.hpp"

namespace colligo::transport {

struct SharedConnection::Stream {
  struct Send {
    ConstBytes message;
    Request* request;
  };
  struct Recv {
    Bytes buffer;  // Cut to the message's length when it is matched.
    Request* request;
  };

  explicit Stream(std::uint64_t id) : context(id) {}

  bool has_unstarted_send() const { return sends_started < sends.size(); }
  bool has_unmatched_recv() const { return recvs_matched < recvs.size(); }
  bool can_send() const { return has_unstarted_send() && sent < send_limit; }
  /// Whether a recv waits for a message that the peer has no credit for.
  bool owes_credit() const { return has_unmatched_recv() && matched >= granted; }

  /// Assigns the next message to the first unmatched recv. Fails the stream instead if the message is too long for it.
  Recv* match(std::size_t length) {
    Recv& recv = recvs[recvs_matched];
    if (length > recv.buffer.size()) {
      failure = "has sent a message that is too long";
      unexpected.clear();
      return nullptr;
    }
    ++recvs_matched;
    matched += length + message_overhead;
    recv.buffer = recv.buffer.first(length);
    return &recv;
  }

  /// Whether to acknowledge at once a message that has just arrived. The kernel may delay the acknowledgement of its
  /// last packet. The sender's congestion control then counts the pause before the next message as time in transit, and
  /// BBR slows down severalfold. Messages that follow each other closely do not need it, and do not pay for it.
  bool hastens_acknowledgement(std::size_t length) {
    if (length < (4 << 10) || !next_acknowledgement.passed()) return false;
    next_acknowledgement = Deadline(std::chrono::milliseconds(1));
    return true;
  }

  const std::uint64_t context;
  bool opened = false;          // False while only the peer has used the stream.
  std::size_t early_bytes = 0;  // Its share of `early_bytes_`.
  std::string failure;          // Why no more frames move. Messages that have arrived are still delivered.
  bool own_fault = false;

  // Each count is of requests at the front of its queue. They stay there until the owner completes them.
  std::deque<Send> sends;
  std::size_t sends_started = 0, sends_done = 0;
  std::deque<Recv> recvs;
  std::size_t recvs_matched = 0, recvs_done = 0;
  std::deque<Copy> unexpected;

  // Credit, in bytes since the stream began. `granted` becomes the peer's `send_limit`.
  std::uint64_t sent = 0, send_limit = credit_window;
  std::uint64_t arrived = 0, matched = 0, granted = credit_window;

  bool is_writer = false;  // Whether it is in `writers_`.
  bool is_reader = false;  // Whether it is counted in `readers_`.
  bool moved = false;
  const EventFd* sleeper = nullptr;
  std::uint64_t written_until = 0;  // `written_` at the end of its last frame.
  std::uint64_t heard_until = 0;    // The reader's total at the last `hears`.
  Deadline next_acknowledgement{Duration::zero()};
};

SharedConnection::SharedConnection(Setup setup) : setup_(std::move(setup)) {}

SharedConnection::~SharedConnection() = default;

void SharedConnection::attach(control::Socket socket) {
  const std::lock_guard lock(mutex_);
  if (socket_) drain_and_end(describe_end(0));
  socket_ = std::move(socket);
  runs_bbr_ = control::runs_bbr(socket_);
  dialling_ = false;
  writable_ = true;
  for (const auto& entry : streams_) notify(*entry.second);
}

void SharedConnection::fail(const std::string& reason, bool own_fault) {
  const std::lock_guard lock(mutex_);
  dialling_ = false;
  for (const auto& [context, stream] : streams_) {
    if (stream->failure.empty()) stream->own_fault = own_fault;
  }
  end(reason);
}

SharedConnection::Stream& SharedConnection::stream_of(std::uint64_t context) {
  auto entry = streams_.find(context);
  if (entry == streams_.end()) entry = streams_.emplace(context, std::make_unique<Stream>(context)).first;
  return *entry->second;
}

SharedConnection::Stream& SharedConnection::open(std::uint64_t context) {
  const std::lock_guard lock(mutex_);
  // Check whether the socket broke while it was idle. The new stream then gets a new one, unless the old one holds
  // frames for it.
  if (pollfd ended{socket_.get(), POLLRDHUP, 0}; socket_ && poll(&ended, 1, 0) > 0) drain_and_end(describe_end(0));
  Stream& stream = stream_of(context);
  stream.opened = true;
  early_bytes_ -= std::exchange(stream.early_bytes, 0);
  if (!socket_ && stream.failure.empty() && setup_.dial && !dialling_) {
    setup_.dial();
    dialling_ = true;
  }
  return stream;
}

void SharedConnection::close(std::uint64_t context) noexcept {
  const std::lock_guard lock(mutex_);
  const auto entry = streams_.extract(context);
  if (!entry) return;
  Stream* const stream = entry.mapped().get();
  early_bytes_ -= stream->early_bytes;
  if (stream->is_reader) --readers_;
  if (stream->is_writer) std::erase(writers_, stream);
  if (incoming_ && incoming_->stream == stream) incoming_->stream = nullptr;
  if (!outgoing_ || outgoing_->stream != stream) return;
  if (outgoing_->written == 0 && !socket_.must_resend_same_bytes()) return outgoing_.reset();

  // Copy the rest of the frame and finish sending it, because other streams' frames follow it. Padding it out would be
  // wrong: the peer may not know of the failure yet, and would complete its call with wrong data.
  try {
    Copy& copy = outgoing_->copy;
    copy.bytes = copy.memory.take(outgoing_->unwritten.size());
    put(copy.bytes.data(), outgoing_->unwritten);
    outgoing_->unwritten = copy.bytes;
    outgoing_->stream = nullptr;
  } catch (const std::bad_alloc&) {
    end("out of memory");
  }
}

bool SharedConnection::send(Stream& stream, ConstBytes message, Request& request) {
  const std::lock_guard lock(mutex_);
  stream.sends.push_back({message, &request});
  update(stream);
  transfer();
  return complete_requests(stream);
}

bool SharedConnection::recv(Stream& stream, Bytes buffer, Request& request) {
  const std::lock_guard lock(mutex_);
  stream.recvs.push_back({buffer, &request});
  match_unexpected(stream);
  update(stream);
  transfer();
  return complete_requests(stream);
}

pollfd SharedConnection::watch(Stream& stream, const EventFd* sleeper) {
  const std::lock_guard lock(mutex_);
  stream.sleeper = sleeper;
  if (stream.moved) notify(stream);
  const bool writes = stream.is_writer || (outgoing_ && outgoing_->stream == &stream);
  const int events = (stream.is_reader ? POLLIN : 0) | (writes ? POLLOUT : 0);
  return {events != 0 ? socket_.get() : -1, static_cast<short>(events), 0};
}

SharedConnection::Progress SharedConnection::progress(Stream& stream, int events) {
  const std::lock_guard lock(mutex_);
  stream.sleeper = nullptr;
  // Another thread may have used the socket since the poll, or replaced it. A stale event costs one system call.
  if (events != 0 && socket_) {
    if ((events & ~POLLOUT) != 0) reader_.mark_readable(false);
    if ((events & ~POLLIN) != 0) writable_ = true;
    transfer();
  }
  const bool pending = complete_requests(stream);
  return {std::exchange(stream.moved, false), pending};
}

bool SharedConnection::hears(Stream& stream) {
  const std::lock_guard lock(mutex_);
  const bool active = std::exchange(stream.heard_until, reader_.total()) != reader_.total();
  return stream.moved || (stream.failure.empty() && (stream.arrived > 0 || active));
}

bool SharedConnection::has_unsent(const Stream& stream) {
  const std::lock_guard lock(mutex_);
  int unsent = 0;
  if (stream.written_until == 0 || !stream.failure.empty() || ioctl(socket_.get(), SIOCOUTQNSD, &unsent) < 0)
    return false;
  // `unsent` includes TLS's overhead, so this may err towards true.
  return std::cmp_greater(unsent, written_ - stream.written_until);
}

/// Brings `writers_` and `readers_` up to date after a change to `stream`.
void SharedConnection::update(Stream& stream) {
  const bool healthy = stream.failure.empty();
  const bool writes = healthy && (stream.can_send() || stream.owes_credit());
  if (writes && !stream.is_writer) writers_.push_back(&stream);
  if (!writes && stream.is_writer) std::erase(writers_, &stream);
  stream.is_writer = writes;

  const bool needs_credit = stream.has_unstarted_send() && !stream.can_send();
  const bool reads = healthy && (stream.recvs_done < stream.recvs.size() || needs_credit);
  readers_ += static_cast<int>(reads) - static_cast<int>(std::exchange(stream.is_reader, reads));
}

/// Records that `stream` has advanced, and wakes its owner.
void SharedConnection::notify(Stream& stream) {
  stream.moved = true;
  if (stream.sleeper != nullptr) std::exchange(stream.sleeper, nullptr)->notify();
}

/// Called by the owner alone. Returns whether any request is left.
bool SharedConnection::complete_requests(Stream& stream) {
  if (stream.own_fault) throw Error(stream.failure);
  for (; stream.sends_done > 0; --stream.sends_done, --stream.sends_started) {
    stream.sends.front().request->state = Request::State::done;
    stream.sends.pop_front();
  }
  for (; stream.recvs_done > 0; --stream.recvs_done, --stream.recvs_matched) {
    *stream.recvs.front().request = {Request::State::done, stream.recvs.front().buffer.size(), {}};
    stream.recvs.pop_front();
  }
  if (stream.failure.empty()) return !stream.sends.empty() || !stream.recvs.empty();

  const Request broken{Request::State::broken, 0, stream.failure};
  for (const Stream::Recv& recv : std::exchange(stream.recvs, {})) *recv.request = broken;
  stream.recvs_matched = 0;
  // A stream that has failed alone may be in the middle of a frame, which still reads its first send's buffer.
  if (outgoing_ && outgoing_->stream == &stream) return !stream.sends.empty();
  for (const Stream::Send& send : std::exchange(stream.sends, {})) *send.request = broken;
  stream.sends_started = 0;
  return false;
}

/// Writes and reads until neither can go on. It writes after each step of reading, so that credit freed by a matched
/// header goes out while the payload is still being read.
void SharedConnection::transfer() {
  if (!socket_) return;
  do {
    write();
  } while (socket_ && readers_ > 0 && read());
  if (!violation_.empty()) return end(std::exchange(violation_, {}));
  // With no stream waiting, whole frames may be left in the reader. They are delivered before the end is reported.
  if (reader_.end() && readers_ > 0) end(describe_end(*reader_.end()));
}

/// Takes in every frame that has arrived, and then calls `end`.
void SharedConnection::drain_and_end(const std::string& reason) {
  reader_.mark_readable(true);
  while (read()) {
  }
  end(violation_.empty() ? reason : std::exchange(violation_, {}));
}

/// Closes the socket, and fails all streams.
void SharedConnection::end(const std::string& reason) {
  socket_ = {};
  outgoing_.reset();
  incoming_.reset();
  reader_ = {};
  for (const auto& [context, stream] : streams_) {
    if (stream->failure.empty()) stream->failure = reason;
    update(*stream);
    notify(*stream);
  }
}

/// Writes frames until the socket is full or none is left.
void SharedConnection::write() {
  while (writable_ && (outgoing_ || !writers_.empty())) {
    if (!outgoing_) start_frame(*writers_.front());
    Outgoing& frame = *outgoing_;
    const bool has_message = frame.header.length != Header::credit_only;
    const std::size_t length = has_message ? frame.header.length : 0;
    const std::size_t offset = payload_offset(sizeof(Header), length);
    const ssize_t count = write_frame(socket_, header_bytes(frame.header), offset, frame.written, frame.unwritten);
    if (count < 0) {
      writable_ = false;
      if (errno != EAGAIN) drain_and_end(describe_end(errno));
      break;
    }
    written_ += count;
    frame.written += count;
    frame.unwritten = frame.unwritten.last(std::min(length, offset + length - frame.written));
    if (frame.stream != nullptr) notify(*frame.stream);
    if (frame.written < offset + length) {
      writable_ = false;
      break;
    }
    if (frame.stream != nullptr && has_message) {
      ++frame.stream->sends_done;
      frame.stream->written_until = written_;
    }
    outgoing_.reset();
  }
}

/// Makes the next frame of `stream`, which is first in `writers_`, the outgoing one.
void SharedConnection::start_frame(Stream& stream) {
  writers_.pop_front();
  stream.is_writer = false;
  const auto credit = static_cast<std::uint32_t>(stream.matched + credit_window - stream.granted);
  stream.granted += credit;
  Outgoing& frame = outgoing_.emplace(Outgoing{&stream, {stream.context, Header::credit_only, credit}, {}});
  if (stream.can_send()) {
    frame.unwritten = stream.sends[stream.sends_started++].message;
    frame.header.length = static_cast<std::uint32_t>(frame.unwritten.size());
    stream.sent += frame.unwritten.size() + message_overhead;
  }
  update(stream);
  notify(stream);
}

/// Takes one step in reading a frame. Returns whether it made progress.
bool SharedConnection::read() { return violation_.empty() && (incoming_ ? read_payload() : read_header()); }

bool SharedConnection::read_header() {
  Header header{};
  if (reader_.unread().size() < sizeof header) return reader_.read_ahead(socket_);
  std::memcpy(&header, reader_.unread().data(), sizeof header);
  const bool has_message = header.length != Header::credit_only;
  const std::size_t length = has_message ? header.length : 0;
  const std::size_t offset = payload_offset(sizeof header, length);
  if (reader_.unread().size() < offset) return reader_.read_ahead(socket_);

  Stream* const stream = receiver_of(header, length);
  if (!violation_.empty()) return false;
  Incoming frame{stream, length};
  if (stream != nullptr && has_message) {
    if (!stream->has_unmatched_recv()) {
      frame.copy.bytes = frame.copy.memory.take(length);  // Allocated before anything changes, in case it throws.
      frame.destination = frame.copy.bytes.data();
      frame.unexpected = true;
    } else if (const Stream::Recv* recv = stream->match(length)) {
      frame.destination = recv->buffer.data();
    } else {
      frame.stream = nullptr;
    }
    stream->arrived += length + message_overhead;
  }
  if (stream != nullptr) {
    stream->send_limit += header.credit;
    update(*stream);
    notify(*stream);
  }
  reader_.skip(offset);
  if (has_message) incoming_ = std::move(frame);
  return true;
}

/// Returns the stream that gets the frame, or null if the frame is to be dropped or is a `violation_`.
SharedConnection::Stream* SharedConnection::receiver_of(const Header& header, std::size_t length) {
  const auto refuse = [this](const char* violation) {
    violation_ = violation;
    return nullptr;
  };
  if (length > Transport::max_message) return refuse("has sent a message that is too long");
  const auto known = streams_.find(header.context);
  const bool opened = known != streams_.end() && known->second->opened;
  const ContextState state = opened ? ContextState::open : setup_.state_of(header.context);
  if (state == ContextState::closed) return nullptr;

  Stream& stream = known != streams_.end() ? *known->second : stream_of(header.context);
  if (!stream.failure.empty()) return nullptr;
  if (header.length != Header::credit_only && stream.arrived >= stream.granted)
    return refuse("has sent a message without credit");
  if (state == ContextState::unknown) {
    constexpr std::size_t stream_bytes = 4096;  // A generous figure for a `Stream` and its queues.
    stream.early_bytes += length + stream_bytes;
    early_bytes_ += length + stream_bytes;
    if (early_bytes_ > max_early_bytes) return refuse("has sent too much to groups that this rank does not have");
  }
  return &stream;
}

bool SharedConnection::read_payload() {
  Incoming& frame = *incoming_;
  const std::size_t missing = frame.length - frame.received;
  std::size_t count = 0;
  if (frame.stream != nullptr) {
    count = reader_.read(socket_, {frame.destination + frame.received, missing});
  } else if (missing > 0 && (!reader_.unread().empty() || reader_.read_ahead(socket_))) {
    count = std::min(missing, reader_.unread().size());
    reader_.skip(count);
  }
  if (count == 0 && missing > 0) return false;
  frame.received += count;
  if (frame.stream != nullptr) notify(*frame.stream);
  if (count < missing) return true;

  if (Stream* const stream = frame.stream) {
    if (runs_bbr_ && stream->hastens_acknowledgement(frame.length)) acknowledge_now(socket_);
    if (frame.unexpected) {
      stream->unexpected.push_back(std::move(frame.copy));
      match_unexpected(*stream);
    } else {
      ++stream->recvs_done;
    }
    update(*stream);
  }
  incoming_.reset();
  return true;
}

void SharedConnection::match_unexpected(Stream& stream) {
  while (!stream.unexpected.empty() && stream.has_unmatched_recv()) {
    const ConstBytes message = stream.unexpected.front().bytes;
    const Stream::Recv* const recv = stream.match(message.size());
    if (recv == nullptr) {
      if (incoming_ && incoming_->stream == &stream) incoming_->stream = nullptr;
      return;
    }
    put(recv->buffer.data(), message);
    ++stream.recvs_done;
    stream.unexpected.pop_front();
  }
}

}  // namespace colligo::transport
