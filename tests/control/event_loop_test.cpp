#include "control/event_loop.hpp"

#include <atomic>
#include <colligo/store.hpp>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <thread>

#include "bootstrap/support.hpp"
#include "control/rpc_server.hpp"
#include "util/process.hpp"

namespace colligo::control {
namespace {

using namespace std::chrono_literals;
using bootstrap::ample;

int control_threads() {
  int count = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    count += name.starts_with("colligo-") ? 1 : 0;
  }
  return count;
}

/// Returns once the control thread has run all that was due before the call.
void drain() {
  Strand strand;
  const std::lock_guard lock(strand);
  int runs = 0;
  Event event(strand, [&] { ++runs; });
  for (int round = 1; round <= 2; ++round) {
    event.schedule(1ms);
    EXPECT_TRUE(strand.wait(Deadline(ample), [&] { return runs == round; }));
  }
}

bool control_threads_become(int count) {
  for (const Deadline deadline(10s); control_threads() != count && !deadline.passed();)
    std::this_thread::sleep_for(1ms);
  return control_threads() == count;
}

TEST(EventLoop, OneThreadServesEveryUserAndEndsWithTheLast) {
  {
    const auto first = tcp_store({.serve = true});
    const auto second = tcp_store({.serve = true});
    const ConnectionManager connections({0, "job", "secret", ample});
    const RpcServer server("colligo-test-" + random_token(), {});
    first->set("key", "value", ample);
    EXPECT_TRUE(control_threads_become(1));
  }
  EXPECT_TRUE(control_threads_become(0));
}

TEST(EventLoop, AWatchRepeatsWhileItsDescriptorIsReady) {
  const EventFd ready;
  Strand strand;
  const std::lock_guard lock(strand);
  int runs = 0;
  Event event(strand, [&] {
    if (++runs == 5) ready.clear();
  });
  ready.notify();
  event.watch(ready.get(), POLLIN);
  EXPECT_TRUE(strand.wait(Deadline(ample), [&] { return runs >= 5; }));
}

TEST(EventLoop, NoActionRunsOnceItsEventIsDestroyedOrItsStrandStopped) {
  const EventFd ready;
  ready.notify();
  for (int round = 0; round < 40; ++round) {
    Strand strand;
    std::atomic<int> runs = 0;  // Orders nothing.
    std::unique_lock lock(strand);
    Event event(strand, [&] { ++runs; });
    event.watch(ready.get(), POLLIN);
    event.schedule(0s);
    event.notify();
    if (round % 4 < 2) strand.wait(Deadline(ample), [&] { return runs > 0; });
    if (round % 2 == 0) event = {};
    lock.unlock();
    if (round % 2 == 1) strand.stop();
    const int before = runs;
    drain();
    EXPECT_EQ(runs, before);
  }
}

TEST(EventLoop, SurvivesAnActionThatThrows) {
  Strand strand;
  const std::lock_guard lock(strand);
  bool ran = false;
  const Event failing(strand, [] { throw std::bad_alloc(); });
  const Event next(strand, [&] { ran = true; });
  failing.notify();
  next.notify();
  EXPECT_TRUE(strand.wait(Deadline(ample), [&] { return ran; }));
}

#ifndef __SANITIZE_THREAD__  // It allows no new thread in the child of a process that has several.
TEST(EventLoop, AForkedChildStartsItsOwn) {
  const auto parents = tcp_store({.serve = true});
  bootstrap::Process([] { EXPECT_EQ(tcp_store({.serve = true})->add("n", 3, ample), 3); }).join();
  EXPECT_EQ(parents->add("n", 4, ample), 4);
}
#endif

TEST(EventLoop, AStoreIsLostWithItsProcessThoughAForkedChildLivesOn) {
  const bootstrap::ReservedPort port;
  const EventFd release;
  bootstrap::Process server([&] {
    const auto store = tcp_store({.port = port.number, .serve = true});
    store->wait("connected", ample);
    if (fork() == 0) {
      pollfd watched{release.get(), POLLIN, 0};
      _exit(poll(&watched, 1, 60'000) == 1 ? 0 : 1);
    }
    store->set("forked", "", ample);
    pause();
  });
  const auto client = tcp_store({.port = port.number});
  client->set("connected", "", ample);
  client->wait("forked", ample);
  server.kill();
  bootstrap::expect_error<PeerLost>("lost", [&] { client->get("never", 30s); });
  release.notify();
}

}  // namespace
}  // namespace colligo::control
