#include "support/ranks.hpp"

#include <fcntl.h>
#include <sanitizer/lsan_interface.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <thread>

#include "comm/communicator.hpp"
#include "util/settings.hpp"

#ifdef __SANITIZE_THREAD__
// Accesses that libraries which are not instrumented put in order, where the sanitizer cannot see it. Under its own
// locks, glibc frees a finished thread's storage, and lists the name of a library that another thread has loaded.
// libstdc++ frees an exception when its count of references reaches zero.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:_dl_deallocate_tls\n"
         "race:dl_iterate_phdr_cb\n"
         "race:std::__exception_ptr::exception_ptr::_M_release\n"
         "race:colligo::Error::~Error\n";
}
#endif

namespace colligo::test {
namespace {

#ifdef __SANITIZE_THREAD__
constexpr bool ranks_are_threads = true;
#else
constexpr bool ranks_are_threads = false;
#endif

struct Line {
  std::atomic<int> arrivals;
  int size;
  std::array<std::atomic<pid_t>, 1024> pids;
};
Line* line = nullptr;
const Job* running = nullptr;

std::vector<std::string> list_in(const char* variable) {
  std::vector<std::string> items;
  std::istringstream text(settings::read(variable).value_or(""));
  for (std::string item; std::getline(text, item, ',');) items.push_back(item);
  return items;
}

int host_of(int rank) {
  if (!running->hosts.empty()) return running->hosts.at(rank);
  static const std::vector<std::string> hosts = list_in("TEST_HOSTS");
  return hosts.empty() ? 0 : std::stoi(hosts[rank % hosts.size()]);
}

shm::Segment map_once(const Descriptor& memory) {
  static std::mutex mutex;
  static std::map<ino_t, std::weak_ptr<std::byte>> mapped;
  struct stat status {};
  fstat(memory.get(), &status);
  const std::lock_guard lock(mutex);
  shm::Segment segment = mapped[status.st_ino].lock();
  if (!segment) mapped[status.st_ino] = segment = shm::map_memory(memory);
  return segment;
}

void be_rank(const Job& job, int rank, const std::string& path, const std::function<void(const Options&)>& body) {
  SCOPED_TRACE("rank " + std::to_string(rank) + " of " + std::to_string(job.size));
  line->pids.at(rank) = getpid();
  try {
    if (const auto namespaces = list_in("TEST_NAMESPACES"); !namespaces.empty() && job.hosts.empty()) {
      const Descriptor space(open(namespaces.at(host_of(rank)).c_str(), O_RDONLY));
      checked(setns(space.get(), CLONE_NEWNET), "enter a network namespace");
    }
    Options options{.rank = rank, .size = job.size, .store = file_store(path), .timeout = job.timeout};
    if (job.adjust) job.adjust(options);
    body(options);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "uncaught: " << error.what();
  }
}

void as_processes(const Job& job, const std::function<void(int)>& run) {
  std::fflush(nullptr);
  std::vector<pid_t> pids;
  for (int rank = 0; rank < job.size; ++rank) {
    pids.push_back(fork());
    ASSERT_GE(pids.back(), 0);
    if (pids.back() > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    run(rank);
    bool failed = testing::Test::HasFailure();
#ifdef __SANITIZE_ADDRESS__
    failed = failed || __lsan_do_recoverable_leak_check() != 0;
#endif
    std::fflush(nullptr);
    _exit(failed ? 1 : 0);
  }
  for (const bool victims : {false, true}) {
    for (int rank = 0; rank < job.size; ++rank) {
      if ((std::ranges::count(job.victims, rank) > 0) != victims) continue;
      if (victims) kill(pids[rank], SIGKILL);
      int status = 0;
      waitpid(pids[rank], &status, 0);
      EXPECT_EQ(status, victims ? SIGKILL : 0) << "the wait status of rank " << rank;
    }
  }
}

/// One that has been reaped counts as a zombie.
void await_state(int rank, char wanted) {
  for (const Deadline deadline(60s); !deadline.passed(); std::this_thread::sleep_for(1ms)) {
    std::string pid;
    std::string name;
    char state = 'Z';
    std::ifstream("/proc/" + std::to_string(line->pids.at(rank)) + "/stat") >> pid >> name >> state;
    if (state == wanted) return;
  }
  throw std::runtime_error("a rank never reached the state that was awaited");
}

}  // namespace

void before_init(const Job& job, const std::function<void(const Options&)>& body) {
  const Descriptor file = shm::create_memory(0);
  const std::string path = "/proc/self/fd/" + std::to_string(file.get());
  line = static_cast<Line*>(mmap(nullptr, sizeof(Line), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  line->size = job.size;
  running = &job;
  if (!settings::read("TEST_NAMESPACES")) setenv(settings::interface, "lo", 1);

  const auto run = [&](int rank) { be_rank(job, rank, path, body); };
  if (ranks_are_threads) {
    std::vector<std::jthread> threads(job.size);
    for (int rank = 0; rank < job.size; ++rank) threads[rank] = std::jthread(run, rank);
  } else {
    as_processes(job, run);
  }
  munmap(line, sizeof(Line));
}

Group join(const Options& options) {
  return comm::init(options, {.map = ranks_are_threads ? map_once : shm::map_memory,
                              .tuning = running->tuning,
                              .machine = std::to_string(host_of(options.rank.value_or(0)))});
}

std::vector<int> hosts_of(const Group& group) {
  Options options;
  if (running->adjust) running->adjust(options);
  if (options.placement_invariant || group.on_one_host()) return {};
  std::vector<int> hosts = group.members();
  for (int& host : hosts) host = host_of(host);
  return hosts;
}

void on_ranks(const Job& job, const std::function<void(const Group&)>& body) {
  before_init(job, [&](const Options& options) { body(join(options)); });
}

void line_up() {
  const int goal = (line->arrivals++ / line->size + 1) * line->size;
  for (const Deadline deadline(60s); line->arrivals < goal; std::this_thread::sleep_for(200us)) {
    if (deadline.passed()) throw std::runtime_error("a rank never lined up");
  }
}

pid_t pid_of(int rank) { return line->pids.at(rank); }

void await_ends(const std::vector<int>& ranks) {
  for (const int rank : ranks) await_state(rank, 'Z');
  std::this_thread::sleep_for(300ms);
}

void await_stop(int rank) { await_state(rank, 'T'); }

Caught caught(const std::function<void()>& body) {
  try {
    body();
    return {"nothing", "", {}};
  } catch (const Error& error) {
    const auto is = [&]<class Type>(Type*) { return dynamic_cast<const Type*>(&error) != nullptr; };
    const char* type = is(static_cast<InvalidArgument*>(nullptr)) ? "InvalidArgument"
                       : is(static_cast<Mismatch*>(nullptr))      ? "Mismatch"
                       : is(static_cast<Unresponsive*>(nullptr))  ? "Unresponsive"
                       : is(static_cast<PeerLost*>(nullptr))      ? "PeerLost"
                       : is(static_cast<Timeout*>(nullptr))       ? "Timeout"
                       : is(static_cast<Aborted*>(nullptr))       ? "Aborted"
                                                                  : "Error";
    return {type, error.what(), error.culprits()};
  } catch (const std::exception& error) {
    return {"other", error.what(), {}};
  }
}

testing::AssertionResult throws(const std::function<void()>& body, const std::string& type,
                                const std::vector<int>& culprits, const std::string& part) {
  const Caught got = caught(body);
  if (got.type == type && got.culprits == culprits && got.text.find(part) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "threw " << got.type << ", blaming " << testing::PrintToString(got.culprits)
                                     << ": " << got.text;
}

std::vector<std::int32_t> pattern(std::size_t count, int seed) {
  std::vector<std::int32_t> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = static_cast<std::int32_t>(i * 31 % 1'000'003) + seed * 7 + 1;
  return values;
}

}  // namespace colligo::test
