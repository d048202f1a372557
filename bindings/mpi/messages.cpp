// The functions for messages.
#include "messages.hpp"

#include <algorithm>

#include "requests.hpp"

namespace colligo::mpi {
namespace {

Route route_to(const Communicator& comm, int peer, int tag) {
  if (tag < 0) fail(MPI_ERR_TAG, "the tag is {}", tag);
  if (peer == MPI_PROC_NULL) return {nullptr, peer, tag};
  if (peer < 0 || peer >= comm.size()) fail(MPI_ERR_RANK, "there is no rank {} among {}", peer, comm.size());
  return {&comm.group(), peer, tag};
}

Route route_from(const Communicator& comm, int source, int tag) {
  Route route = route_to(comm, source == MPI_ANY_SOURCE ? 0 : source, tag == MPI_ANY_TAG ? 0 : tag);
  if (source == MPI_ANY_SOURCE) route.peer = any_source;
  if (tag == MPI_ANY_TAG) route.tag = any_tag;
  return route;
}

/// The buffer of a call to or from MPI_PROC_NULL is never used, and so may be null.
Data data_on(const Route& route, const void* buffer, MPI_Count count, MPI_Datatype type) {
  return {buffer, route.group != nullptr ? count : std::min(count, 0L), type};
}

MPI_Status status_of(const Route& route, const Received& received) {
  MPI_Status status = empty_status;
  status.MPI_SOURCE = route.group != nullptr ? received.source : MPI_PROC_NULL;
  if (route.group != nullptr) status.MPI_TAG = static_cast<int>(received.tag);
  set_bytes(status, static_cast<MPI_Count>(received.bytes));
  return status;
}

[[noreturn, gnu::noinline]] void fail_for_length(const Received& received, const Data& data) {
  const Label::Type& unit = *data.type().label;
  fail(received.bytes > data.bytes() ? MPI_ERR_TRUNCATE : MPI_ERR_NOT_SAME,
       "the message from rank {} with tag {} has {} bytes, but the buffer is {}[{}], which has {}", received.source,
       received.tag, received.bytes, unit.name, data.bytes() / unit.size, data.bytes());
}

// Sends. One in the ready mode is a standard one.

enum class Mode : std::uint8_t { standard, ready, synchronous };

Send make_send(Function function, const void* buffer, MPI_Count count, MPI_Datatype type, int destination, int tag,
               const Communicator& comm, Mode mode = Mode::standard, bool always_copy = false) {
  const Route route = route_to(comm, destination, tag);
  return {function, data_on(route, buffer, count, type), route, mode == Mode::synchronous, always_copy};
}

template <Mode mode>
[[gnu::flatten]] void send(Function function, const void* buffer, Count count, MPI_Datatype type, int destination,
                           int tag, Communicator& comm) {
  make_send(function, buffer, count, type, destination, tag, comm, mode).run();
}

template <Mode mode>
[[gnu::flatten]] void start_send(Function function, const void* buffer, Count count, MPI_Datatype type, int destination,
                                 int tag, Communicator& comm, MPI_Request& request) {
  Send sending = make_send(function, buffer, count, type, destination, tag, comm, mode);
  sending.start();
  if (sending.pending() != nullptr) {
    request = add_active_request(make_request<Send>(comm, std::move(sending)));
    return;
  }
  MPI_Status unused = empty_status;
  sending.finish(unused);
  request = completed_request;
}

template <Mode mode>
void init_send(Function function, const void* buffer, Count count, MPI_Datatype type, int destination, int tag,
               Communicator& comm, MPI_Request& request) {
  request = add_persistent_request(
      make_request<Send>(comm, make_send(function, buffer, count, type, destination, tag, comm, mode)));
}

/// A send in the buffered mode. It is complete once its data has been copied.
class BufferedSend {
 public:
  BufferedSend(Function function, const void* buffer, MPI_Count count, MPI_Datatype type, int destination, int tag,
               Communicator& comm)
      : function_(function),
        comm_(comm),
        route_(route_to(comm, destination, tag)),
        data_(data_on(route_, buffer, count, type)) {}

  void start() const {
    if (route_.group == nullptr) return;
    SendBuffer& buffer = comm_.send_buffer.is_attached() ? comm_.send_buffer : process_send_buffer();
    buffer.add(make_request<Send>(comm_, function_, data_, route_, false, true), data_.bytes());
  }
  const Work* pending() const { return nullptr; }
  void finish(MPI_Status&) const {}

 private:
  Function function_;
  Communicator& comm_;
  Route route_;
  Data data_;
};

void send_buffered(Function function, const void* buffer, Count count, MPI_Datatype type, int destination, int tag,
                   Communicator& comm) {
  BufferedSend(function, buffer, count, type, destination, tag, comm).start();
}

void start_buffered(Function function, const void* buffer, Count count, MPI_Datatype type, int destination, int tag,
                    Communicator& comm, MPI_Request& request) {
  send_buffered(function, buffer, count, type, destination, tag, comm);
  request = completed_request;
}

void init_buffered(Function function, const void* buffer, Count count, MPI_Datatype type, int destination, int tag,
                   Communicator& comm, MPI_Request& request) {
  request =
      add_persistent_request(make_request<BufferedSend>(comm, function, buffer, count, type, destination, tag, comm));
}

// Receives.

Receive make_receive(Function function, void* buffer, MPI_Count count, MPI_Datatype type, int source, int tag,
                     const Communicator& comm) {
  const Route route = route_from(comm, source, tag);
  return {function, data_on(route, buffer, count, type), route};
}

/// The program gets the status even if the message is wrong.
void run_receive(Receive&& receiving, MPI_Status* status) {
  MPI_Status unwanted = empty_status;
  receiving.run(is_wanted(status) ? *status : unwanted);
}

[[gnu::flatten]] void receive(Function function, void* buffer, Count count, MPI_Datatype type, int source, int tag,
                              Communicator& comm, MPI_Status* status) {
  run_receive(make_receive(function, buffer, count, type, source, tag, comm), status);
}

/// `add` starts the request, or makes it persistent.
template <MPI_Request (*add)(std::unique_ptr<Request>)>
[[gnu::flatten]] void request_receive(Function function, void* buffer, Count count, MPI_Datatype type, int source,
                                      int tag, Communicator& comm, MPI_Request& request) {
  const Route route = route_from(comm, source, tag);
  request = add(make_request<Receive>(comm, function, data_on(route, buffer, count, type), route));
}

// A send and a receive at once.

void run_both(Send&& sending, Receive&& receiving, MPI_Status* status) {
  MPI_Status unused = empty_status;
  sending.start();
  try {
    run_receive(std::move(receiving), status);
  } catch (const MpiError&) {
    sending.finish(unused);  // The message was wrong, but the communicator lives on, and the send with it.
    throw;
  }
  sending.finish(unused);
}

MPI_Request start_both(Communicator& comm, Send&& sending, Receive&& receiving) {
  auto request = make_request<Exchange>(comm);
  request->operation.sends.push_back(std::move(sending));
  request->operation.receives.push_back(std::move(receiving));
  return start_request(std::move(request));
}

[[gnu::flatten]] void send_and_receive(Function function, const void* sent, Count send_count, MPI_Datatype send_type,
                                       int destination, int send_tag, void* received, Count receive_count,
                                       MPI_Datatype receive_type, int source, int receive_tag, Communicator& comm,
                                       MPI_Status* status) {
  run_both(make_send(function, sent, send_count, send_type, destination, send_tag, comm),
           make_receive(function, received, receive_count, receive_type, source, receive_tag, comm), status);
}

void start_send_and_receive(Function function, const void* sent, Count send_count, MPI_Datatype send_type,
                            int destination, int send_tag, void* received, Count receive_count,
                            MPI_Datatype receive_type, int source, int receive_tag, Communicator& comm,
                            MPI_Request& request) {
  request = start_both(comm, make_send(function, sent, send_count, send_type, destination, send_tag, comm),
                       make_receive(function, received, receive_count, receive_type, source, receive_tag, comm));
}

void replace(Function function, void* buffer, Count count, MPI_Datatype type, int destination, int send_tag, int source,
             int receive_tag, Communicator& comm, MPI_Status* status) {
  run_both(make_send(function, buffer, count, type, destination, send_tag, comm, Mode::standard, true),
           make_receive(function, buffer, count, type, source, receive_tag, comm), status);
}

void start_replace(Function function, void* buffer, Count count, MPI_Datatype type, int destination, int send_tag,
                   int source, int receive_tag, Communicator& comm, MPI_Request& request) {
  request =
      start_both(comm, make_send(function, buffer, count, type, destination, send_tag, comm, Mode::standard, true),
                 make_receive(function, buffer, count, type, source, receive_tag, comm));
}

// Probes.

/// What a matched probe has reserved.
struct Message {
  std::shared_ptr<Communicator> comm;
  Route route;
  std::uint32_t ticket;
};

HandleTable<std::unique_ptr<Message>, MPI_MESSAGE_NULL> matched_messages;

/// Returns whether there is a message, and reserves it unless `message` is null.
bool find_message(Function function, int source, int tag, Communicator& comm, bool waits, MPI_Message* message,
                  MPI_Status* status) {
  const Route route = route_from(comm, source, tag);
  Envelope envelope;
  const Label label{function.name};
  const MessageOptions options{
      .tag = route.tag, .reserve = message != nullptr, .lenient = true, .envelope = &envelope, .label = &label};
  const std::optional<Received> found = route.group == nullptr ? Received()
                                        : waits                ? route.group->probe(route.peer, options)
                                                               : route.group->try_probe(route.peer, options);
  if (message != nullptr) *message = found ? MPI_MESSAGE_NO_PROC : MPI_MESSAGE_NULL;
  if (!found) return false;
  give_status(status_of(route, *found), status);
  if (message != nullptr && route.group != nullptr) {
    *message = matched_messages.add(
        std::make_unique<Message>(Message{comm.share(), {route.group, found->source, found->tag}, envelope.ticket}));
  }
  return true;
}

void probe(Function function, int source, int tag, Communicator& comm, MPI_Status* status) {
  find_message(function, source, tag, comm, true, nullptr, status);
}

void try_probe(Function function, int source, int tag, Communicator& comm, int& flag, MPI_Status* status) {
  flag = note_poll(find_message(function, source, tag, comm, false, nullptr, status));
}

void probe_and_match(Function function, int source, int tag, Communicator& comm, MPI_Message& message,
                     MPI_Status* status) {
  find_message(function, source, tag, comm, true, &message, status);
}

void try_probe_and_match(Function function, int source, int tag, Communicator& comm, int& flag, MPI_Message& message,
                         MPI_Status* status) {
  flag = note_poll(find_message(function, source, tag, comm, false, &message, status));
}

/// Calls `action` with the communicator and the receive of a matched message, whose handle becomes null.
template <class Action>
void with_matched(Function function, void* buffer, Count count, MPI_Datatype type, MPI_Message& handle, Action action) {
  const auto* const found = matched_messages.find(handle);
  if (found == nullptr && handle != MPI_MESSAGE_NO_PROC)
    fail_for_handle(MPI_ERR_REQUEST, "message", handle, MPI_MESSAGE_NULL);
  const Message message = found != nullptr ? **found : Message{communicator_of(MPI_COMM_SELF).share(), {}, 0};
  try {
    Receive receiving(function, data_on(message.route, buffer, count, type), message.route, message.ticket);
    if (found != nullptr) matched_messages.remove(handle);
    handle = MPI_MESSAGE_NULL;
    action(*message.comm, std::move(receiving));
  } catch (const std::exception& error) {
    MpiError classified = MpiError::from(error);
    classified.comm = message.comm;
    throw MpiError(classified);
  }
}

void receive_matched(Function function, void* buffer, Count count, MPI_Datatype type, MPI_Message& message,
                     MPI_Status* status) {
  with_matched(function, buffer, count, type, message,
               [&](Communicator&, Receive&& receiving) { run_receive(std::move(receiving), status); });
}

void start_matched(Function function, void* buffer, Count count, MPI_Datatype type, MPI_Message& message,
                   MPI_Request& request) {
  with_matched(function, buffer, count, type, message, [&](Communicator& comm, Receive&& receiving) {
    request = start_request(make_request<Receive>(comm, std::move(receiving)));
  });
}

}  // namespace

void Receive::deliver(const Received& received, MPI_Status& status) const {
  const Data& data = staging_.data();
  const std::size_t stored = std::min(received.bytes, data.bytes());
  staging_.store(stored);
  give_status(status_of(route_, {received.source, stored, received.tag}), &status);
  if (envelope_.signature != data.type().message_code) {
    check_message_type(envelope_.signature, stored, data.type(), received.source, received.tag);
  }
  if (received.bytes > data.bytes() || (must_fill_ && received.bytes < data.bytes() && route_.group != nullptr)) {
    fail_for_length(received, data);
  }
}

void Exchange::start() {
  // The sends come first, because one may have to copy a buffer that a receive will overwrite.
  for (Send& sending : sends) sending.start();
  for (Receive& receiving : receives) receiving.start();
}

const Work* Exchange::pending() const {
  for (const Receive& receiving : receives) {
    if (const Work* const work = receiving.pending()) return work;
  }
  for (const Send& sending : sends) {
    if (const Work* const work = sending.pending()) return work;
  }
  return nullptr;
}

void Exchange::finish(MPI_Status& status) const {
  // Finish all, even after an error, so that none goes on using the program's memory.
  std::exception_ptr first_error;
  const auto finish_one = [&](const auto& operation) {
    try {
      operation.finish(status);
    } catch (const std::exception&) {
      if (!first_error) first_error = std::current_exception();
    }
  };
  std::ranges::for_each(receives, finish_one);
  std::ranges::for_each(sends, finish_one);
  if (first_error) std::rethrow_exception(first_error);
}

bool Exchange::unpacks_in_finish() const { return std::ranges::any_of(receives, &Receive::unpacks_in_finish); }

void define_messages(Functions& functions) {
  functions.add_both<send<Mode::standard>>("MPI_Send");
  functions.add_both<send<Mode::ready>>("MPI_Rsend");
  functions.add_both<send<Mode::synchronous>>("MPI_Ssend");
  functions.add_both<send_buffered>("MPI_Bsend");
  functions.add_both<start_send<Mode::standard>>("MPI_Isend");
  functions.add_both<start_send<Mode::ready>>("MPI_Irsend");
  functions.add_both<start_send<Mode::synchronous>>("MPI_Issend");
  functions.add_both<start_buffered>("MPI_Ibsend");
  functions.add_both<init_send<Mode::standard>>("MPI_Send_init");
  functions.add_both<init_send<Mode::ready>>("MPI_Rsend_init");
  functions.add_both<init_send<Mode::synchronous>>("MPI_Ssend_init");
  functions.add_both<init_buffered>("MPI_Bsend_init");
  functions.add_both<receive>("MPI_Recv");
  functions.add_both<request_receive<start_request>>("MPI_Irecv");
  functions.add_both<request_receive<add_persistent_request>>("MPI_Recv_init");
  functions.add_both<send_and_receive>("MPI_Sendrecv");
  functions.add_both<start_send_and_receive>("MPI_Isendrecv");
  functions.add_both<replace>("MPI_Sendrecv_replace");
  functions.add_both<start_replace>("MPI_Isendrecv_replace");
  functions.add<probe>("MPI_Probe");
  functions.add<try_probe>("MPI_Iprobe");
  functions.add<probe_and_match>("MPI_Mprobe");
  functions.add<try_probe_and_match>("MPI_Improbe");
  functions.add_both<receive_matched>("MPI_Mrecv");
  functions.add_both<start_matched>("MPI_Imrecv");
}

}  // namespace colligo::mpi
