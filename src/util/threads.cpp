#include "util/threads.hpp"

#include <fmt/core.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <limits>
#include <string>

#include "util/digest.hpp"
#include "util/library_threads.hpp"

namespace colligo {
namespace {

/// The value of `field` in a status file of /proc. Empty if there is none.
std::string status_field(const std::string& folder, const std::string& field) {
  std::ifstream status(folder + "/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field + ":\t")) return line.substr(field.size() + 2);
  }
  return {};
}

bool is_in_private_mapping(std::uint64_t address) {
  std::ifstream maps("/proc/self/maps");
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  char dash = 0;
  for (std::string permissions; maps >> std::hex >> begin >> dash >> end >> permissions;) {
    if (begin <= address && address < end) return permissions.ends_with('p');
    maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return false;
}

}  // namespace

bool is_stopped(pid_t process) {
  const std::string state = status_field(fmt::format("/proc/{}", process), "State");
  return state.starts_with('T') || state.starts_with('t');
}

bool is_idle(pid_t thread) {
  // The file holds the number and the arguments of the system call that the thread sleeps in, or else "running".
  std::ifstream call(fmt::format("/proc/self/task/{}/syscall", thread));
  long number = 0;
  std::uint64_t address = 0;
  std::uint64_t operation = 0;
  std::uint64_t value = 0;
  std::uint64_t timeout = 0;
  if (!(call >> number >> std::hex >> address >> operation >> value >> timeout) || number != SYS_futex) return false;
  const int command = static_cast<int>(operation) & FUTEX_CMD_MASK;
  if ((command != FUTEX_WAIT && command != FUTEX_WAIT_BITSET) || timeout != 0) return false;
  // `pthread_join` and `std::future` leave out the flag, though their futexes are private too.
  return (operation & FUTEX_PRIVATE_FLAG) != 0 || is_in_private_mapping(address);
}

std::optional<std::uint64_t> digest_of_idle_threads(const std::set<pid_t>& except) {
  Digest digest;
  std::error_code error;
  for (std::filesystem::directory_iterator task("/proc/self/task", error), end; !error && task != end;
       task.increment(error)) {
    const pid_t thread = std::stoi(task->path().filename());
    if (except.contains(thread) || LibraryThreadMark::is_on(thread)) continue;
    // The server of torch's TCPStore sleeps in epoll, but makes no call and wakes no thread that sleeps on a futex.
    if (status_field(task->path(), "Name").starts_with("pt_tcpstore")) continue;
    if (!is_idle(thread)) return std::nullopt;
    digest.add(thread).add(status_field(task->path(), "voluntary_ctxt_switches"));
  }
  return error ? std::nullopt : std::optional(digest.value());
}

}  // namespace colligo
