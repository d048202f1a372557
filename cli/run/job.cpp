#include "run/job.hpp"

#include "run/agent.hpp"
#include "run/guard.hpp"
#include "run/local_ranks.hpp"
#include "run/remote_ranks.hpp"
#include "run/supervisor.hpp"
#include "util/process.hpp"

namespace colligo::cli {
namespace {

[[noreturn]] void run_here(const Job& job, const Signals& signals) {
  const Spawner spawner(signals);
  const std::string token = random_token();
  const auto store = tcp_store({.address = rendezvous::loopback, .serve = true, .token = token});
  const Descriptor master_port = reserve_port(rendezvous::Endpoint::resolve(rendezvous::loopback, 0).front());
  const Post post{.size = job.ranks,
                  .store = store,
                  .token = token,
                  .run_id = random_token(),
                  .master_address = rendezvous::loopback,
                  .master_port = rendezvous::Endpoint::bound_to(master_port).port()};
  Relay relay;
  Crew crew(job, post, spawner, relay);
  _exit(supervise(job, crew, relay, signals));
}

[[noreturn]] void run_on_hosts(const Job& job, const Signals& signals) {
  Relay relay;
  Fleet fleet(muster(job, signals), relay);
  _exit(supervise(job, fleet, relay, signals));
}

}  // namespace

int run_job(const Job& job) {
  fill_standard_streams();
  if (job.copy && job.copy->node > 0) return run_copy(job);
  return guard(
      [&](const Signals& signals) { job.hosts.empty() ? run_here(job, signals) : run_on_hosts(job, signals); });
}

}  // namespace colligo::cli
