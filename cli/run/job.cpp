#include "run/job.hpp"

#include "bootstrap/socket_store.hpp"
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
  const auto store = bootstrap::serve_local_job(token);
  const Descriptor master_port = reserve_port(control::Endpoint::resolve(control::loopback, 0).front());
  const NodeAssignment assignment{.size = job.ranks,
                                  .store = store,
                                  .token = token,
                                  .run_id = random_token(),
                                  .master_address = control::loopback,
                                  .master_port = control::Endpoint::bound_to(master_port).port()};
  IoForwarder forwarder;
  LocalRanks local_ranks(job, assignment, spawner, forwarder);
  _exit(supervise(job, local_ranks, forwarder, signals));
}

[[noreturn]] void run_on_hosts(const Job& job, const Signals& signals) {
  IoForwarder forwarder;
  RemoteRanks remote_ranks(connect_agents(job, signals), forwarder);
  _exit(supervise(job, remote_ranks, forwarder, signals));
}

}  // namespace

int run_job(const Job& job) {
  fill_standard_streams();
  if (job.copy && job.copy->node > 0) return run_copy(job);
  return guard(
      [&](const Signals& signals) { job.hosts.empty() ? run_here(job, signals) : run_on_hosts(job, signals); });
}

}  // namespace colligo::cli
