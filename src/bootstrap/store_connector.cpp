#include "bootstrap/store_connector.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/syscall.h>

#include <cerrno>
#include <colligo/error.hpp>
#include <system_error>

namespace colligo::bootstrap {
namespace {

using namespace std::chrono_literals;

constexpr Duration head_start = 5ms;     // Delay between addresses, so that usually only one is connected.
constexpr Duration connect_limit = 5s;   // Then reconnects, instead of waiting out TCP's backoff.
constexpr Duration silence_limit = 20s;  // Until then, a silent server may only be overloaded.
constexpr Duration naming_limit = 60s;
constexpr Duration exhaustion_limit = 2s;

}  // namespace

StoreConnector::StoreConnector(const StoreAddress& store_address, int rank)
    : store_address_(store_address),
      rank_(rank),
      backoff_(store_address.hosts.empty() ? 20ms : 500ms),
      unresolved_(store_address.hosts) {
  for (const control::Endpoint& endpoint : store_address.endpoints) add_route(endpoint);
}

void StoreConnector::add_route(const control::Endpoint& endpoint) {
  const auto same = [&](const Route& route) { return route.endpoint.text() == endpoint.text(); };
  if (std::ranges::none_of(routes_, same)) routes_.push_back({endpoint, start_ + head_start * std::ssize(routes_)});
}

void StoreConnector::resolve() {
  if (!next_lookup_.passed()) return;
  std::erase_if(unresolved_, [&](const std::string& host) {
    try {
      const std::vector<control::Endpoint> endpoints = control::Endpoint::resolve(host, 0);
      for (const int port : store_address_.ports) {
        for (const control::Endpoint& endpoint : endpoints) add_route(endpoint.at_port(port));
      }
      return true;
    } catch (const InvalidArgument&) {
      return false;
    }
  });
  next_lookup_ = Deadline(2s);
}

std::optional<StoreConnector::Admission> StoreConnector::advance(Duration slice) {
  resolve();
  std::vector<pollfd> watched;
  for (Route& route : routes_) {
    if (!route.socket && Clock::now() >= route.due) dial(route);
    if (route.call) {
      watched.push_back({route.socket.get(), POLLIN, 0});
    } else {
      watched.push_back({route.socket.get(), POLLOUT, 0});
      slice = std::min<Duration>(slice, route.due - Clock::now());
    }
  }
  control::await(watched, Deadline(slice));
  for (std::size_t i = 0; i < routes_.size(); ++i) {
    Route& route = routes_[i];
    if (watched[i].revents == 0) {
      if (route.socket && !route.call && Clock::now() >= route.due) fail(route, ETIMEDOUT);
    } else if (!route.call) {
      greet(route);
    } else if (admitted(route)) {
      return Admission{std::make_unique<Client>(std::move(route.socket)), route.endpoint};
    }
  }
  return std::nullopt;
}

void StoreConnector::dial(Route& route) {
  route.socket = route.endpoint.dial();
  if (!route.socket) return fail(route, errno);
  route.due = Clock::now() + connect_limit;
}

void StoreConnector::greet(Route& route) {
  if (const int code = route.endpoint.outcome(route.socket); code != 0) return fail(route, code);
  if (control::peer_is_other_user(route.socket))
    throw Error(fmt::format("another user holds the place of {}", store_address_.name));
  route.call.emplace(route.socket.get(), handshake_config_,
                     fmt::format("{} {}/{}", rank_, host_name(), syscall(SYS_gettid)));
}

bool StoreConnector::admitted(Route& route) {
  using Outcome = control::ClientHandshake::Outcome;
  const Outcome outcome = route.call ? route.call->advance() : Outcome::pending;
  switch (outcome) {
    case Outcome::pending: return false;
    case Outcome::admitted: return true;
    case Outcome::refused:
      throw InvalidArgument(
          fmt::format("{} refused this process: {}", store_address_.name, control::describe(outcome)));
    case Outcome::later:
      put_off_ = true;
      fail(route, "rank 0 is still in an earlier init", false);
      return false;
    case Outcome::closed:
      // An overloaded server evicts slow clients. If this was the right server, retries without recording a failure.
      if (route.call->answered()) {
        fail(route, "", false);
      } else {
        fail(route, control::describe(outcome), Clock::now() > start_ + silence_limit);
      }
      return false;
    case Outcome::exhausted:
      if (!exhaustion_) exhaustion_.emplace(exhaustion_limit);
      if (exhaustion_->passed())
        throw Error(fmt::format("cannot join {}: {}", store_address_.name, control::describe(outcome)));
      fail(route, control::describe(outcome), false);
      return false;
    case Outcome::foreign:
      if (store_address_.job.empty())
        throw Error(fmt::format("another program holds the place of {}", store_address_.name));
      [[fallthrough]];
    default: fail(route, control::describe(outcome), true); return false;
  }
}

void StoreConnector::fail(Route& route, std::string why, bool dead_end) {
  route = {route.endpoint, Clock::now() + backoff_.next(), {}, {}, std::move(why), dead_end};
}

void StoreConnector::fail(Route& route, int code) {
  const bool busy = code == EAGAIN || (code == ETIMEDOUT && Clock::now() < start_ + silence_limit);
  fail(route, std::generic_category().message(code), !busy);
}

bool StoreConnector::tried_all() const {
  return std::ranges::none_of(routes_, [](const Route& route) { return route.failure.empty() || route.call; });
}

bool StoreConnector::hopeless() const { return std::ranges::all_of(routes_, &Route::dead_end); }

bool StoreConnector::nameless() const { return routes_.empty() && Clock::now() > start_ + naming_limit; }

std::string StoreConnector::account() const {
  std::string text;
  for (const Route& route : routes_) {
    const std::string place = route.endpoint.text();
    const std::string why = route.failure.empty() ? "no answer" : route.failure;
    text += fmt::format("\n  {}: {}", place.empty() ? "its socket" : place,
                        route.call ? "something listens there but does not answer" : why);
  }
  for (const std::string& name : unresolved_) text += fmt::format("\n  {}: the name resolves to no address", name);
  return text;
}

}  // namespace colligo::bootstrap
