// device_bench RANKS [LARGEST_BYTES]: times a float32 all_reduce by each route, beside the vendor's library called
// directly and beside the same call on host memory. TEST_DEVICE names the device, as for the tests.
#include <fmt/format.h>

#include <algorithm>

#include "device/rig.hpp"
#include "util/deadline.hpp"

namespace colligo::test {
namespace {

constexpr int rounds = 9;

struct Contender {
  const char* name;
  std::function<void()> call;
  std::vector<double> times{};
};

device::Vendor::Comms connect_directly(const Group& world, const Gpu& gpu, device::Vendor& vendor) {
  const device::VendorRank self{.rank = world.rank(),
                                .size = world.size(),
                                .local_rank = world.rank(),
                                .local_size = world.size(),
                                .device = gpu.device().index};
  std::string id = world.rank() == 0 ? vendor.make_id(self) : std::string(vendor.id_bytes, '\0');
  world.broadcast(id, 0);
  return vendor.connect(self, id);
}

/// Microseconds for each of `calls` in a row, until the slowest rank's stream has finished.
double time_batch(const Group& world, const Gpu& gpu, const Contender& contender, int calls) {
  world.barrier();
  const auto start = Clock::now();
  for (int i = 0; i < calls; ++i) contender.call();
  for (const device::Event end = gpu.record(); !gpu.driver().reached(end);) continue;
  double time = seconds(Clock::now() - start) * 1e6 / calls;
  world.all_reduce(std::span(&time, 1), Op::max);
  return time;
}

void measure(const Group& world, Gpu& gpu, std::size_t largest) {
  const Backend backend = platform().vendor;
  device::Vendor& vendor = device::vendor(backend);
  const device::Vendor::Comms comms = connect_directly(world, gpu, vendor);
  std::vector<float> values(largest / sizeof(float));
  std::ranges::copy(pattern(values.size(), world.rank()), values.begin());
  std::vector<float> sums(values.size());
  const Buffer all_in = gpu.upload(values);
  const Buffer all_out = gpu.allocate(values.size(), Dtype::float32);

  for (std::size_t bytes = 1024; bytes <= largest; bytes *= 4) {
    const std::size_t count = bytes / sizeof(float);
    const Buffer in = all_in.slice(0, count);
    const Buffer out = all_out.slice(0, count);
    const auto by = [&](Backend route) {
      return Call{.kind = Kind::all_reduce, .output = out, .input = in, .backend = route};
    };
    const auto direct = [&] {
      vendor.all_reduce(in.data, out.data, count, device::VendorType::float32, device::VendorOp::sum, comms.comm,
                        gpu.device().stream);
    };
    std::vector<Contender> contenders{
        {"host", [&] { world.all_reduce(Buffer(sums).slice(0, count), Buffer(values).slice(0, count)); }},
        {"staged", [&] { world.run(by(Backend::shm)); }},
        {"vendor", [&] { world.run(by(backend)); }},
        {"vendor async", [&] { world.start(by(backend)).wait(); }},
        {"plain vendor", direct},
    };
    for (Contender& contender : contenders) time_batch(world, gpu, contender, 2);
    std::vector<int> calls;  // Enough for about 10 ms.
    calls.reserve(contenders.size());
    for (const Contender& contender : contenders) {
      calls.push_back(std::clamp(static_cast<int>(1e4 / time_batch(world, gpu, contender, 2)), 2, 200));
    }
    for (int round = 0; round < rounds; ++round) {
      for (std::size_t i = 0; i < contenders.size(); ++i) {
        contenders[i].times.push_back(time_batch(world, gpu, contenders[i], calls[i]));
      }
    }

    std::string head = fmt::format("{} ranks, median us\n{:>10}", world.size(), "bytes");
    std::string row = fmt::format("{:10}", bytes);
    for (Contender& contender : contenders) {
      std::ranges::sort(contender.times);
      head += fmt::format("{:>14}", contender.name);
      row += fmt::format("{:14.1f}", contender.times[rounds / 2]);
    }
    if (world.rank() == 0) fmt::print("{}{}\n", bytes == 1024 ? head + "\n" : "", row);
    std::fflush(stdout);
  }
  vendor.destroy(comms.comm);
  if (comms.parent != nullptr) vendor.destroy(comms.parent);
}

}  // namespace
}  // namespace colligo::test

int main(int count, char** arguments) {
  using namespace colligo::test;
  const int ranks = count > 1 ? std::atoi(arguments[1]) : 2;
  const std::size_t largest = count > 2 ? std::strtoull(arguments[2], nullptr, 10) : 256 << 20;
  on_devices(colligo::Backend::automatic, {.size = ranks}, [&](const colligo::Group& world, Gpu& gpu) {
    gpu.driver().with_device(gpu.device().index, [&] { measure(world, gpu, largest); });
  });
  return testing::Test::HasFailure() ? 1 : 0;
}
