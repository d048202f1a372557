// Runs a test's body on several ranks: real processes, or threads on one mapping under the thread sanitizer.
//
// TEST_HOSTS, such as "0,0,1", spreads the ranks of every job over hosts, repeating as needed. Those are pretend hosts
// that talk over loopback, unless TEST_NAMESPACES lists the file of a network namespace for each.
#pragma once

#include <gtest/gtest.h>

#include <colligo/colligo.hpp>
#include <functional>
#include <string>
#include <vector>

#include "comm/runtime.hpp"

namespace colligo::test {

using namespace std::chrono_literals;

struct Job {
  int size = 2;
  Duration timeout = 60s;  ///< Of init and of each call.
  std::optional<shm::Tuning> tuning{};
  std::vector<int> victims{};  ///< Ranks that must not end by themselves; they are killed once the others have.
  std::function<void(Options&)> adjust{};
  std::vector<int> hosts{};  ///< Instead of TEST_HOSTS.
};

/// Calls `body` on each rank with the options that would make it join. A failed expectation, an exception or a
/// crash on any rank fails the test.
void before_init(const Job& job, const std::function<void(const Options&)>& body);

/// `init`, on this rank's host.
Group join(const Options& options);

/// The host of each rank of `group`, or nothing if the order of a sum does not depend on them.
std::vector<int> hosts_of(const Group& group);

/// Calls `body` on each rank of a new group.
void on_ranks(const Job& job, const std::function<void(const Group&)>& body);

/// Returns once all of the job's ranks have called it as often, without the library.
void line_up();

/// The process of one of the job's ranks, once that has begun.
pid_t pid_of(int rank);

/// Returns once those ranks' processes have ended, and the news has had time to spread.
void await_ends(const std::vector<int>& ranks);

/// Returns once that rank's process is stopped.
void await_stop(int rank);

/// What was thrown, for tests to inspect.
struct Caught {
  std::string type;  ///< "Mismatch", "PeerLost", ...; "nothing" if the body returned.
  std::string text;
  std::vector<int> culprits;
};

Caught caught(const std::function<void()>& body);

/// Whether `body` throws an error of this type, with exactly these culprits and with `part` in its text.
testing::AssertionResult throws(const std::function<void()>& body, const std::string& type,
                                const std::vector<int>& culprits, const std::string& part);

/// Values that differ for each `seed` and each element.
std::vector<std::int32_t> pattern(std::size_t count, int seed);

}  // namespace colligo::test
