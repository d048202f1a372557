// A group's methods for messages, and the checks of their arguments.
#include <colligo/error.hpp>
#include <colligo/group.hpp>

#include "comm/arguments.hpp"
#include "comm/communicator.hpp"
#include "device/memory.hpp"
#include "util/shape.hpp"

namespace colligo {
namespace comm {

// Every message builds one, and GCC clears anything longer with a string instruction that takes some 30 cycles.
static_assert(sizeof(MessageOptions) <= 80);

/// Checks that a message's buffer is where it is said to be. Returns null for host memory.
std::unique_ptr<p2p::DeviceBuffer> Communicator::check_and_open_buffer(const ConstBuffer& data,
                                                                       std::optional<Backend> backend,
                                                                       const char* subject, Duration timeout) {
  std::string refusal;
  std::unique_ptr<p2p::DeviceBuffer> found;
  if (data.device.type == DeviceType::cpu) {
    device::check_host_memory(data, refusal);
  } else {
    found = device_messages_.open(copy_by_field<void>(data), backend, subject, timeout, refusal);
  }
  if (!refusal.empty()) refuse(subject, refusal);
  return found;
}

p2p::Transfer Communicator::admit(p2p::Operation operation, const ConstBuffer& data, int peer,
                                  const MessageOptions& options) {
  static constexpr std::array names{"send", "recv", "probe"};
  const char* const subject = names[static_cast<std::size_t>(operation)];
  check_not_forked();
  try {
    check_message(data, operation == p2p::Operation::send, peer, comm_state_->size(), options);
  } catch (const ArgumentError& error) {
    refuse(subject, error.text);
  }
  const Duration timeout = options.timeout.value_or(options.wait_timeout.value_or(comm_state_->timeout()));
  const bool on_host = data.device.type == DeviceType::cpu && device::is_known_host_memory(data.data);
  std::unique_ptr<p2p::DeviceBuffer> device =
      on_host ? nullptr : check_and_open_buffer(data, options.backend, subject, timeout);
  p2p::Transfer transfer;  // Filled in by field: GCC would first clear an aggregate this long, which is slow.
  transfer.operation = operation;
  transfer.peer = peer;
  transfer.tag = options.tag;
  transfer.buffer = copy_by_field<void>(data);
  transfer.timeout = timeout;
  transfer.device = std::move(device);
  transfer.timed_from_posting = options.timeout.has_value();
  transfer.synchronous = options.synchronous;
  transfer.reserves = options.reserve && operation == p2p::Operation::probe;
  transfer.lenient = options.lenient;
  transfer.ticket = operation == p2p::Operation::recv ? options.ticket : 0;
  transfer.envelope = options.envelope;
  if (const Label* const label = options.label)
    transfer.label = {label->function, label->type, label->op, label->signature};
  return transfer;
}

/// Returns a `Work` that has failed with the exception being handled.
Work Communicator::refused_message() const {
  const auto refused = std::make_shared<Completion>(messages_);
  refused->finish(std::current_exception());
  return Work(refused);
}

Work Communicator::start(p2p::Operation operation, const ConstBuffer& data, int peer, MessageOptions& options) {
  check_not_forked();
  try {
    return Work(messages_->start(admit(operation, data, peer, options), std::move(options.owner)));
  } catch (const InvalidArgument&) {
    return refused_message();
  }
}

}  // namespace comm

[[gnu::flatten]] void Group::send(const ConstBuffer& data, int destination, const MessageOptions& options) const {
  state_->messages().run(state_->admit(p2p::Operation::send, data, destination, options));
}

[[gnu::flatten]] Work Group::send_async(const ConstBuffer& data, int destination, MessageOptions options) const {
  return state_->start(p2p::Operation::send, data, destination, options);
}

[[gnu::flatten]] Received Group::recv(const Buffer& data, int source, const MessageOptions& options) const {
  return state_->messages().run(state_->admit(p2p::Operation::recv, data, source, options));
}

[[gnu::flatten]] Work Group::recv_async(const Buffer& data, int source, MessageOptions options) const {
  return state_->start(p2p::Operation::recv, data, source, options);
}

Received Group::sendrecv(ConstBuffer sent, int destination, Buffer received, int source,
                         const MessageOptions& options) const {
  p2p::Transfer send = state_->admit(p2p::Operation::send, sent, destination, options);
  p2p::Transfer recv = state_->admit(p2p::Operation::recv, received, source, options);
  if (comm::overlap(sent, received)) {
    throw InvalidArgument(state_->comm_state().headline("sendrecv", "the two buffers overlap"));
  }
  return state_->messages().run(std::move(send), std::move(recv));
}

Received Group::probe(int source, const MessageOptions& options) const {
  return state_->messages().run(state_->admit(p2p::Operation::probe, {}, source, options));
}

std::optional<Received> Group::try_probe(int source, const MessageOptions& options) const {
  return state_->messages().try_probe(state_->admit(p2p::Operation::probe, {}, source, options));
}

}  // namespace colligo
