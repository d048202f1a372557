#include "bootstrap/launchers.hpp"

#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <fstream>
#include <map>
#include <vector>

#include "bootstrap/entries.hpp"
#include "bootstrap/pals.hpp"
#include "bootstrap/scheduler_env.hpp"
#include "util/settings.hpp"

namespace colligo::bootstrap {
namespace {

using Names = std::vector<const char*>;

bool is_set(const char* name) { return settings::read(name).has_value(); }

/// Parses the first of `names` that is set as a non-negative integer, or throws InvalidArgument.
std::optional<int> number(const Names& names) {
  for (const char* name : names) {
    const auto text = settings::read(name);
    if (!text) continue;
    const auto value = parse_integer<int>(*text);
    if (value && *value >= 0) return value;
    throw InvalidArgument(fmt::format("{} must be a whole number, not {:?}", name, *text));
  }
  return std::nullopt;
}

std::string quote(const Names& names) {
  std::string text;
  for (const char* name : names) {
    if (const auto value = settings::read(name)) text += fmt::format("{}{}={}", text.empty() ? "" : " ", name, *value);
  }
  return text;
}

struct Launcher {
  const char* name;
  const char* rank;
  Names size;
  Names job;  // Variables whose values together identify a job.
  const char* store = nullptr;
  const char* local_size = nullptr;  // Ranks on this host.
  const char* hosts = nullptr;
  bool (*active)() = [] { return true; };      // An extra test for this launcher, once `rank` is set.
  bool starts_ranks_itself = false;            // It is the ranks' ancestor, so its pid can replace `job`.
  void (*complete)(Launch&) = [](Launch&) {};  // Fills in the fields that need more than one variable.
};

/// Whether srun started this process. A batch script or an interactive shell also has a task's variables, but its step
/// id is missing or is one of the reserved numbers.
bool in_slurm_step() {
  const auto step = settings::read("SLURM_STEP_ID");
  return step ? parse_integer<int>(*step).value_or(-1) >= 0 : settings::read("SLURM_PROCID") != "0";
}

void complete_srun(Launch& launch) {
  launch.first_host = [] {
    auto hosts = slurm_hosts("SLURM_STEP_NODELIST");
    // Rank 0 is on the first node of the list. With an arbitrary distribution it may be on any, since the list is still
    // sorted, so up to 64 nodes are candidates.
    const bool placed = settings::read("SLURM_DISTRIBUTION").value_or("").starts_with("arbitrary");
    hosts.resize(std::min<std::size_t>(hosts.size(), placed ? 64 : 1));
    std::vector<std::string> names;
    for (const ListedHost& host : hosts) std::ranges::copy(slurm_addresses(host.name), std::back_inserter(names));
    return names;
  };
}

std::vector<std::string> first_pbs_host() {
  const auto hosts = pbs_hosts();
  return hosts.empty() ? std::vector<std::string>() : std::vector{hosts.front().name};
}

void complete_torchrun(Launch& launch) {
  if (is_set("TORCHELASTIC_RUN_ID")) return;
  launch.by_hand = launch.job_is_port = true;
  // Ignores variables that say the job is on one host, because scripts written for one host set them wherever they run.
  if (launch.hosts <= 1) launch.hosts.reset();
  if (launch.local_size >= launch.size) launch.local_size.reset();
}

void complete_mpiexec(Launch& launch) {
  launch.serves_mpi = std::ranges::any_of(Names{"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"}, is_set);
}

/// Leaves MPI alone if PALS's file says all that is needed.
void complete_pals(Launch& launch) {
  const auto application = pals_application();
  if (!application) {
    complete_mpiexec(launch);
    launch.first_host = first_pbs_host;
    return;
  }
  launch.size = application->size;
  launch.hosts = application->hosts;
  launch.first_host = [] {
    const std::string name = pals_application().value_or(PalsApplication()).first_host;
    return is_set("SLURM_STEP_ID") ? slurm_addresses(name) : std::vector{name};
  };
}

/// Whether this is a task that PBS spawned, and not the job's script, which is task 1. Later tasks are numbered in
/// hexadecimal, with leading zeros.
bool in_pbs_task() {
  const std::string task = settings::read("PBS_TASKNUM").value_or("1");
  return task.substr(std::min(task.find_first_not_of('0'), task.size())) != "1";
}

/// pbsdsh starts one task for each line of the node file. PBS Pro gives a task only its host's index, which is the rank
/// only if each host has one line. Torque also gives the line's index, in PBS_VNODENUM.
void complete_pbsdsh(Launch& launch) {
  launch.first_host = first_pbs_host;
  const auto hosts = pbs_hosts();
  if (hosts.empty()) return;
  launch.hosts = static_cast<int>(hosts.size());
  launch.size = 0;
  for (const ListedHost& host : hosts) *launch.size += host.slots;
  if (launch.size != launch.hosts || is_set("PBS_VNODENUM")) launch.rank = number({"PBS_VNODENUM"});
}

/// The supported launchers, in the order in which they usually nest, innermost first.
std::vector<Launcher> known_launchers() {
  return {
      {.name = "colligo run",
       .rank = "RANK",
       .size = {"WORLD_SIZE"},
       .job = {settings::store},
       .store = settings::store,
       .hosts = "GROUP_WORLD_SIZE",
       .active = [] { return is_set(settings::store); }},
      {.name = "torchrun",
       .rank = "RANK",
       .size = {"WORLD_SIZE"},
       .job = {"MASTER_PORT", "TORCHELASTIC_RUN_ID"},
       .local_size = "LOCAL_WORLD_SIZE",
       .hosts = "GROUP_WORLD_SIZE",
       .active = [] { return is_set("WORLD_SIZE"); },
       .complete = complete_torchrun},
      {.name = "Open MPI",
       .rank = "OMPI_COMM_WORLD_RANK",
       .size = {"OMPI_COMM_WORLD_SIZE"},
       .job = {"PMIX_NAMESPACE", "PMIX_SERVER_URI2", "OMPI_MCA_ess_base_jobid",
               "OMPI_MCA_orte_precondition_transports"},
       .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE",
       .starts_ranks_itself = true,
       .complete = complete_mpiexec},
      {.name = "Hydra",
       .rank = "PMI_RANK",
       .size = {"PMI_SIZE"},
       .job = {},
       .local_size = "MPI_LOCALNRANKS",
       .active = [] { return is_set("MPI_LOCALNRANKS"); },
       .starts_ranks_itself = true,
       .complete = complete_mpiexec},
      {.name = "PALS",
       .rank = "PALS_RANKID",
       .size = {"PMI_SIZE", "WORLD_SIZE"},
       .job = {"PALS_APID"},
       .local_size = "PALS_LOCAL_SIZE",
       .starts_ranks_itself = true,
       .complete = complete_pals},
      {.name = "srun",
       .rank = "SLURM_PROCID",
       .size = {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"},
       .job = {"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"},
       .hosts = "SLURM_STEP_NUM_NODES",
       .active = in_slurm_step,
       .complete = complete_srun},
      {.name = "Flux",
       .rank = "FLUX_TASK_RANK",
       .size = {"FLUX_JOB_SIZE"},
       .job = {"FLUX_JOB_ID_PATH", "FLUX_JOB_ID"},
       .hosts = "FLUX_JOB_NNODES",
       .complete = complete_mpiexec},
      // Generic PMI and PMIx come after srun, PALS and Flux, which can set these variables too but say more.
      {.name = "a PMI launcher",
       .rank = "PMI_RANK",
       .size = {"PMI_SIZE"},
       .job = {"PMI_JOBID"},
       .starts_ranks_itself = true,
       .complete = complete_mpiexec},
      {.name = "a PMIx launcher",
       .rank = "PMIX_RANK",
       .size = {"WORLD_SIZE"},
       .job = {"PMIX_NAMESPACE"},
       .complete = complete_mpiexec},
      {.name = "pbsdsh",
       .rank = "PBS_NODENUM",
       .size = {"WORLD_SIZE"},
       .job = {"PBS_JOBID"},
       .active = in_pbs_task,
       .complete = complete_pbsdsh},
  };
}

/// An ancestor of this process, with its initial environment. That is empty if we may not read it.
class Ancestor {
 public:
  explicit Ancestor(int pid) : pid_(pid) {
    std::ifstream file(fmt::format("/proc/{}/environ", pid));
    for (std::string entry; std::getline(file, entry, '\0');) {
      const auto equals = entry.find('=');
      if (equals < entry.size() - 1) environment_.emplace(entry.substr(0, equals), entry.substr(equals + 1));
    }
  }

  int pid() const { return pid_; }

  Ancestor parent() const {
    std::ifstream file(fmt::format("/proc/{}/status", pid_));
    int parent = 0;
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with("PPid:\t")) parent = parse_integer<int>(line.substr(6)).value_or(0);
    }
    return Ancestor(parent);
  }

  bool agrees_on(const Names& names) const {
    return std::ranges::all_of(names, [&](const char* name) {
      const auto entry = environment_.find(name);
      return settings::read(name) == (entry == environment_.end() ? std::nullopt : std::optional(entry->second));
    });
  }

  /// Whether this ancestor started with the same values of `launcher`'s variables as ours. If so, `launcher` is further
  /// up.
  bool runs_under(const Launcher& launcher) const {
    // `colligo run` shares its other variables with torchrun.
    if (launcher.store != nullptr) return agrees_on({launcher.store});
    return agrees_on({launcher.rank}) && agrees_on(launcher.size) && agrees_on(launcher.job);
  }

 private:
  int pid_;
  std::map<std::string, std::string> environment_;
};

/// Returns the innermost of `launchers`, and its pid. Variables are inherited, so they alone do not show how launchers
/// nest. This walks up the process tree, and picks the first launcher whose variables differ in an ancestor.
std::pair<const Launcher*, int> innermost(const std::vector<Launcher>& launchers) {
  // The loop ends above pid 1 at the latest, where the environment is empty.
  for (Ancestor ancestor(getppid());; ancestor = ancestor.parent()) {
    for (const Launcher& launcher : launchers) {
      if (!ancestor.runs_under(launcher)) return {&launcher, ancestor.pid()};
    }
  }
}

/// The ancestor that made the socket PMI_FD, which is the launcher's process on this host; or `otherwise`. This does
/// not need the ancestors' environments, which a container hides.
int pmi_server(int otherwise) {
  ucred peer{};
  socklen_t length = sizeof peer;
  const int socket = parse_integer<int>(settings::read("PMI_FD").value_or("")).value_or(-1);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) return otherwise;
  for (Ancestor ancestor(getppid()); ancestor.pid() > 1; ancestor = ancestor.parent()) {
    if (ancestor.pid() == peer.pid) return peer.pid;
  }
  return otherwise;
}

Launch describe(const Launcher& launcher, int pid) {
  Launch launch{launcher.name, number({launcher.rank}), number(launcher.size)};
  launch.job = quote(launcher.job);
  if (launch.job.empty() && launcher.starts_ranks_itself) {
    launch.job = quote({"MASTER_PORT"});
    launch.job_is_port = true;
    pid = pmi_server(pid);
    if (pid > 1) launch.parent = fmt::format("process {}", pid);
  }
  if (launcher.store != nullptr) launch.store = settings::read(launcher.store).value_or("");
  if (launcher.hosts != nullptr) launch.hosts = number({launcher.hosts});
  if (launcher.local_size != nullptr) launch.local_size = number({launcher.local_size});
  launcher.complete(launch);
  return launch;
}

}  // namespace

Launch find_launch() {
  std::vector<Launcher> launchers = known_launchers();
  std::erase_if(launchers, [](const Launcher& launcher) { return !is_set(launcher.rank) || !launcher.active(); });
  if (launchers.empty()) {  // Some of torchrun's variables may still complete the caller's options.
    return {.launcher = "",
            .rank = number({"RANK"}),
            .size = number({"WORLD_SIZE"}),
            .job = quote({"MASTER_PORT"}),
            .job_is_port = true,
            .by_hand = true};
  }
  const auto [launcher, pid] = innermost(launchers);
  Launch launch = describe(*launcher, pid);
  // Prefers the outer launcher if "torchrun" is only a wrapper script that copied that launcher's rank and size into
  // RANK and WORLD_SIZE.
  const bool names_no_host = launch.by_hand && !(is_set("MASTER_ADDR") && is_set("MASTER_PORT"));
  if (names_no_host && launchers.size() > 1) {
    launchers.erase(launchers.begin() + (launcher - launchers.data()));
    const auto [outer, outer_pid] = innermost(launchers);
    Launch wrapped = describe(*outer, outer_pid);
    if (!wrapped.size) wrapped.size = launch.size;
    if (wrapped.rank == launch.rank && wrapped.size == launch.size) return wrapped;
  }
  return launch;
}

}  // namespace colligo::bootstrap
