#include "control/connector.hpp"

namespace colligo::control {
namespace {

using Outcome = ClientHandshake::Outcome;

bool is_hang_up(std::error_code error) {
  return !error || error == std::errc::connection_reset || error == std::errc::broken_pipe;
}

bool is_greeted(const Connector::Route& route) { return route.handshake && route.handshake->greeted(); }

void disconnect(Connector::Route& route) {
  route.event.unwatch();
  route.handshake.reset();
  route.socket = {};
}

}  // namespace

void Connector::add(const Endpoint& endpoint) {
  if (connected_ != nullptr) return;
  if (std::ranges::any_of(routes_, [&](const Route& route) { return route.endpoint == endpoint; })) return;
  Route& route = routes_.emplace_back(Route{endpoint});
  route.event = Event(strand_, [this, &route] { route.socket ? advance(route) : start(route); });
  start_next({});
}

bool Connector::done() const {
  return std::ranges::none_of(routes_, [](const Route& route) { return static_cast<bool>(route.event); });
}

bool Connector::is_losing_packets() const {
  if (done()) return false;
  if (const auto greeted = std::ranges::find_if(routes_, is_greeted); greeted != routes_.end())
    return greeted->socket.is_losing_packets();
  return std::ranges::all_of(routes_,
                             [](const Route& route) { return !route.event || route.socket.is_losing_packets(); });
}

/// Schedules the first route that has not been tried.
void Connector::start_next(Duration delay) {
  const auto next = std::ranges::find_if(routes_, [](const Route& route) { return !route.connect_deadline; });
  if (next != routes_.end()) next->event.schedule(delay);
}

void Connector::start(Route& route) {
  if (std::ranges::any_of(routes_, is_greeted)) return route.event.schedule(options_.head_start);
  if (!std::exchange(route.connect_deadline, Deadline(options_.connect_limit))) start_next(options_.head_start);
  route.socket = Socket([&] { return route.endpoint.dial(options_.source); });
  if (!route.socket) return fail(route, last_error());
  if (options_.host_timeout) route.socket.expect_answers(*options_.host_timeout);
  route.event.watch(route.socket.get(), POLLOUT);
  route.event.schedule(options_.connect_limit);
}

void Connector::advance(Route& route) {
  if (!route.handshake) {
    if (!await(route.socket, POLLOUT, Deadline({}))) {
      if (route.connect_deadline->passed()) fail(route, std::make_error_code(std::errc::timed_out));
      return;
    }
    // Reads on after a reset, because the server may have sent its reason before closing.
    if (const auto error = route.endpoint.outcome(route.socket); !is_hang_up(error)) return fail(route, error);
    if (peer_is_other_user(route.socket)) return fail(route, Outcome::other_user);
    route.handshake.emplace(route.socket.get(), options_.handshake_config, options_.note);
    route.event.watch(route.socket.get(), POLLIN);
  }
  const Outcome outcome = route.handshake->advance();
  for (Route& other : routes_) {
    if (&other == &route || !other.socket || !is_greeted(route)) continue;
    disconnect(other);
    other.event.schedule(options_.head_start);
  }
  if (outcome == Outcome::admitted) {
    for (Route& each : routes_) each.event = {};
    route.socket.use_tls(route.handshake->take_tls());
    connected_ = &route;
    options_.on_done();
  } else if (outcome == Outcome::closed && !is_hang_up(route.handshake->error())) {
    fail(route, route.handshake->error());
  } else if (outcome != Outcome::pending) {
    fail(route, outcome == Outcome::closed && is_greeted(route) ? Outcome::evicted : outcome);
  }
}

void Connector::fail(Route& route, std::error_code error) {
  disconnect(route);
  route.error = error;
  if (const auto delay = options_.retry(route)) return route.event.schedule(*delay);
  route.event = {};
  start_next({});
  if (done()) options_.on_done();
}

}  // namespace colligo::control
