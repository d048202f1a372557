// The c10d backend: turns each of torch's methods into a `Collective` or a `Message`.
#pragma once

#include <ATen/EmptyTensor.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "allocator.hpp"
#include "batch.hpp"
#include "collective.hpp"
#include "membership.hpp"
#include "message.hpp"

namespace colligo::adapter {

/// The route that `override_backend` has in force in this process.
inline std::atomic<std::optional<Backend>> overriding_route;

/// Whether this process has captured a call in a graph. Guards no data.
inline std::atomic<bool> has_graphs = false;

class Adapter final : public Membership {
 public:
  using Handle = c10::intrusive_ptr<c10d::Work>;
  using Lists = std::vector<Tensors>;
  using OpType = c10d::OpType;
  using List = TensorOps::List;

  explicit Adapter(const CreationArgs& origin) : Membership(origin) {}

  /// Shuts down here, and not in the base class, because queued calls use `streams_` and `message_streams_`.
  ~Adapter() override {
    failure_of([this] { shutdown(); });
  }

  void shutdown() override {
    Membership::shutdown();
    SharedAllocator::instance().release();
  }

  std::shared_ptr<c10::Allocator> getMemAllocator() override {
    return {std::shared_ptr<void>(), &SharedAllocator::instance()};
  }

  /// True for the CPU only. Torch passes just the device's index, which is negative for the CPU.
  bool supportsTensorAlloc(c10::DeviceIndex index) override { return index < 0; }

  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    // A plain "cuda" has no index either, so it also passes `supportsTensorAlloc`.
    if (!options.device().is_cpu()) return at::empty({size}, options);
    return at::detail::empty_generic({size}, &SharedAllocator::instance(), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                     options.dtype().toScalarType(), std::nullopt);
  }

  /// Starts collecting the handles of calls, which `endCoalescing` returns as one `Batch`. The calls are not delayed,
  /// since a caller may read their results at once. Torch's coalescing manager passes those that it can merge to the
  /// `*_coalesced` methods.
  void startCoalescing() override {
    const std::lock_guard lock(batch_mutex_);
    batching_ = true;
  }

  Handle endCoalescing() override {
    const std::lock_guard lock(batch_mutex_);
    batching_ = false;
    return c10::make_intrusive<Batch>(rank_, std::exchange(batch_, {}));
  }

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    if (tensors.size() != 1) return refuse(Kind::broadcast, options, one_tensor);
    return submit(Kind::broadcast,
                  {.type = OpType::BROADCAST, .outputs = tensors, .writes_outputs = rank_ != options.rootRank}, options,
                  [root = options.rootRank](auto& ops, auto& out, auto&) { ops.broadcast(out[0], root); });
  }

  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (tensors.size() != 1) return refuse(Kind::all_reduce, options, one_tensor);
    return all_reduce_each(OpType::ALLREDUCE, tensors, options);
  }

  Handle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }

  Handle allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return all_reduce_each(OpType::ALLREDUCE_COALESCED, tensors, options);
  }

  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    if (tensors.size() != 1) return refuse(Kind::reduce, options, one_tensor);
    return submit(Kind::reduce,
                  {.type = OpType::REDUCE, .outputs = tensors, .writes_outputs = rank_ == options.rootRank}, options,
                  [op = options.reduceOp, root = options.rootRank](auto& ops, auto& out, auto&) {
                    ops.reduce(out[0], op, root);
                  });
  }

  Handle allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    if (outputs.size() != 1 || inputs.size() != 1) return refuse(Kind::all_gather, options, one_tensor);
    return submit(Kind::all_gather, {OpType::ALLGATHER, outputs[0], inputs}, options,
                  [](auto& ops, auto& out, auto& in) { ops.all_gather(List(out), in[0]); });
  }

  // Newer versions of torch name this method and five others `*_single`, and forward to the old names.
  Handle _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    return all_gather_each(OpType::_ALLGATHER_BASE, {output}, {input}, options);
  }

  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override {
    return all_gather_each(OpType::COALESCED, outputs, inputs, options);
  }

  /// `outputs[rank][i]` gets that rank's `inputs[i]`.
  Handle allgather_coalesced(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    Tensors flat;
    for (const Tensors& list : outputs) {
      if (list.size() != inputs.size()) return refuse(Kind::all_gather, options, equal_lists);
      flat.insert(flat.end(), list.begin(), list.end());
    }
    return submit(Kind::all_gather, {OpType::ALLGATHER_COALESCED, std::move(flat), inputs}, options,
                  [](auto& ops, auto& out, auto& in) {
                    ops.for_each(in, [&](const TensorOps& part, std::size_t i) {
                      Tensors column;
                      for (std::size_t at = i; at < out.size(); at += in.size()) column.push_back(out[at]);
                      part.all_gather(List(column), in[i]);
                    });
                  });
  }

  Handle gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    if (outputs.size() > 1 || inputs.size() != 1) return refuse(Kind::gather, options, one_tensor);
    return submit(Kind::gather, {OpType::GATHER, on_root(outputs, options.rootRank), inputs}, options,
                  [root = options.rootRank](auto& ops, auto& out, auto& in) { ops.gather(List(out), in[0], root); });
  }

  // No `override`, because older versions of torch lack this method.
  // NOLINTNEXTLINE(modernize-use-override,clang-diagnostic-inconsistent-missing-override)
  Handle gather_into_tensor(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) {
    return submit(Kind::gather, {OpType::GATHER, on_root({{output}}, options.rootRank), {input}}, options,
                  [root = options.rootRank](auto& ops, auto& out, auto& in) {
                    ops.gather(out.empty() ? at::Tensor() : out[0], in[0], root);
                  });
  }

  Handle scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    if (outputs.size() != 1 || inputs.size() > 1) return refuse(Kind::scatter, options, one_tensor);
    return submit(Kind::scatter, {OpType::SCATTER, outputs, on_root(inputs, options.rootRank)}, options,
                  [root = options.rootRank](auto& ops, auto& out, auto& in) { ops.scatter(out[0], in, root); });
  }

  Handle reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& options) override {
    if (outputs.size() != 1 || inputs.size() != 1) return refuse(Kind::reduce_scatter, options, one_tensor);
    return submit(
        Kind::reduce_scatter, {OpType::REDUCE_SCATTER, outputs, inputs[0]}, options,
        [op = options.reduceOp](auto& ops, auto& out, auto& in) { ops.reduce_scatter(out[0], List(in), op); });
  }

  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override {
    return reduce_scatter_each(OpType::_REDUCE_SCATTER_BASE, {output}, {input}, options);
  }

  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override {
    return reduce_scatter_each(OpType::COALESCED, outputs, inputs, options);
  }

  Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return submit(Kind::all_to_all, {OpType::ALLTOALL, outputs, inputs}, options,
                  [](auto& ops, auto& out, auto& in) { ops.all_to_all(out, in); });
  }

  Handle alltoall_base(at::Tensor& output, at::Tensor& input, TensorOps::Splits& received, TensorOps::Splits& sent,
                       const c10d::AllToAllOptions& options) override {
    return submit(Kind::all_to_all, {OpType::ALLTOALL_BASE, {output}, {input}}, options,
                  [received, sent](auto& ops, auto& out, auto& in) { ops.all_to_all(out[0], in[0], received, sent); });
  }

  /// A rank enters the barrier once its devices have finished the group's earlier collectives, and the device that
  /// `options` names has finished the caller's own work.
  Handle barrier(const c10d::BarrierOptions& options) override {
    auto body = [streams = streams_](const TensorOps& ops, const Tensors&, const Tensors&) {
      bool idle = false;
      poll_until(TimeLimit(ops.timeout().value_or(kBackendDefaultTimeout)), tick / 100, [&] {
        idle = streams->idle();
        return idle || ops.group().error() || interpreter.interrupted();
      });
      if (!idle) ops.group().abort("its device did not reach a barrier");
      ops.barrier();
    };
    return submit(Kind::barrier, {OpType::BARRIER}, options.device, options.timeout, options.asyncOp, body);
  }

  /// An ordinary barrier is enough: on a timeout, every call already names all missing ranks, on every rank.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    barrier({.device_ids = {}, .timeout = options.timeout, .device = {}, .asyncOp = false});
  }

  Handle send(Tensors& tensors, int destination, int tag) override {
    return post("colligo:send", {OpType::SEND, {}, tensors}, destination, tag);
  }

  Handle recv(Tensors& tensors, int source, int tag) override {
    if (source < 0) throw backend_error(c10::str("colligo: recv: source ", source, " is not a rank"));
    return post("colligo:recv", {OpType::RECV, tensors}, source, tag);
  }

  Handle recvAnysource(Tensors& tensors, int tag) override {
    return post("colligo:recvAnySource", {OpType::RECVANYSOURCE, tensors}, any_source, tag);
  }

 private:
  /// In the order of `Kind`.
  static constexpr std::array titles = {"colligo:barrier",    "colligo:broadcast",      "colligo:reduce",
                                        "colligo:all_reduce", "colligo:gather",         "colligo:all_gather",
                                        "colligo:scatter",    "colligo:reduce_scatter", "colligo:all_to_all"};
  static constexpr const char* one_tensor = "each rank passes one tensor, or one list of them";
  static constexpr const char* equal_lists = "the lists of inputs and outputs differ in length";

  c10::intrusive_ptr<c10d::Backend> make(const CreationArgs& origin) const override {
    return c10::make_intrusive<Adapter>(origin);
  }

  colligo::Backend route_in_force() const { return overriding_route.load().value_or(route()); }

  Tensors on_root(const Lists& lists, std::int64_t root) const {
    return root == rank_ && !lists.empty() ? lists[0] : Tensors();
  }

  static std::optional<c10::Device> device_of(const Request& request) {
    const Tensors& tensors = request.outputs.empty() ? request.inputs : request.outputs;
    return tensors.empty() ? std::nullopt : std::optional(tensors[0].device());
  }

  static bool has_streams(std::optional<c10::Device> device) {
    return device && (device->is_cuda() || device->is_xpu());
  }

  Handle all_reduce_each(OpType type, const Tensors& tensors, const c10d::AllreduceOptions& options) {
    return submit(Kind::all_reduce, {type, tensors}, options, [op = options.reduceOp](auto& ops, auto& out, auto&) {
      ops.for_each(out, [&](const TensorOps& part, std::size_t i) { part.all_reduce(out[i], op); });
    });
  }

  Handle all_gather_each(OpType type, Tensors outputs, Tensors inputs, const c10d::AllgatherOptions& options) {
    if (outputs.size() != inputs.size()) return refuse(Kind::all_gather, options, equal_lists);
    return submit(Kind::all_gather, {type, std::move(outputs), std::move(inputs)}, options,
                  [](auto& ops, auto& out, auto& in) {
                    ops.for_each(in, [&](const TensorOps& part, std::size_t i) { part.all_gather(out[i], in[i]); });
                  });
  }

  Handle reduce_scatter_each(OpType type, Tensors outputs, Tensors inputs, const c10d::ReduceScatterOptions& options) {
    if (outputs.size() != inputs.size()) return refuse(Kind::reduce_scatter, options, equal_lists);
    return submit(Kind::reduce_scatter, {type, std::move(outputs), std::move(inputs)}, options,
                  [op = options.reduceOp](auto& ops, auto& out, auto& in) {
                    ops.for_each(in,
                                 [&](const TensorOps& part, std::size_t i) { part.reduce_scatter(out[i], in[i], op); });
                  });
  }

  static Collective::Body refusal(Kind kind, const char* reason) {
    return [=](const TensorOps& ops, const Tensors&, const Tensors&) { ops.refuse(kind, reason); };
  }

  template <class CallOptions>
  Handle refuse(Kind kind, const CallOptions& options, const char* reason) {
    return submit(kind, {OpType::UNKNOWN}, options, refusal(kind, reason));
  }

  template <class CallOptions>
  Handle submit(Kind kind, Request request, const CallOptions& options, Collective::Body body) {
    const auto device = device_of(request);
    return submit(kind, std::move(request), device, options.timeout, options.asyncOp, std::move(body));
  }

  Handle submit(Kind kind, Request request, std::optional<c10::Device> device, std::chrono::milliseconds timeout,
                bool asynchronous, Collective::Body body) {
    const GilRelease blocking;
    const auto line = queue();
    request.title = titles.at(static_cast<std::size_t>(kind));
    const colligo::Backend route =
        kind == Kind::barrier ? colligo::Backend::shm : route_in_force();  // A barrier launches no kernel.
    const Collective::Parameters parameters{timeout_for(timeout), route, next_sequence_number(), kind,
                                            request.writes_outputs};
    std::optional<CallStream> stream;
    if (has_streams(device)) {
      const c10::Stream callers = current_stream(*device);
      const bool captured = is_capturing(callers);
      // A captured call is made blocking, so that it is in the graph, or has thrown, before the capture ends.
      if (captured) asynchronous = false;
      if (captured) has_graphs = true;
      if (captured && kind == Kind::barrier) body = refusal(kind, "graph capture cannot take a barrier");
      stream.emplace(streams_, callers, asynchronous, captured);
    }
    // Launch before returning, even if asynchronous, where the program could overtake a queued call: by replaying a
    // graph, or by a device synchronization that does not go through `adapter::synchronize`, as in C++.
    const bool launch_now = stream && may_go_to_vendor(route) && (has_graphs || !interpreter.extends_synchronize);
    auto job = c10::make_intrusive<Collective>(line, rank_, std::move(request), std::move(stream), parameters,
                                               std::move(body));
    job->submit(*line, !asynchronous || launch_now);
    if (!asynchronous) job->wait_blocking(line->group());
    if (asynchronous && launch_now) job->wait_until_settled();
    interpreter.rethrow_interrupt();
    return noted(std::move(job));
  }

  Handle post(const char* title, Request request, int peer, int tag) {
    request.title = title;
    const GilRelease blocking;
    const auto line = queue();
    c10::intrusive_ptr<Message> message;
    raise_if(failure_of([&] {
      TORCH_CHECK(request.outputs.size() + request.inputs.size() == 1, "colligo: a message is one tensor");
      std::optional<CallStream> stream;
      if (const auto device = device_of(request); has_streams(device)) {
        const c10::Stream callers = current_stream(*device);
        TORCH_CHECK(!is_capturing(callers), "colligo: graph capture takes only collectives, and not messages");
        stream.emplace(message_streams_, callers, true, false);
      }
      message = c10::make_intrusive<Message>(line, std::move(request), std::move(stream));
      message->start(line->group(), peer, tag, timeout_for(c10d::kUnsetTimeout), route_in_force());
    }));
    return noted(std::move(message));
  }

  Handle noted(Handle work) {
    const std::lock_guard lock(batch_mutex_);
    if (batching_) batch_.push_back(work);
    return work;
  }

  const std::shared_ptr<GroupStreams> streams_ = std::make_shared<GroupStreams>();
  /// Separate from `streams_`, because messages progress independently of collectives.
  const std::shared_ptr<GroupStreams> message_streams_ = std::make_shared<GroupStreams>();

  std::mutex batch_mutex_;
  bool batching_ = false;
  Batch::Parts batch_;
};

}  // namespace colligo::adapter
