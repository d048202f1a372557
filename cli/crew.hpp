// The ranks on this host, each with its environment, its cores and its streams.
#pragma once

#include <colligo/store.hpp>
#include <map>
#include <memory>

#include "ranks.hpp"
#include "relay.hpp"
#include "rendezvous/endpoint.hpp"
#include "spawner.hpp"

namespace colligo::cli {

/// This host's place in the job.
struct Post {
  int node = 0;
  int nodes = 1;
  int first_rank = 0;
  int size = 1;
  std::shared_ptr<Store> store;
  std::string token;
  std::string run_id;
  std::string master_address;
  int master_port = 0;
};

/// Binds a free port but does not listen: torch can still serve there, and the kernel offers it to nobody else.
Descriptor reserve_port(const rendezvous::Endpoint& where);

class Crew final : public Ranks {
 public:
  Crew(const Job& job, const Post& post, const Spawner& spawner, Relay& relay);

  std::vector<Ending> collect(pid_t earliest) override;
  void signal(int number) override;
  void dismiss(int status) override;

 private:
  const Post& post_;
  std::map<pid_t, int> ranks_;
};

}  // namespace colligo::cli
