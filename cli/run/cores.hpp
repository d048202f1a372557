// Which CPUs each rank gets.
#pragma once

#include <sched.h>

#include <array>
#include <string>
#include <vector>

namespace colligo::cli {

using Cpus = std::vector<int>;

/// An affinity mask with room for the most CPUs that Linux supports.
using CpuMask = std::array<cpu_set_t, 8192 / CPU_SETSIZE>;
CpuMask mask_of(const Cpus& cpus);

/// The CPUs that this process may run on.
Cpus allowed_cpus();

/// Each local rank's CPUs from "list:0-7,104-111:8-15,112-119". Throws InvalidArgument.
std::vector<Cpus> parse_cpu_lists(const std::string& text);

/// "0-7,104-111".
std::string cpu_text(const Cpus& cpus);

/// Throws InvalidArgument unless the kernel would let a child run on all of these.
void require_usable(const std::vector<Cpus>& shares);

/// Groups hardware threads into physical cores, socket by socket.
std::vector<Cpus> physical_cores(const Cpus& cpus, const std::string& topology = "/sys/devices/system/cpu");

/// Each rank's contiguous share: whole cores if there are enough, else hardware threads. Empty if the ranks do not fit.
std::vector<Cpus> share_out(const std::vector<Cpus>& cores, int ranks);

}  // namespace colligo::cli
