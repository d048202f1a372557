// The life of a context and of a request, and the progress loop. send.cpp writes packets, and receive.cpp reads them.
#include "p2p/protocol.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <cstring>

namespace colligo::p2p {
namespace {

bool is_in_rendezvous(const Peer& peer) { return !peer.awaiting_cts.empty() || !peer.receiving_data.empty(); }

}  // namespace

Protocol::Protocol(const Setup& setup) : ring_cells_(setup.layout.ring_cells()), connections_(setup.size) {
  const auto own = static_cast<int>(std::ranges::find(setup.locals, setup.rank) - setup.locals.begin());
  for (int local_rank = 0; local_rank < std::ssize(setup.locals); ++local_rank) {
    auto& connection = connections_[setup.locals[local_rank]];
    connection = std::make_unique<Connection>(setup.layout, own, local_rank);
    locals_.push_back(connection.get());
  }
}

Connection& Protocol::connection(int in_job) {
  auto& connection = connections_[in_job];
  if (!connection) connection = std::make_unique<Connection>(network_, in_job);
  return *connection;
}

void Protocol::open(Context& context) {
  if (last_id_ == UINT32_MAX) throw Error("colligo: a job cannot make more than 4,294,967,295 groups");
  context.id_ = ++last_id_;
  contexts_.emplace(context.id_, &context);
}

void Protocol::close(Context& context) {
  fail(context, nullptr);
  for (const auto& peer : context.peers_) {
    if (peer) peer->in_active.unlink();
  }
  contexts_.erase(context.id_);
  recent_ = nullptr;
}

void Protocol::connect(Context& context, std::vector<std::uint32_t> ids) {
  context.remote_ids_ = std::move(ids);
  for (const auto& peer : context.peers_) {  // A member that was quicker may have sent already.
    if (peer) peer->remote_context = context.remote_ids_[peer->rank];
  }
  for (const int member : context.members_) {
    const auto& known = connections_[member];
    if (known && !known->is_local() && !known->send_error().empty()) reconnect(member);
  }
}

void Protocol::reconnect(int in_job) {
  Connection& broken = *connections_[in_job];
  const std::string why = fmt::format("the job's rank {} {}", in_job, broken.send_error());
  if (!network_->reconnect(in_job)) return;
  for (const auto& entry : contexts_) {
    Context& context = *entry.second;
    const auto has_used_it = [&](const auto& peer) { return peer && &peer->connection == &broken && peer->has_sent; };
    if (std::ranges::any_of(context.peers_, has_used_it)) abort(context, why.c_str());
  }
}

Peer& Protocol::peer_of(Context& context, int rank) {
  Peer* const peer = context.peers_[rank].get();
  return peer != nullptr ? *peer : add_peer(context, rank);
}

Peer& Protocol::add_peer(Context& context, int rank) {
  std::unique_ptr<Peer>& peer = context.peers_[rank];
  // NOLINTNEXTLINE(modernize-make-unique): Clang 14 cannot initialise an aggregate from parentheses.
  peer.reset(new Peer{context, connection(context.members_[rank]), rank, static_cast<std::uint16_t>(context.rank_),
                      context.remote_ids_.empty() ? 0 : context.remote_ids_[rank]});
  return *peer;
}

void Protocol::add(Context& context, Request& request) {
  request.context = &context;
  request.serial = next_serial_++;
  context.pending_.push_back(request.in_pending);
  ++pending_count_;
}

void Protocol::start(Request& request) {
  if (!request.sending()) return post_recv(request);
  Peer& peer = peer_of(*request.context, request.peer);
  peer.unsent.push_back(request.in_queue);
  request.stage = Request::Stage::unsent;
  active_.push_back(peer.in_active);
}

void Protocol::end(Request& request, std::exception_ptr error) {
  request.exposure.end();
  request.error = std::move(error);
  request.stage = Request::Stage::other;
  request.in_pending.unlink();
  --pending_count_;
  ended_.push_back(request.in_queue);
}

bool Protocol::read_network() {
  return network_->progress([this](int source, ConstBytes bytes) {
    Packet::Encoded header;
    check_wire(bytes.size() >= sizeof header);
    std::memcpy(&header, bytes.data(), sizeof header);
    connection(source).count_received();
    dispatch(connection(source), Packet::decode(header), bytes.subspan(sizeof header));
  });
}

[[gnu::flatten]] bool Protocol::progress() {
  awaits_device_ = false;
  bool moved = network_ && read_network();
  for (std::size_t step = 0, index = first_polled_; step < locals_.size(); ++step) {
    Connection& local = *locals_[index];
    index = index + 1 < locals_.size() ? index + 1 : 0;
    if (!local.rings().has_packet() || !drain(local)) continue;
    moved = true;
    first_polled_ = index;
  }
  if (!active_.empty() && flush_all()) moved = true;
  if (!on_device_.empty() && end_device_transfers()) moved = true;
  return moved;
}

bool Protocol::flush_all() {
  Peer* first_served = nullptr;
  for (auto next = active_.begin(); next != active_.end();) {
    Peer& peer = *next;
    ++next;
    if (peer.context.failed_ || !has_output(peer)) {
      if (peer.context.failed_ || !is_in_rendezvous(peer)) peer.in_active.unlink();
    } else if (serve(peer.context, [&] { return flush(peer); }) && first_served == nullptr) {
      first_served = &peer;
    }
  }
  // Take turns, or one group's long messages would use all the room in a connection that others share.
  if (first_served != nullptr) active_.push_back(first_served->in_active);
  return first_served != nullptr;
}

void Protocol::ask_peers_for_progress() {
  for (const Peer& peer : active_) {
    if (has_output(peer) || is_in_rendezvous(peer)) peer.connection.ask_for_progress();
    if (has_output(peer) || peer.revoking > 0) peer.connection.ask_for_room();
  }
}

/// Returns `done`, an answer of a `DeviceBuffer`. If that is no, notes that it must be asked again soon.
bool Protocol::note_device_answer(bool done) {
  awaits_device_ = awaits_device_ || !done;
  return done;
}

void Protocol::leave_to_device(Request& request) {
  request.on_device = true;
  on_device_.push_back(request.in_queue);
  awaits_device_ = true;
}

bool Protocol::end_device_transfers() {
  // Work from a second list, because one failure may end any number of the requests.
  Queue unasked;
  while (Request* request = on_device_.front()) unasked.push_back(request->in_queue);
  bool any = false;
  while (Request* request = unasked.front()) {
    on_device_.push_back(request->in_queue);
    const auto end_if_finished = [&] {
      return note_device_answer(request->device->finished()) && (end(*request), true);
    };
    if (serve(*request->context, end_if_finished)) any = true;
  }
  return any;
}

void Protocol::cancel_unmatched(Context& context, const std::exception_ptr& error) {
  Queue unmatched;
  context.matcher_.take_all_posted(unmatched);
  while (Request* recv = unmatched.front()) end(*recv, error);
}

void Protocol::cancel(Request& request, const std::exception_ptr& error) {
  const Request::Stage stage = request.stage;
  if (stage == Request::Stage::posted) request.context->matcher_.remove(request);
  if (stage == Request::Stage::posted || stage == Request::Stage::unsent) end(request, error);
  if (stage != Request::Stage::announced || request.error) return;
  Peer& peer = peer_of(*request.context, request.peer);
  peer.control.emplace_back(Packet{.type = Packet::Type::revoke, .tag = request.tag, .bytes = request.rts}, "");
  active_.push_back(peer.in_active);
  request.error = error;
  ++peer.revoking;
}

void Protocol::abort(Context& context, const char* why) { fail(context, context.abort(why)); }

void Protocol::fail(Context& context, const std::exception_ptr& error) {
  context.failed_ = true;
  while (Request* request = context.pending_.front()) end(*request, error);
}

}  // namespace colligo::p2p
