// Which route a call takes, and which calls are refused.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <set>

#include "device/adapter.hpp"
#include "device/rig.hpp"

namespace colligo::test {
namespace {

INSTANTIATE_TEST_SUITE_P(By, Route, testing::ValuesIn(std::set{Backend::shm, platform().vendor}),
                         [](const auto& route) { return std::string(name(route.param)); });

/// Whether an all_reduce, which must be right, went to the vendor.
bool goes_to_vendor(const Group& world, Gpu& gpu, std::optional<Backend> backend = {}) {
  const int before = vendor_calls(platform().vendor);
  const Buffer data = gpu.upload(pattern(few, world.rank()));
  line_up();
  world.run({.kind = Kind::all_reduce, .output = data, .input = data, .backend = backend});
  EXPECT_EQ(gpu.download(data), sum_of_patterns(few, world.size()));
  const bool went = vendor_calls(platform().vendor) > before;
  line_up();
  return went;
}

TEST_F(Vendor, AutoTakesTheVendorOnlyWhileEachRankHasItsOwnDevice) {
  on_devices(Backend::automatic, {.size = 3}, [](const Group& world, Gpu& own) {
    const bool enough = device_count(platform().type) >= 4;
    Gpu shared(world.rank() == 2 ? 0 : world.rank());
    Gpu spare(world.rank() == 2 ? 3 : world.rank());
    if (enough) {
      EXPECT_TRUE(goes_to_vendor(world, own));
    }
    EXPECT_FALSE(goes_to_vendor(world, shared));
    if (!enough) return;
    EXPECT_TRUE(goes_to_vendor(world, spare));
    EXPECT_TRUE(goes_to_vendor(world, own));
  });
  on_devices(Backend::automatic, {.size = 1},
             [](const Group& world, Gpu& gpu) { EXPECT_TRUE(goes_to_vendor(world, gpu)); });
}

TEST_F(Vendor, ACallMayNameItsOwnRoute) {
  on_devices(Backend::shm, {}, [](const Group& world, Gpu& gpu) {
    EXPECT_THAT(available_backends(), testing::Contains(platform().vendor));
    EXPECT_FALSE(goes_to_vendor(world, gpu));
    EXPECT_TRUE(goes_to_vendor(world, gpu, backend_named(name(platform().vendor))));
    EXPECT_FALSE(goes_to_vendor(world, gpu));
  });
}

TEST_F(Vendor, PlacementInvarianceForcesStaging) {
  const Job job{.adjust = [](Options& options) { options.placement_invariant = true; }};
  on_devices(Backend::automatic, job, [](const Group& world, Gpu& gpu) {
    EXPECT_FALSE(goes_to_vendor(world, gpu));
    EXPECT_FALSE(goes_to_vendor(world, gpu, platform().vendor));
  });
}

TEST_F(Vendor, RanksThatNameDifferentRoutesDisagree) {
  on_devices(Backend::shm, {.size = 3}, [](const Group& world, Gpu& gpu) {
    const Buffer data = gpu.upload(pattern(few, 0));
    const Call call{.kind = Kind::all_reduce,
                    .output = data,
                    .input = data,
                    .backend = world.rank() == 1 ? platform().vendor : Backend::shm};
    EXPECT_TRUE(throws([&] { world.run(call); }, "Mismatch", {1}, fmt::format("by {}", name(platform().vendor))));
  });
}

// FSDP reduces gradients with these, and oneCCL throws for them unless Xe Link joins all the GPUs.
TEST(Routes, ScaledSumsOnIntelGpusAreStaged) {
  const auto served = [](DeviceType type, Kind kind, const Reduction& reduction) {
    const Buffer data(nullptr, few, Dtype::float32, {type});
    return device::vendor_serves({.kind = kind, .output = data, .input = data, .reduction = reduction}, false);
  };
  for (const Kind kind : {Kind::all_reduce, Kind::reduce, Kind::reduce_scatter}) {
    EXPECT_TRUE(served(DeviceType::xpu, kind, Op::sum));
    for (const Reduction& scaled : {Reduction(Op::avg), Reduction::premul_sum(0.5)}) {
      EXPECT_FALSE(served(DeviceType::xpu, kind, scaled));
      EXPECT_TRUE(served(DeviceType::cuda, kind, scaled));
    }
  }
}

TEST_P(Route, AMismatchIsAnErrorAndLeavesNoStreamStuck) {
  on_devices(GetParam(), {.size = 3}, [](const Group& world, Gpu& gpu) {
    const Buffer data = gpu.upload(pattern(few, world.rank()));
    world.all_reduce(data);
    EXPECT_TRUE(
        throws([&] { world.all_reduce(data.slice(0, world.rank() == 2 ? 99 : few)); }, "Mismatch", {2}, "int32[99]"));
    EXPECT_EQ(gpu.download(data), sum_of_patterns(few, 3));
  });
}

TEST_P(Route, HostMemoryOnOneRankIsAMismatch) {
  on_devices(GetParam(), {.size = 3}, [](const Group& world, Gpu& gpu) {
    std::vector<std::int32_t> on_host(few);
    const Buffer data = world.rank() == 0 ? Buffer(on_host) : gpu.upload(on_host);
    EXPECT_TRUE(throws([&] { world.all_reduce(data); }, "Mismatch", {0}, fmt::format("on {}", name(platform().type))));
  });
}

TEST_P(Route, BadBuffersAreRefusedAndTheGroupLivesOn) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    std::vector<std::int32_t> on_host(few);
    const Buffer data = gpu.upload(pattern(few, world.rank()));
    const auto [type, index, stream] = gpu.device();
    const int devices = device_count(type);

    expect_refused(world, {on_host.data(), few, Dtype::int32, gpu.device()}, "is it a host pointer?");
    expect_refused(world, {data.data, few, Dtype::int32, {type, devices, stream}}, "there is no device");
    expect_refused(world, {data.data, few, Dtype::int32, {type, -1, stream}}, "there is no device");
    expect_refused(world, {data.data, std::size_t{1} << 40, Dtype::int32, gpu.device()}, "reach beyond");
    if (devices > 1) expect_refused(world, {data.data, few, Dtype::int32, {type, (index + 1) % devices}}, "but is on");
    // The memory of SYCL's CPU device lies among the host's.
    if (type != DeviceType::xpu) expect_refused(world, {data.data, few, Dtype::int32}, "is given as host memory");

    const Buffer elsewhere(gpu.allocate(few, Dtype::int32).data, few, Dtype::int32, {type, index, nullptr});
    EXPECT_TRUE(throws([&] { world.all_reduce(elsewhere, data); }, "InvalidArgument", {}, "different streams"));
    const Call foreign{
        .kind = Kind::broadcast, .output = data, .backend = type == DeviceType::cuda ? Backend::rccl : Backend::nccl};
    EXPECT_TRUE(throws([&] { world.run(foreign); }, "InvalidArgument", {}, "does not serve"));

    world.all_reduce(data);
    EXPECT_EQ(gpu.download(data), sum_of_patterns(few, 2));
  });
}

TEST_P(Route, ARefusalOnOneRankIsAMismatch) {
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    Buffer data = gpu.upload(pattern(few, 0));
    if (world.rank() == 1) data.device.index = 99;
    EXPECT_TRUE(throws([&] { world.all_reduce(data); }, "Mismatch", {1}, "there is no device"));
  });
}

TEST_P(Route, TheCallersCurrentDeviceStaysAsItWas) {
  if (platform().type == DeviceType::xpu) GTEST_SKIP() << "SYCL has no current device";
  on_devices(GetParam(), {}, [](const Group& world, Gpu& gpu) {
    const auto current = [] {
      std::intptr_t answer = 0;
      reinterpret_cast<int (*)(void*)>(native("cuCtxGetCurrent", "hipGetDevice"))(&answer);
      return answer;
    };
    const Buffer data = gpu.upload(pattern(few, world.rank()));
    const auto expect_unchanged = [&] {
      const std::intptr_t before = current();
      world.all_reduce(data);
      world.all_reduce_async(data).wait();
      EXPECT_EQ(current(), before);
    };
    expect_unchanged();
    gpu.driver().with_device(device_count(platform().type) - 1, expect_unchanged);
  });
}

TEST(Drivers, AMissingOneIsNamed) {
  const DeviceType other = platform().type == DeviceType::hip ? DeviceType::cuda : DeviceType::hip;
  on_ranks({}, [&](const Group& world) {
    if (device_count(other) > 0) GTEST_SKIP() << "this machine has GPUs of both kinds";
    std::vector<float> values(4);
    expect_refused(world, {values.data(), 4, Dtype::float32, {other}}, fmt::format("{} is not available", name(other)));
    const std::string_view library = name(device::vendor_backend(other));
    EXPECT_TRUE(throws([&] { backend_named(library); }, "InvalidArgument", {}, "cannot open shared object"));
    EXPECT_TRUE(throws([&] { backend_named("gloo"); }, "InvalidArgument", {}, "unknown; available: auto, shm"));
    EXPECT_EQ(device_count(DeviceType::cpu), 1);
    world.barrier();
  });
}

}  // namespace
}  // namespace colligo::test
