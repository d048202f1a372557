#include "bootstrap/mpi.hpp"

#include <colligo/error.hpp>

#include "util/plugins.hpp"

namespace colligo::bootstrap {
namespace {

Plugin<MpiRendezvous> plugin;
MpiExit at_exit;

}  // namespace

MpiRendezvous& mpi_plugin() {
  MpiRendezvous& mpi = plugin.load("mpi");
  mpi.heed(at_exit);
  return mpi;
}

std::optional<MpiWorld> mpi_world(Duration timeout) {
  try {
    mpi_plugin();
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
  return mpi_plugin().world(timeout);
}

std::string mpi_broadcast(std::string from_rank_0, Duration timeout) {
  return mpi_plugin().broadcast(std::move(from_rank_0), timeout);
}

void before_mpi_holds_exit(void (*hook)()) { at_exit.hook = hook; }

void mpi_lost_a_process() { at_exit.lost_a_process = true; }

}  // namespace colligo::bootstrap
