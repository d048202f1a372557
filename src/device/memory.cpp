#include "device/memory.hpp"

#include <fmt/core.h>

#include <array>
#include <atomic>
#include <colligo/error.hpp>

#include "device/plugins.hpp"
#include "util/shape.hpp"

namespace colligo::device {
namespace {

template <class Visit>
void for_each_buffer(const Call& call, int rank, Visit visit) {
  const auto visit_side = [&](const auto& blocks, Side side) {
    if (side == Side::unused) return;
    if (blocks.list.empty()) return visit(blocks.flat);
    for (const auto& block : blocks.list) visit(block);
  };
  const Shape shape = shape_of(call, rank);
  visit_side(call.input, shape.input);
  visit_side(call.output, shape.output);
}

// `host_regions` is a direct-mapped cache of the 2 MiB regions known to be host memory. Drivers reserve addresses in
// whole regions, so one query answers for a region. Accesses are relaxed, because an entry guards no other data. A
// stale entry costs an extra query or a missed diagnosis, and never refuses a valid call.
constexpr int region_bits = 21;
std::array<std::atomic<std::uintptr_t>, 256> host_regions;

std::uintptr_t region_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address) >> region_bits; }
auto& entry_for(const void* address) { return host_regions[region_of(address) % host_regions.size()]; }

[[gnu::noinline]] void check_each_on_host(const Call& call, int rank, std::string& refusal) {
  for_each_buffer(call, rank, [&](const ConstBuffer& buffer) { check_host_memory(buffer, refusal); });
}

Driver& check_stream(const Device& device) {
  Driver& found = driver(device.type);
  if (const int count = found.count(); device.index < 0 || device.index >= count) {
    throw Error(fmt::format("there is no device {}:{}; this process sees {}", name(device.type), device.index, count));
  }
  return found;
}

void check_place(Driver& driver, const ConstBuffer& buffer) {
  if (buffer.count == 0) return;
  const Device& said = buffer.device;
  const auto object = [&](const std::string& truth) {
    throw Error(
        fmt::format("the buffer at {} is given as on {}:{}, but {}", buffer.data, name(said.type), said.index, truth));
  };
  const std::optional<int> holder = driver.holder(buffer.data, said.index);
  if (!holder) object("is not device memory; is it a host pointer?");
  if (holder != said.index) object(fmt::format("is on {}:{}", name(said.type), holder.value_or(0)));
  if (driver.holder(static_cast<const std::byte*>(buffer.data) + buffer.size_bytes() - 1, said.index) != said.index) {
    object(fmt::format("its {} bytes reach beyond that device's memory", buffer.size_bytes()));
  }
}

}  // namespace

bool is_known_host_memory(const void* address) {
  return entry_for(address).load(std::memory_order_relaxed) == region_of(address);
}

[[gnu::noinline]] void check_host_memory(const ConstBuffer& buffer, std::string& refusal) {
  if (buffer.count == 0 || is_known_host_memory(buffer.data)) return;
  const DeviceType type = hidden_on(buffer.data);
  if (type == DeviceType::cpu) return entry_for(buffer.data).store(region_of(buffer.data), std::memory_order_relaxed);
  refusal = fmt::format("the buffer at {} is given as host memory, but is {} device memory", buffer.data, name(type));
}

void check_host_memory(const Call& call, int rank, std::string& refusal) {
  const bool flat = call.input.list.empty() && call.output.list.empty();
  if (flat && is_known_host_memory(call.input.flat.data) && is_known_host_memory(call.output.flat.data)) return;
  check_each_on_host(call, rank, refusal);
}

Driver& check_device_memory(const ConstBuffer& buffer) {
  Driver& found = check_stream(buffer.device);
  check_place(found, buffer);
  return found;
}

Driver& check_device_memory(const Call& call, int rank) {
  const Device device = sample_of(call).device;
  Driver& found = check_stream(device);
  for_each_buffer(call, rank, [&](const ConstBuffer& buffer) {
    if (buffer.count > 0 && buffer.device.stream != device.stream) throw Error("the buffers name different streams");
    check_place(found, buffer);
  });
  return found;
}

}  // namespace colligo::device
