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
/// Messages are always matched on the host. A long one between two devices then goes through NCCL or RCCL, on a
/// communicator of its two ranks, if both can launch it alone (see `LaunchOrder`) before staging would have moved it.
/// Any other is staged.
class Messages {
 public:
  static constexpr std::size_t least_for_vendor = 1 << 20;

  /// `backend` is for messages that name none. With `always_stage` none counts.
  Messages(std::shared_ptr<fault::CommState> comm_state, Backend backend, bool always_stage);
  ~Messages();

  /// What moves a message to or from `buffer`, after the work that its stream has now. Null if the message engine can
  /// do without, and if it sets `refusal`.
  std::unique_ptr<p2p::DeviceBuffer> open(const Buffer& buffer, std::optional<Backend> backend, const char* subject,
                                          Duration timeout, std::string& refusal);

  /// After the last message has ended: frees the vendor's communicators.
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
