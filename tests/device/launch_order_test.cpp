// Launches of different groups reach a device in the order in which the program made the calls.
#include <random>
#include <thread>

#include "device/rig.hpp"

namespace colligo::test {
namespace {

/// Makes each all_reduce take a random time to get into the vendor's library, so that threads overtake each other.
void delay_launches_at_random(int rank) {
  static std::atomic<unsigned> seed = 1000 * rank;
  static auto& library = device::vendor(platform().vendor);
  static const auto original = library.all_reduce;
  static std::once_flag once;  // Ranks may be threads.
  std::call_once(once, [] {
    library.all_reduce = [](auto... arguments) {
      std::this_thread::sleep_for(1ms * (std::mt19937(seed++)() % 4));
      return original(arguments...);
    };
  });
}

TEST_F(Vendor, GroupsLaunchInProgramOrder) {
  on_devices(platform().vendor, {}, [](const Group& world, Gpu& gpu) {
    const std::array groups{world, world.subgroup({0, 1}), world.subgroup({1, 0})};
    delay_launches_at_random(world.rank());
    std::vector<Buffer> buffers(30);
    for (std::size_t i = 0; i < buffers.size(); ++i) buffers[i] = gpu.upload(pattern(few + i, world.rank()));

    // The first round also connects. Every fifth call blocks, as tensor parallelism's do among FSDP's.
    std::vector<Work> works;
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      const Group& group = groups[i % groups.size()];
      i % 5 == 4 ? group.all_reduce(buffers[i]) : works.push_back(group.all_reduce_async(buffers[i]));
    }
    for (const Work& work : works) work.wait();
    for (const Buffer& buffer : buffers) EXPECT_EQ(gpu.download(buffer), sum_of_patterns(buffer.count, 2));
  });
}

TEST_F(Vendor, ARankThatWaitsForAnEarlierLaunchOfItsOwnIsNamed) {
  on_devices(platform().vendor, {}, [](const Group& world, Gpu& gpu) {
    const Group other = world.subgroup({0, 1});
    const Buffer data = warm_up(world, gpu);
    const auto earlier = world.rank() == 1 ? other.reserve_launch(gpu.device()) : nullptr;
    const Duration timeout = world.rank() == 1 ? 1s : 60s;
    line_up();
    EXPECT_TRUE(throws([&] { all_reduce_in_vain(world, data, timeout); }, "Timeout", {1}, "order across groups"));
    gpu.finish();
  });
}

TEST_F(Vendor, ACallThatIsRefusedOrStagedHoldsUpNoOtherGroup) {
  on_devices(platform().vendor, {}, [](const Group& world, Gpu& gpu) {
    const Group other = world.subgroup({0, 1});
    const Buffer data = warm_up(world, gpu);
    const Buffer bits = gpu.upload(pattern(few, world.rank()));
    const Work staged = other.all_reduce_async(bits, Op::bit_xor);
    const Work refused = other.broadcast_async(bits, 2);
    world.all_reduce(data);
    EXPECT_EQ(gpu.download(data), sum_of_patterns(few, 2));
    staged.wait();
    EXPECT_TRUE(throws([&] { refused.wait(); }, "InvalidArgument", {}, "root"));
  });
}

}  // namespace
}  // namespace colligo::test
