#include "send_buffer.hpp"

#include <algorithm>

#include "communicators.hpp"
#include "functions.hpp"
#include "requests.hpp"

namespace colligo::mpi {
namespace {

/// Waits for the sends that were in a buffer when it was made.
class Flush {
 public:
  explicit Flush(SendBuffer& buffer) : sends_(buffer.sends()) {}

  void start() {}
  const Work* pending() const {
    const auto found = std::ranges::find_if_not(sends_, &Work::test);
    return found != sends_.end() ? &*found : nullptr;
  }
  void finish(MPI_Status&) const { wait_all(sends_); }

 private:
  std::vector<Work> sends_;
};

void attach_to_communicator(Communicator& comm, void* address, Count size) { comm.send_buffer.attach(address, size); }
void attach_to_process(void* address, Count size) { process_send_buffer().attach(address, size); }

void detach_from(SendBuffer& buffer, void*& address, CountResult size) {
  const auto attached = buffer.detach();
  address = attached.first;
  size.set(attached.second);
}

void detach_from_communicator(Communicator& comm, void*& address, CountResult size) {
  detach_from(comm.send_buffer, address, size);
}
void detach_from_process(void*& address, CountResult size) { detach_from(process_send_buffer(), address, size); }

void start_flush_of_communicator(Communicator& comm, MPI_Request& request) {
  request = start_request(make_request<Flush>(comm, comm.send_buffer));
}
void start_flush_of_process(MPI_Request& request) {
  request = start_request(make_request<Flush>(communicator_of(MPI_COMM_SELF), process_send_buffer()));
}

}  // namespace

void SendBuffer::attach(void* address, MPI_Count size) {
  if (has_address(address, buffer_automatic_address)) size = 0;
  if (size < 0) fail(MPI_ERR_ARG, "the buffer's size is {}", size);
  const std::lock_guard lock(mutex_);
  if (std::exchange(is_attached_, true)) fail(MPI_ERR_BUFFER, "a buffer is attached already");
  address_ = address;
  size_ = size;
}

bool SendBuffer::is_attached() {
  const std::lock_guard lock(mutex_);
  return is_attached_;
}

std::pair<void*, MPI_Count> SendBuffer::detach() {
  std::unique_lock lock(mutex_);
  const std::pair attached(std::exchange(address_, nullptr), std::exchange(size_, 0));
  const std::list<Entry> entries = std::exchange(entries_, {});
  is_attached_ = false;
  used_ = 0;
  lock.unlock();
  for (const Entry& entry : entries) entry.send->finish(entry.send->status);
  return attached;
}

void SendBuffer::add(std::shared_ptr<Request> send, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (!is_attached_) fail(MPI_ERR_BUFFER, "no buffer is attached");
  const auto has_room = [&] {
    return has_address(address_, buffer_automatic_address) || used_ + bytes <= static_cast<std::size_t>(size_);
  };
  // Sends mostly end in order, so look beyond the first that has not only for want of room.
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    if (entry->send->test()) {
      const std::shared_ptr<Request> ended = entry->send;
      used_ -= entry->bytes;
      entry = entries_.erase(entry);
      ended->finish(ended->status);
    } else {
      entry = has_room() ? entries_.end() : std::next(entry);
    }
  }
  if (!has_room()) {
    fail(MPI_ERR_BUFFER, "the message has {} bytes, and {} of the attached buffer's {} are in use", bytes, used_,
         size_);
  }
  send->start();
  if (send->test()) return send->finish(send->status);
  entries_.push_back({std::move(send), bytes});
  used_ += bytes;
}

std::vector<Work> SendBuffer::sends() {
  const std::lock_guard lock(mutex_);
  std::vector<Work> all;
  for (const Entry& entry : entries_) {
    if (const Work* const work = entry.send->pending()) all.push_back(*work);
  }
  return all;
}

SendBuffer& process_send_buffer() {
  static SendBuffer& buffer = *new SendBuffer;
  return buffer;
}

void define_send_buffers(Functions& functions) {
  functions.add_both<attach_to_process>("MPI_Buffer_attach");
  functions.add_both<detach_from_process>("MPI_Buffer_detach");
  functions.add<[] { wait_all(process_send_buffer().sends()); }>("MPI_Buffer_flush");
  functions.add<start_flush_of_process>("MPI_Buffer_iflush");
  functions.add_both<attach_to_communicator>("MPI_Comm_attach_buffer");
  functions.add_both<detach_from_communicator>("MPI_Comm_detach_buffer");
  functions.add<[](Communicator& comm) { wait_all(comm.send_buffer.sends()); }>("MPI_Comm_flush_buffer");
  functions.add<start_flush_of_communicator>("MPI_Comm_iflush_buffer");
}

}  // namespace colligo::mpi
