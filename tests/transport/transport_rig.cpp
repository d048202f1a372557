#include "transport/transport_rig.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <numeric>
#include <thread>

#include "bootstrap/mpi.hpp"
#include "transport/plugins.hpp"
#include "transport/tcp/tcp.hpp"
#include "util/deadline.hpp"
#include "util/descriptor.hpp"
#include "util/digest.hpp"

namespace colligo::test {
namespace {

using namespace std::chrono_literals;

constexpr Duration patience = 60s;

void be_end(int rank, int size, const std::string& path, const std::function<void(End&)>& body) {
  SCOPED_TRACE(fmt::format("end {}", rank));
  try {
    End end(rank, size, file_store(path));
    if (tested_transport() == Backend::tcp) end.start_connections();
    body(end);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "uncaught: " << error.what();
  }
}

}  // namespace

Backend tested_transport() { return backend_named(settings::read("TEST_TRANSPORT").value_or("tcp")); }

std::unique_ptr<transport::Transport> End::open_tcp(const std::string& key) {
  if (multiplexer_) return multiplexer_->open(Digest().add(key).value(), {});
  return std::make_unique<transport::TcpTransport>(connections_, Digest().add(key).value(), rank,
                                                   transport::TcpTransport::Mode::messages);
}

void End::start_connections() {
  connections_ =
      std::make_shared<control::ConnectionManager>(control::ConnectionManager::Setup{rank, "job", "secret", patience});
  tell(fmt::format("port/{}", rank), std::to_string(connections_->port()));
  std::vector<control::PeerAddress> peer_addresses(size);
  for (int other = 0; other < size; ++other) {
    peer_addresses[other] = {other, std::stoi(hear(fmt::format("port/{}", other))), {"127.0.0.1"}};
  }
  connections_->set_peer_addresses(std::move(peer_addresses));
  if (settings::read("TEST_MULTIPLEXED"))
    multiplexer_ = std::make_unique<transport::TcpMultiplexer>(connections_, rank);
}

std::unique_ptr<transport::Transport> End::open(std::vector<int> members) {
  if (members.empty()) {
    members.resize(size);
    std::iota(members.begin(), members.end(), 0);
  }
  std::string key = fmt::to_string(fmt::join(members, ","));
  key += fmt::format("/{}", turns_[key]++);
  const Backend transport = tested_transport();
  auto instance =
      transport == Backend::tcp ? open_tcp(key) : transport::open_transport(transport, {.reachable_at = "127.0.0.1"});
  tell(fmt::format("{}/{}", key, rank), instance->address());
  std::vector<std::string> addresses(members.size());
  std::ranges::transform(members, addresses.begin(),
                         [&](int member) { return hear(fmt::format("{}/{}", key, member)); });
  instance->connect(addresses, static_cast<int>(std::ranges::find(members, rank) - members.begin()));
  return instance;
}

void End::tell(const std::string& key, const std::string& value) { store_->set(key, value, patience); }

std::string End::hear(const std::string& key) { return store_->get(key, patience); }

void End::line_up() {
  const std::string key = fmt::format("line/{}", turns_["line"]++);
  if (store_->add(key + "/count", 1, patience) == size) tell(key);
  hear(key);
}

void on_ends(int size, const std::function<void(End&)>& body, int victim) {
  const Descriptor file(memfd_create("store", 0));
  const std::string path = fmt::format("/proc/{}/fd/{}", getpid(), file.get());
  if (tested_transport() == Backend::mpi) {
    const auto world = bootstrap::mpi_world(patience).value_or(bootstrap::MpiWorld());
    ASSERT_GE(world.size, size) << "start this program with mpirun";
    const std::string shared = bootstrap::mpi_broadcast(path, patience);
    End everyone(world.rank, world.size, file_store(shared));
    if (world.rank < size) be_end(world.rank, size, shared, body);
    for (int rank = 0; rank < world.size; ++rank) {
      if (rank == world.rank) everyone.tell(fmt::format("ended/{}", rank));
      everyone.hear(fmt::format("ended/{}", rank));
    }
    return;
  }

  std::fflush(nullptr);
  std::vector<pid_t> pids;
  for (int rank = 0; rank < size; ++rank) {
    if (pids.emplace_back(fork()) != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    be_end(rank, size, path, body);
    std::exit(testing::Test::HasFailure() ? 1 : 0);
  }
  for (int left = size; left > 0; --left) {
    int status = 0;
    const auto ended = std::ranges::find(pids, wait(&status));
    const auto rank = ended - pids.begin();
    *ended = 0;
    if (status == (rank == victim ? SIGKILL : 0)) continue;
    ADD_FAILURE() << "the wait status of end " << rank << " is " << status;
    for (const pid_t pid : pids) {
      if (pid > 0) kill(pid, SIGKILL);
    }
  }
}

void drive(transport::Transport& instance, const std::function<bool()>& goal) {
  for (const Deadline deadline(patience); !goal();) {
    if (deadline.passed()) throw std::runtime_error("the channel is stuck");
    if (instance.progress() || goal()) continue;
    pollfd armed{instance.arm(), POLLIN, 0};
    if (armed.fd == transport::Transport::silent) std::this_thread::sleep_for(50us);
    if (armed.fd == transport::Transport::several) instance.sleep(deadline.left());
    if (armed.fd >= 0 && poll(&armed, 1, static_cast<int>(patience / 1ms)) == 0) {
      throw std::runtime_error("the channel's descriptor never became readable");
    }
  }
}

testing::AssertionResult completes(transport::Transport& instance, const transport::Request& request) {
  drive(instance, [&] { return request.state != transport::Request::State::pending; });
  return testing::AssertionResult(request.state == transport::Request::State::done) << request.reason;
}

}  // namespace colligo::test
