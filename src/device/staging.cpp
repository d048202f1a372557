#include "device/staging.hpp"

#include <algorithm>
#include <numeric>

#include "kernels/reduce.hpp"
#include "util/shape.hpp"

namespace colligo::device {
namespace {

// The least bytes in a step, which is one call on host memory. Below this, fixed costs outweigh what overlap saves.
constexpr std::size_t least_step = 256 << 10;
// How many steps a call is cut into, if the slots are large enough. Every copy overlaps with a step, except the first
// copy to the host and the last copy to the device.
constexpr std::size_t wanted_steps = 8;

static_assert(Staging::slot_bytes / 2 / shm::max_ranks >= kernels::max_element_size);

int lanes_for(Kind kind, int ranks) {
  if (kind == Kind::broadcast || kind == Kind::reduce || kind == Kind::all_reduce) return 1;
  return kind == Kind::all_to_all ? 2 * ranks : ranks;
}

}  // namespace

/// Cuts a call into steps, and lays out each step's pieces in a slot. A slot is divided into equal regions, called
/// lanes, so that the call on host memory runs in place: block r uses lane r, and a single buffer uses this rank's
/// lane. Only all_to_all needs a second set of lanes, for its output.
class Staging::Plan {
 public:
  struct Block {
    std::byte* data;  // On the device.
    std::size_t bytes;
    int lane;
  };

  Plan(const Call& call, std::size_t longest, int rank, int ranks)
      : dtype_(sample_of(call).dtype), shape_(shape_of(call, rank)) {
    const int lanes = lanes_for(call.kind, ranks);
    const std::size_t unit = is_reduction(call.kind) ? std::lcm(element_size(call), size_of(dtype_)) : size_of(dtype_);
    const std::size_t step = std::clamp(longest * lanes / wanted_steps, least_step, slot_bytes);
    piece_ = std::min(longest, std::max(step / lanes / unit, std::size_t{1}) * unit);
    steps = (longest + piece_ - 1) / piece_;

    const auto list = [&](const auto& blocks, Side side, int first_lane) {
      std::vector<Block> all;
      const auto add = [&](ConstBuffer block, int lane) {
        all.push_back({static_cast<std::byte*>(const_cast<void*>(block.data)), block.size_bytes(), lane});
      };
      if (side == Side::single) add(blocks.flat, lanes == 1 ? 0 : rank);
      for (int r = 0; side == Side::blocks && r < ranks; ++r)
        add(blocks.block(r, ranks), r + (r == rank ? 0 : first_lane));
      return all;
    };
    sources = inputs_ = list(call.input, shape_.input, 0);
    sinks = outputs_ = list(call.output, shape_.output, call.kind == Kind::all_to_all ? ranks : 0);
    if (call.kind == Kind::broadcast && rank == call.root) std::swap(sources, sinks);

    // Copy the block that this rank sends to itself directly on the device (`kept`), and not back from the host.
    if (!is_reduction(call.kind) && !sources.empty() && !sinks.empty()) {
      const auto source = std::ranges::find(sources, rank, &Block::lane);
      const auto sink = std::ranges::find(sinks, rank, &Block::lane);
      if (source->data != sink->data) kept = {sink->data, source->data, sink->bytes};
      if (call.kind != Kind::all_gather) sources.erase(source);
      sinks.erase(sink);
    }

    host_call_.kind = call.kind;
    host_call_.reduction = call.reduction;
    host_call_.root = call.root;
  }

  /// Calls `copy(in_slot, on_device, bytes)` for this step's piece of each of `blocks`. If `may_join`, adjacent pieces
  /// are merged into one copy. Returns whether there was anything to copy.
  template <class Copy>
  bool for_each_piece(const std::vector<Block>& blocks, std::size_t step, std::byte* slot, Copy copy) const {
    std::byte* in_slot = nullptr;
    std::byte* on_device = nullptr;
    std::size_t bytes = 0;
    for (const Block& block : blocks) {
      const std::size_t length = length_of(block, step);
      if (length == 0) continue;
      std::byte* lane = slot + block.lane * piece_;
      std::byte* piece = block.data + step * piece_;
      if (bytes > 0 && may_join && lane == in_slot + bytes && piece == on_device + bytes) {
        bytes += length;
        continue;
      }
      if (bytes > 0) copy(in_slot, on_device, bytes);
      in_slot = lane;
      on_device = piece;
      bytes = length;
    }
    if (bytes > 0) copy(in_slot, on_device, bytes);
    return bytes > 0;
  }

  /// The call that the host makes on the step's pieces.
  const Call& host_call(std::size_t step, std::byte* slot) {
    const auto fill = [&](auto& side, Side shape, const std::vector<Block>& blocks) {
      side.list.clear();
      for (const Block& block : blocks) {
        const Buffer piece(slot + block.lane * piece_, length_of(block, step) / size_of(dtype_), dtype_);
        (shape == Side::single ? side.flat : side.list.emplace_back()) = piece;
      }
    };
    fill(host_call_.input, shape_.input, inputs_);
    fill(host_call_.output, shape_.output, outputs_);
    return host_call_;
  }

  std::size_t steps = 0;
  std::vector<Block> sources;  // Copied from the device to the host.
  std::vector<Block> sinks;    // Copied from the host to the device.
  struct {
    void* to = nullptr;
    const void* from = nullptr;
    std::size_t bytes = 0;
  } kept;
  bool may_join = false;

 private:
  std::size_t length_of(const Block& block, std::size_t step) const {
    return std::min(piece_, block.bytes - std::min(block.bytes, step * piece_));
  }

  Dtype dtype_;
  Shape shape_;
  std::size_t piece_ = 0;  // The bytes of each block in one step. The same on all ranks.
  std::vector<Block> inputs_;
  std::vector<Block> outputs_;
  Call host_call_;
};

Staging::Staging(const HostGroup& group, Driver& driver, int index)
    : group_(group),
      driver_(driver),
      index_(index),
      down_(driver.open_stream(index)),
      up_(driver.open_stream(index)),
      memory_(driver, index, slots * slot_bytes) {}

void Staging::run(const Call& call, std::size_t longest, Watchdog& watchdog) {
  Plan plan(call, longest, group_.rank(), group_.size());
  // Merge copies only for flat buffers. Adjacent blocks of a list may be separate allocations, which one copy must not
  // span.
  plan.may_join = call.input.list.empty() && call.output.list.empty();
  try {
    pipeline(plan, watchdog);
  } catch (...) {
    // Wait for the enqueued copies before rethrowing. They depend on no other stream, so they should end soon. If they
    // do not, leak the pinned memory, which they may still use.
    Event down;
    Event up;
    const bool idle = poll_briefly([&] {
      if (!down) down = driver_.record(stream(down_));
      if (!up) up = driver_.record(stream(up_));
      return driver_.reached(down) && driver_.reached(up);
    });
    if (!idle) memory_.abandon();
    throw;
  }
}

void Staging::pipeline(Plan& plan, Watchdog& watchdog) {
  const Device down = stream(down_);
  const Device up = stream(up_);
  std::array<Event, slots> busy;  // The last copy to or from each slot.
  const auto slot = [&](std::size_t step) { return memory_.data() + step % slots * slot_bytes; };
  const auto settle = [&](std::size_t step) { watchdog.await(driver_, std::exchange(busy[step % slots], nullptr)); };
  const auto copy_down = [&](std::size_t step) {
    settle(step);
    const auto copy = [&](void* host, void* device, std::size_t bytes) { driver_.copy(down, host, device, bytes); };
    if (plan.for_each_piece(plan.sources, step, slot(step), copy)) busy[step % slots] = driver_.record(down);
  };
  const auto copy_up = [&](std::size_t step) {
    const auto copy = [&](void* host, void* device, std::size_t bytes) { driver_.copy(up, device, host, bytes); };
    const bool copied = plan.for_each_piece(plan.sinks, step, slot(step), copy);
    if (copied || (step == 0 && plan.kept.bytes > 0)) busy[step % slots] = driver_.record(up);
  };

  copy_down(0);
  if (plan.kept.bytes > 0) driver_.copy(up, plan.kept.to, plan.kept.from, plan.kept.bytes);
  for (std::size_t step = 0; step < plan.steps; ++step) {
    if (step + 1 < plan.steps) copy_down(step + 1);
    settle(step);
    group_.run(plan.host_call(step, slot(step)));
    copy_up(step);
  }
  for (std::size_t step = 0; step < slots; ++step) settle(step);
}

}  // namespace colligo::device
