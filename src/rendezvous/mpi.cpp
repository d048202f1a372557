#include "rendezvous/mpi.hpp"

#include <colligo/error.hpp>

#include "base/plugins.hpp"

namespace colligo::rendezvous {
namespace {

Plugin<MpiMeeting> plugin;

}  // namespace

MpiMeeting& mpi_plugin() { return plugin.load("mpi"); }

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

void mpi_lost_a_process() {
  if (MpiMeeting* mpi = plugin.loaded()) mpi->lost_a_process();
}

}  // namespace colligo::rendezvous
