#include "bootstrap/store_connector.hpp"

#include <fmt/core.h>
#include <sys/syscall.h>

#include <colligo/error.hpp>
#include <mutex>

#include "bootstrap/entries.hpp"
#include "util/settings.hpp"

namespace colligo::bootstrap {
namespace {

using namespace std::chrono_literals;
using Outcome = control::ClientHandshake::Outcome;

constexpr Duration silence_limit = 20s;  // Until then, a silent server may only be overloaded.
constexpr Duration naming_limit = 60s;
constexpr Duration exhaustion_limit = 2s;

/// Whether an attempt has failed, and the next has not connected. An eviction by an overloaded server does not count.
bool has_failed(const control::Connector::Route& route) {
  return route.error && route.error != Outcome::evicted && !route.handshake;
}

}  // namespace

StoreConnector::StoreConnector(const StoreAddress& store_address, int rank)
    : store_address_(store_address),
      unresolved_(store_address.hosts),
      backoff_(store_address.hosts.empty() ? 20ms : 500ms),
      connector_(strand_, {.handshake_config = store_address.handshake_config(),
                           .note = fmt::format("{} {}/{}", rank, host_name(), syscall(SYS_gettid)),
                           .head_start = 5ms,
                           .connect_limit = 5s,  // Then reconnects, instead of waiting out TCP's backoff.
                           .retry = std::bind_front(&StoreConnector::retry, this)}) {}

StoreConnector::Result StoreConnector::connect(Duration timeout, const std::function<bool()>& interrupted,
                                               GiveUp give_up) {
  const Deadline deadline(timeout);
  const Deadline latest = access_deadline(timeout);
  const auto is_over = [&] {
    const bool late = latest.passed() || (deadline.passed() && holds(GiveUp::after_one_round));
    return connector_.connected() != nullptr || error_ || late || holds(give_up);
  };
  for (std::vector<control::Endpoint> endpoints = store_address_.endpoints;; endpoints.clear()) {
    // `resolve` and `interrupted` may block, so they run without the lock, which the control thread needs.
    std::ranges::copy(resolve(), std::back_inserter(endpoints));
    std::unique_lock lock(strand_);
    for (const control::Endpoint& endpoint : endpoints) connector_.add(endpoint);
    const bool over = strand_.wait(Deadline(20ms), is_over);
    if (Route* const route = connector_.connected()) return {std::move(route->socket), route->endpoint};
    if (error_) std::rethrow_exception(error_);
    Result result{.gave_up = holds(give_up), .deferred = deferred_, .failures = over ? failures() : ""};
    lock.unlock();
    if (interrupted && interrupted()) throw Aborted("interrupted while waiting for " + store_address_.name);
    if (over) return result;
  }
}

/// Returns the endpoints of the host names that resolve for the first time.
std::vector<control::Endpoint> StoreConnector::resolve() {
  std::vector<control::Endpoint> found;
  if (!next_lookup_.passed()) return found;
  std::erase_if(unresolved_, [&](const std::string& host) {
    try {
      const std::vector<control::Endpoint> endpoints = control::Endpoint::resolve(host, 0);
      for (const int port : store_address_.ports) {
        for (const control::Endpoint& endpoint : endpoints) found.push_back(endpoint.at_port(port));
      }
      return true;
    } catch (const InvalidArgument&) {
      return false;
    }
  });
  next_lookup_ = Deadline(2s);
  return found;
}

std::optional<Duration> StoreConnector::retry(const Route& route) try {
  const std::error_code error = route.error;
  check_not_fatal(error);
  deferred_ = deferred_ || error == Outcome::later;
  const bool busy = error == Outcome::later || error == Outcome::evicted || error == Outcome::exhausted ||
                    error == std::errc::resource_unavailable_try_again;
  const bool silent = error == Outcome::closed || error == std::errc::timed_out;
  if (busy || (silent && Clock::now() < start_ + silence_limit)) {
    ruled_out_.erase(&route);
  } else {
    ruled_out_.insert(&route);
  }
  return backoff_.next();
} catch (const std::exception&) {
  error_ = std::current_exception();
  return std::nullopt;
}

void StoreConnector::check_not_fatal(std::error_code error) {
  const std::string& name = store_address_.name;
  if (error == Outcome::exhausted && !exhaustion_) exhaustion_.emplace(exhaustion_limit);
  if (error == Outcome::exhausted && exhaustion_->passed())
    throw Error(fmt::format("cannot join {}: {}", name, error.message()));
  if (error == Outcome::refused)
    throw InvalidArgument(fmt::format("{} refused this process: {}", name, error.message()));
  if (error == Outcome::other_user) throw Error("another user holds the place of " + name);
  if (error == Outcome::foreign && store_address_.job.empty())
    throw Error("another program holds the place of " + name);
  if (error == Outcome::no_tls) throw Error(fmt::format("cannot join {}: {}", name, error.message()));
  if (control::lacks_descriptors(error)) throw Error("cannot open a socket: " + error.message());
}

bool StoreConnector::holds(GiveUp give_up) const {
  const std::list<Route>& routes = connector_.routes();
  if (give_up == GiveUp::after_one_round) return std::ranges::all_of(routes, has_failed);
  if (give_up == GiveUp::if_gone) return ruled_out_.size() == routes.size();
  // A pod has no name until it has been scheduled and its image pulled, which can take any time.
  return routes.empty() && Clock::now() > start_ + naming_limit && !settings::read("KUBERNETES_SERVICE_HOST");
}

std::string StoreConnector::failures() const {
  std::string text;
  for (const Route& route : connector_.routes()) {
    const std::string place = route.endpoint.text();
    const std::string why = route.handshake                 ? "something listens there but does not answer"
                            : !has_failed(route)            ? "no answer"
                            : route.error == Outcome::later ? "rank 0 is still in an earlier init"
                                                            : route.error.message();
    text += fmt::format("\n  {}: {}", place.empty() ? "its socket" : place, why);
  }
  for (const std::string& name : unresolved_) text += fmt::format("\n  {}: the name resolves to no address", name);
  return text;
}

}  // namespace colligo::bootstrap
