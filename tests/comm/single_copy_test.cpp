// Long messages that the receiver reads from the sender's memory.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <random>
#include <thread>

#include "support/bare_protocol.hpp"
#include "support/ranks.hpp"
#include "transport/shm/remote_memory.hpp"

namespace colligo::test {
namespace {

constexpr std::size_t count = 700'001;  // Several slices, and a part of one.
static_assert(count * sizeof(int) >= shm::Tuning{}.least_single_copy);

/// A job that uses the single copy, whichever processor runs the test.
Job job_of(int size) { return {.size = size, .tuning = shm::Tuning::choose(size, {.is_amd = false})}; }

/// Lets the other ranks read this process under Yama too.
void allow_readers() { prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); }

/// Makes `process_vm_readv` fail in all of this process's threads, as it does in many containers.
void deny_reading() {
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog filter{rules.size(), rules.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter), 0);
}

TEST(SingleCopy, AReaderSeesWhetherItHasTheRightProcessAtTheRightTime) {
  const std::vector<int> data = pattern(1000, 1);
  std::vector<int> copy(990);
  shm::Exposure exposure;
  const shm::RemoteBuffer first = exposure.begin(data.data());
  EXPECT_TRUE(first.is_exposed());
  EXPECT_TRUE(first.read(10 * sizeof(int), std::as_writable_bytes(std::span(copy))));
  EXPECT_TRUE(std::ranges::equal(copy, std::span(data).subspan(10)));
  exposure.end();
  EXPECT_FALSE(first.is_exposed());

  // A later message may have its key at the same address. So may another process that has the pid in its namespace.
  const shm::RemoteBuffer second = exposure.begin(data.data());
  EXPECT_TRUE(second.is_exposed());
  EXPECT_FALSE(first.is_exposed());

  // In a PID namespace the pid may name the reader itself, whose copy of the `RemoteBuffer` must not pass as the key.
  shm::RemoteBuffer own_copy = second;
  own_copy.key_address = reinterpret_cast<std::uintptr_t>(&own_copy.inverted_key);
  EXPECT_FALSE(own_copy.is_exposed());
}

TEST(SingleCopy, TheSenderSeesHowFarItsReceiverHasGot) {
  const shm::Segment memory = shm::map_memory(shm::create_memory(shm::RingLayout(nullptr, 1).bytes()));
  const std::vector members{0};
  std::vector<int> data = pattern(count, 1);
  std::vector<int> received(count);
  IdleRequest send({p2p::Operation::send, 0, 0, data, {}, {}});
  IdleRequest recv({p2p::Operation::recv, 0, 0, received, {}, {}});
  PlainContext context(0, members);
  p2p::Protocol protocol({0, 1, members, {memory.get(), 1}});
  protocol.open(context);
  protocol.connect(context, {context.id()});
  for (IdleRequest* request : {&send, &recv}) {
    protocol.add(context, *request);
    protocol.start(*request);
  }

  // The hang detector blames a receiver if the send has not moved.
  while (recv.moved == 0) protocol.progress();
  const std::size_t first_slice = recv.moved;
  protocol.progress();
  EXPECT_EQ(send.moved, first_slice);
  EXPECT_EQ(send.stage, p2p::Request::Stage::announced);
  while (protocol.has_pending()) protocol.progress();
  EXPECT_FALSE(send.error);
  EXPECT_EQ(received, data);
}

TEST(SingleCopy, NeedsNoHelpFromTheSender) {
  on_ranks(job_of(2), [](const Group& world) {
    allow_readers();
    const int peer = 1 - world.rank();
    const std::vector<int> mine = pattern(count, world.rank());
    std::vector<int> theirs(count);
    const Work send = world.send_async(mine, peer);
    if (world.rank() == 0) {
      raise(SIGSTOP);
      world.recv(theirs, peer);
    } else {
      await_stop(0);
      EXPECT_EQ(caught([&] { world.recv(theirs, peer); }).type, "nothing");
      kill(pid_of(0), SIGCONT);
    }
    send.wait();
    EXPECT_EQ(theirs, pattern(count, peer));
  });
}

TEST(SingleCopy, GivesWayToTwoCopiesWhenTheKernelRefuses) {
  on_ranks(job_of(3), [](const Group& world) {
    allow_readers();
    const int left = (world.rank() + 2) % 3;
    for (int round = 0; round < 4; ++round) {
      if (round == world.rank()) deny_reading();
      const std::vector<int> mine = pattern(count, 3 * round + world.rank());
      std::vector<int> theirs(count);
      world.sendrecv(mine, (world.rank() + 1) % 3, theirs, left);
      ASSERT_EQ(theirs, pattern(count, 3 * round + left));
    }
  });
}

TEST(SingleCopy, NeverDeliversWhatWasWrittenAfterTheSendFailed) {
  on_ranks(job_of(2), [](const Group& world) {
    allow_readers();
    std::mt19937 random(7);
    const std::vector<int> expected = pattern(count, 0);
    for (int round = 0; round < 100; ++round) {
      const Group group = world.subgroup({0, 1});
      std::vector<int> data = pattern(count, world.rank());
      std::vector<int> received(count);
      line_up();
      const Work send = group.send_async(data, 1 - world.rank());
      if (world.rank() == 0) {
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
        group.abort("the test says so");
        caught([&] { send.wait(); });
        std::ranges::fill(data.rbegin(), data.rend(), -1);
      } else {
        const Caught outcome = caught([&] { group.recv(received, 0); });
        EXPECT_TRUE(outcome.type == "Aborted" || (outcome.type == "nothing" && received == expected)) << outcome.text;
        caught([&] { send.wait(); });
      }
      line_up();
    }
  });
}

}  // namespace
}  // namespace colligo::test
