#include "util/process.hpp"

#include <fmt/core.h>
#include <pthread.h>
#include <sys/random.h>
#include <sys/utsname.h>

#include <array>
#include <colligo/error.hpp>
#include <csignal>
#include <cstdint>
#include <system_error>

#include "util/descriptor.hpp"
#include "util/library_threads.hpp"

namespace colligo {
namespace {

thread_local bool library_thread = false;

}  // namespace

unsigned ForkGuard::forks = 0;
const int ForkGuard::fork_handler = pthread_atfork(nullptr, nullptr, [] { ++forks; });

std::thread start_thread(const char* name, std::function<void()> body) {
  // Blocks signals in the calling thread while it creates the new one, which inherits the mask. If the new thread set
  // its own mask, a signal could reach it first.
  struct Blocked {
    sigset_t previous{};
    Blocked() {
      sigset_t all;
      sigfillset(&all);
      for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
      pthread_sigmask(SIG_SETMASK, &all, &previous);
    }
    ~Blocked() { pthread_sigmask(SIG_SETMASK, &previous, nullptr); }
  } const blocked;
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      library_thread = true;
      const LibraryThreadMark mark;
      body();
    });
  } catch (const std::system_error& error) {
    throw Error(fmt::format("cannot start a thread: {}", error.what()));
  }
}

bool on_library_thread() { return library_thread; }

void finish_thread(std::thread& thread) {
  if (!thread.joinable()) return;
  if (thread.get_id() == std::this_thread::get_id()) {
    thread.detach();
  } else {
    thread.join();
  }
}

std::string host_name() {
  utsname system{};
  checked(uname(&system), "read the host name");
  return system.nodename;
}

std::string random_token() {
  std::array<std::uint64_t, 2> bits{};
  checked(getrandom(bits.data(), sizeof bits, 0), "get random bits");
  return fmt::format("{:016x}{:016x}", bits[0], bits[1]);
}

}  // namespace colligo
