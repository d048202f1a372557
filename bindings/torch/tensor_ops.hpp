// Implements each of torch's collectives with blocking calls of the library, made while it is the `WorkQueue`'s current
// job.
#pragma once

#include <algorithm>
#include <colligo/group.hpp>
#include <numeric>
#include <span>
#include <string>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "dispatch.hpp"
#include "gil_release.hpp"
#include "staging.hpp"

namespace colligo::adapter {

inline Reduction reduction_of(const c10d::ReduceOp& op) {
  switch (op.op_) {
    case c10d::ReduceOp::SUM: return Op::sum;
    case c10d::ReduceOp::AVG: return Op::avg;
    case c10d::ReduceOp::PRODUCT: return Op::product;
    case c10d::ReduceOp::MIN: return Op::min;
    case c10d::ReduceOp::MAX: return Op::max;
    case c10d::ReduceOp::BAND: return Op::bit_and;
    case c10d::ReduceOp::BOR: return Op::bit_or;
    case c10d::ReduceOp::BXOR: return Op::bit_xor;
    default: break;
  }
  const auto* factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  TORCH_CHECK(op.op_ == c10d::ReduceOp::PREMUL_SUM && factor != nullptr, "the ReduceOp is unknown or lacks its factor");
  const at::Tensor& tensor = factor->tensor_factor;
  return Reduction::premul_sum(tensor.defined() ? tensor.item<double>() : factor->double_factor);
}

class TensorOps {
 public:
  using List = std::span<const at::Tensor>;
  using Splits = std::vector<std::int64_t>;

  TensorOps(const Group& group, std::optional<Duration> timeout, Backend route, Device device)
      : group_(group), timeout_(timeout), route_(route), device_(device) {}

  const Group& group() const { return group_; }
  std::optional<Duration> timeout() const { return timeout_; }

  /// Makes a refused call, which uses up a sequence number and throws `reason`. Inside `for_each`, the whole coalesced
  /// call throws later instead.
  void refuse(Kind kind, const std::string& reason) const {
    make({.kind = kind, .timeout = timeout_, .refusal = reason});
  }

  /// Throws Mismatch unless all ranks pass the same `what`, which becomes the name of an empty custom reduction. This
  /// covers properties that a call's signature lacks.
  void agree(std::string what) const {
    const auto ignore = [](const void*, const void*, void*, std::size_t) {};
    make({Kind::all_reduce, {}, {}, Reduction::custom({ignore, 1, std::move(what)}), 0, timeout_});
  }

  /// Runs `step(ops, i)` for each of the `tensors` of a coalesced call: as one collective, where the library can.
  template <class Step>
  void for_each(List tensors, Step step) const {
    const std::size_t count = tensors.size();
    if (count < 2 || device_.type != DeviceType::cpu || route_ == Backend::ccl ||
        std::ranges::any_of(tensors, [](const at::Tensor& tensor) { return tensor.is_sparse(); })) {
      // Compare the counts first, so that one rank's extra tensors cannot match another rank's next call.
      if (count != 1) agree(c10::str("a coalesced call on ", count, " tensors"));
      for (std::size_t i = 0; i < count; ++i) step(*this, i);
      return;
    }
    Parts parts;
    parts.calls.reserve(count);
    TensorOps collector = *this;
    collector.parts_ = &parts;
    for (std::size_t i = 0; i < count; ++i) step(collector, i);
    group_.run_coalesced(parts.calls);
    for (TensorStaging& staging : parts.stagings) staging.deliver();
  }

  void barrier() const { group_.run({.timeout = timeout_}); }

  void broadcast(const at::Tensor& tensor, std::int64_t root) const {
    run(Kind::broadcast, [&](Call& call, TensorStaging& staging) {
      call.root = checked_root(root);
      call.output = root == group_.rank() ? staging.read_only(tensor) : staging.write(tensor);
    });
  }

  void all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
    if (tensor.is_sparse()) return all_reduce_sparse(tensor, op);
    run(Kind::all_reduce, [&](Call& call, TensorStaging& staging) {
      call.reduction = reduction_of(op);
      call.output = staging.update(tensor);
      call.input = call.output.flat;
    });
  }

  void reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, std::int64_t root) const {
    run(Kind::reduce, [&](Call& call, TensorStaging& staging) {
      call.root = checked_root(root);
      call.reduction = reduction_of(op);
      if (root == group_.rank()) {
        call.output = staging.update(tensor);
        call.input = call.output.flat;
      } else {
        call.input = staging.read(tensor);
      }
    });
  }

  /// Here and below, `Many` is a `List` with a tensor for each rank, or one tensor that holds them end to end.
  template <class Many>
  void all_gather(const Many& outputs, const at::Tensor& input) const {
    run(Kind::all_gather, [&](Call& call, TensorStaging& staging) { collect(call, staging, outputs, input); });
  }

  template <class Many>
  void gather(const Many& outputs, const at::Tensor& input, std::int64_t root) const {
    run(Kind::gather, [&](Call& call, TensorStaging& staging) {
      call.root = checked_root(root);
      if (root == group_.rank()) return collect(call, staging, outputs, input);
      call.input = staging.read(input);
    });
  }

  void scatter(const at::Tensor& output, List inputs, std::int64_t root) const {
    run(Kind::scatter, [&](Call& call, TensorStaging& staging) {
      call.root = checked_root(root);
      if (root == group_.rank()) return distribute(call, staging, output, inputs);
      call.output = staging.write(output);
    });
  }

  template <class Many>
  void reduce_scatter(const at::Tensor& output, const Many& inputs, const c10d::ReduceOp& op) const {
    run(Kind::reduce_scatter, [&](Call& call, TensorStaging& staging) {
      call.reduction = reduction_of(op);
      distribute(call, staging, output, inputs);
    });
  }

  void all_to_all(List outputs, List inputs) const {
    run(Kind::all_to_all, [&](Call& call, TensorStaging& staging) {
      call.output = staging.write(one_per_rank(outputs, "output"));
      call.input = staging.read(one_per_rank(inputs, "input"));
      const auto clash = [&](const ConstBuffer& input) { return overlaps(input, call.output); };
      if (std::ranges::any_of(call.input.list, clash)) call.input = staging.read(inputs, true);
    });
  }

  void all_to_all(const at::Tensor& output, const at::Tensor& input, const Splits& received, const Splits& sent) const {
    run(Kind::all_to_all, [&](Call& call, TensorStaging& staging) {
      const Buffer to = staging.write(output);
      ConstBuffer from = staging.read(input);
      if (overlaps(from, to)) from = staging.read(input, true);
      call.output = divide(to, output, received, "output");
      call.input = divide(from, input, sent, "input");
    });
  }

 private:
  /// The calls that `for_each` collects for one `run_coalesced`, and their staging.
  struct Parts {
    std::vector<Call> calls;
    std::vector<TensorStaging> stagings;
  };

  void make(Call&& call) const { parts_ ? parts_->calls.push_back(std::move(call)) : group_.run(call); }

  /// Makes the call that `describe` fills in. If `describe` throws, for a bad argument or a lack of memory, the call is
  /// refused, so that it still uses up a sequence number.
  template <class Describe>
  void run(Kind kind, Describe describe) const {
    TensorStaging staging(device_, kind == Kind::all_reduce || kind == Kind::reduce || kind == Kind::reduce_scatter);
    Call call{.kind = kind, .timeout = timeout_, .backend = route_};
    // Give the call an owner if it may use oneCCL, which cannot abort and so may use the buffers after a failure. Every
    // other route has stopped using them by then.
    if (route_ == Backend::ccl || device_.type == DeviceType::xpu) call.owner = staging.owner();
    try {
      describe(call, staging);
    } catch (const std::exception& error) {
      return refuse(kind, text_of(error));
    }
    make(std::move(call));
    parts_ ? parts_->stagings.push_back(std::move(staging)) : staging.deliver();
  }

  int checked_root(std::int64_t root) const {
    TORCH_CHECK(root >= 0 && root < group_.size(), "root ", root, " is out of range for a group of ", group_.size());
    return static_cast<int>(root);
  }

  List one_per_rank(List tensors, const char* what) const {
    TORCH_CHECK(std::ssize(tensors) == group_.size(), "the ", what, " list has ", tensors.size(), " tensors for ",
                group_.size(), " ranks");
    return tensors;
  }

  static const at::Tensor& one_per_rank(const at::Tensor& whole, const char*) { return whole; }

  static bool overlaps(const ConstBuffer& left, const ConstBuffer& right) {
    const auto start = [](const ConstBuffer& buffer) { return reinterpret_cast<std::uintptr_t>(buffer.data); };
    return std::max(start(left), start(right)) <
           std::min(start(left) + left.size_bytes(), start(right) + right.size_bytes());
  }

  template <class Void>
  static bool overlaps(const ConstBuffer& one, const BasicBlocks<Void>& many) {
    return overlaps(one, ConstBuffer(many.flat)) ||
           std::ranges::any_of(many.list, [&](const ConstBuffer& block) { return overlaps(one, block); });
  }

  static bool overlaps(const ConstBuffer& left, const Buffer& right) { return overlaps(left, ConstBuffer(right)); }

  /// Whether `one` overlaps `many` other than by being exactly this rank's block. The library supports only that
  /// overlap, but torch's backends allow any, so the input must then be copied.
  template <class Void>
  bool needs_copy(const ConstBuffer& one, const BasicBlocks<Void>& many) const {
    const auto own = [&](const ConstBuffer& block) { return block.data == one.data && block.count == one.count; };
    if (!overlaps(one, many)) return false;
    return !own(many.block(group_.rank(), group_.size())) || std::ranges::count_if(many.list, own) > 1;
  }

  template <class Many>
  void collect(Call& call, TensorStaging& staging, const Many& outputs, const at::Tensor& input) const {
    call.output = staging.write(one_per_rank(outputs, "output"));
    call.input = staging.read(input);
    if (needs_copy(call.input.flat, call.output)) call.input = staging.read(input, true);
  }

  template <class Many>
  void distribute(Call& call, TensorStaging& staging, const at::Tensor& output, const Many& inputs) const {
    call.output = staging.write(output);
    call.input = staging.read(one_per_rank(inputs, "input"));
    if (needs_copy(call.output.flat, call.input)) call.input = staging.read(inputs, true);
  }

  /// Divides `buffer` along the first dimension of its `tensor`; evenly, if there are no `splits`.
  template <class Void>
  BasicBlocks<Void> divide(BasicBuffer<Void> buffer, const at::Tensor& tensor, const Splits& splits,
                           const char* what) const {
    const std::int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
    if (splits.empty()) {
      TORCH_CHECK(rows % group_.size() == 0, "the ", what, " has ", rows, " rows, which do not divide among ",
                  group_.size(), " ranks");
      return buffer;
    }
    TORCH_CHECK(std::ssize(splits) == group_.size(), "there are ", splits.size(), " ", what, " split sizes for ",
                group_.size(), " ranks");
    std::vector<std::size_t> counts;
    std::int64_t total = 0;
    for (const std::int64_t split : splits) {
      TORCH_CHECK(split >= 0 && split <= rows, "the ", what, " has ", rows, " rows, but a split size of ", split);
      counts.push_back(split == 0 ? 0 : buffer.count / buffer.grain / rows * split);
      total += split;
    }
    TORCH_CHECK(total == rows, "the ", what, " has ", rows, " rows, but its split sizes add up to ", total);
    return {buffer, counts};
  }

  /// Every rank gathers all entries and merges them in rank order, so all get the same bits.
  void all_reduce_sparse(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const bool average = op.op_ == c10d::ReduceOp::AVG;
    if (op.op_ != c10d::ReduceOp::SUM && (!average || tensor.scalar_type() == at::kBool)) {
      return refuse(Kind::all_reduce, "sparse tensors support only SUM, and AVG of numbers");
    }
    agree(c10::str(average ? "avg" : "sum", " of sparse ", tensor.scalar_type(), tensor.sizes(), " with ",
                   tensor.sparse_dim(), " sparse dimensions"));

    const at::Tensor mine = tensor.coalesce();
    const auto owner = std::make_shared<std::pair<Splits, Splits>>(Splits{mine._nnz()}, Splits(group_.size()));
    Splits& counts = owner->second;
    group_.run(
        {.kind = Kind::all_gather, .output = counts, .input = owner->first, .timeout = timeout_, .owner = owner});
    const auto gather_rows = [&](const at::Tensor& rows) {
      auto sizes = rows.sizes().vec();
      sizes[0] = std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
      at::Tensor all = at::empty(sizes, rows.options());
      const Tensors parts = all.split_with_sizes(counts);
      all_gather(List(parts), rows);
      return all;
    };
    const std::optional<std::string_view> truncate = "trunc";
    const at::Tensor indices = gather_rows(mine._indices().t()).t();
    const at::Tensor values = gather_rows(mine._values());
    const at::Tensor sum = at::_sparse_coo_tensor_unsafe(indices, values, tensor.sizes(), tensor.options()).coalesce();
    if (average)
      sum._values().div_(group_.size(), at::isIntegralType(sum.scalar_type(), false) ? truncate : std::nullopt);
    // On a device, coalescing waits for the stream, so nothing still reads the memory that this frees.
    tensor.copy_(sum);
  }

  const Group& group_;
  std::optional<Duration> timeout_;
  Backend route_;
  Device device_;
  Parts* parts_ = nullptr;  ///< If set, calls are collected here instead of being made.
};

}  // namespace colligo::adapter
