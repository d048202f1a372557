#include "mpi/finalize_barrier.hpp"

#include <sys/socket.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "util/settings.hpp"

namespace colligo::plugin {

std::optional<FinalizeBarrier> FinalizeBarrier::needed_by(const MpiLibrary& library) {
  const std::string version = describe(library.code);
  const auto mentions = [&](const char* words) { return version.find(words) != std::string::npos; };
  std::pair<int, int> release;
  const bool is_mpich = std::sscanf(version.c_str(), "MPICH Version: %d.%d", &release.first, &release.second) == 2;
  const bool hangs = is_mpich && release < std::pair(4, 2) && mentions("ch4:ucx");
  const auto socket = settings::read("PMI_FD");
  if (!hangs || !socket || mentions("--with-pmi") || settings::read("MPIR_CVAR_PMI_VERSION")) return std::nullopt;
  return FinalizeBarrier(std::atoi(socket->c_str()));
}

void FinalizeBarrier::wait_for_all() const {
  constexpr std::string_view request = "cmd=barrier_in\n";
  if (send(launcher_, request.data(), request.size(), MSG_NOSIGNAL) < 0) return;
  for (char last = 0; last != '\n';) {
    const ssize_t count = recv(launcher_, &last, 1, 0);
    if (count == 0 || (count < 0 && errno != EINTR)) return;
  }
}

}  // namespace colligo::plugin
