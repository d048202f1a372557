#pragma once

#include <colligo/call.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "fault/comm_state.hpp"
#include "p2p/device_buffer.hpp"

namespace colligo::device {

/// A group's sends and receives on device memory. Thread-safe. Nothing is loaded or started until a message needs it.
///
/// Messages are always matched on the host. A long message between two devices then goes through NCCL or RCCL, on a
/// two-rank communicator, if both ranks get `LaunchOrder::try_launch_alone` within the time that staging would take.
/// Every other message is staged through pinned host memory.
class Messages {
 public:
  static constexpr std::size_t least_for_vendor = 1 << 20;

  /// `backend` is the default for messages that name none. `always_stage` overrides both, and stages every message.
  Messages(std::shared_ptr<fault::CommState> comm_state, Backend backend, bool always_stage);
  ~Messages();

  /// Returns the object through which the message engine reads or writes `buffer`, after the work that is now in its
  /// stream. Returns null for an empty buffer. For an invalid buffer, also sets `refusal`.
  std::unique_ptr<p2p::DeviceBuffer> open(const Buffer& buffer, std::optional<Backend> backend, const char* subject,
                                          Duration timeout, std::string& refusal);

  /// Frees the vendor's communicators. Call it after the last message has ended.
  void close();

 private:
  struct Endpoint;
  class Message;

  std::shared_ptr<fault::CommState> comm_state_;
  Backend backend_;
  bool always_stage_;
  std::mutex mutex_;
  std::map<std::pair<DeviceType, int>, std::shared_ptr<Endpoint>> endpoints_;
};

}  // namespace colligo::device
