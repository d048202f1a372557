// Passes to the backend those tensors that torch's dispatcher would otherwise copy or reject.
//
// The dispatcher replaces a negated or conjugate view, such as `z.conj().imag`, with a resolved copy. c10d's operators
// do not declare that they write their arguments, so a collective's result would stay in that copy. And it has no
// kernels for quantised tensors, so their call would fail obscurely, and without using up a sequence number.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/MathBitsFallback.h>
#include <torch/library.h>

#include <algorithm>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

namespace colligo::adapter {

/// The key under which torch dispatches ordinary tensors on the device of `keys`.
inline c10::DispatchKey dense_key(c10::DispatchKeySet keys) {
  return c10::toRuntimePerBackendFunctionalityKey(c10::DispatchKey::Dense, keys.highestBackendKey());
}

/// Whether the call of a c10d operator that is on `stack` goes to Colligo. Other backends keep torch's behaviour.
inline bool is_served_by_colligo(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                 const torch::jit::Stack& stack) {
  const auto& group_type = c10::getCustomClassType<c10::intrusive_ptr<c10d::ProcessGroup>>();
  const c10::DeviceType device = c10::dispatchKeyToDeviceType(dense_key(keys));
  for (const c10::IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    if (!argument.isObject() || argument.toObjectRef().type() != group_type) continue;
    const auto group = argument.toCustomClass<c10d::ProcessGroup>();
    return std::ranges::count(group->getDeviceTypes(), device, &c10::Device::type) > 0 &&
           group->getBackend(device)->getBackendName() == "colligo";
  }
  return false;
}

/// Torch's default for the views that have `key`.
struct ResolveViews final : at::native::MathOpFallback {
  explicit ResolveViews(c10::DispatchKey view_key) : MathOpFallback(view_key, c10::toString(view_key)) {}
  bool is_bit_set(const at::Tensor& tensor) override { return tensor.key_set().has(key); }
};

template <c10::DispatchKey key>
void dispatch_view(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (!is_served_by_colligo(op, keys, *stack)) return ResolveViews(key).fallback_impl(op, keys, stack);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), stack);
}

inline void dispatch_quantised(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_served_by_colligo(op, keys, *stack), op.schema().name(),
                              " takes no quantized tensors");
  op.callBoxedForDispatchKey(dense_key(keys), *stack);
}

/// Registers `kernel()` under `key`, for the life of the process, for each operator of `space` whose schema is `wanted`
/// and that has no such kernel yet.
template <class Kernel, class Wanted>
void add_kernels(const char* space, c10::DispatchKey key, Kernel kernel, Wanted wanted) {
  static auto& libraries = *new std::vector<torch::Library>;
  torch::Library& library = libraries.emplace_back(torch::Library::IMPL, space, key, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.getNamespace() == space ? dispatcher.findSchema(name) : std::nullopt;
    if (op && !op->hasKernelForDispatchKey(key) && wanted(op->schema()))
      library.impl(c10::toString(name).c_str(), kernel());
  }
}

inline const bool kernels_added = [] {
  using c10::DispatchKey;
  using torch::CppFunction;
  const auto all = [](const c10::FunctionSchema&) { return true; };
  add_kernels(
      "c10d", DispatchKey::Negative,
      [] { return CppFunction::makeFromBoxedFunction<dispatch_view<DispatchKey::Negative>>(); }, all);
  add_kernels(
      "c10d", DispatchKey::Conjugate,
      [] { return CppFunction::makeFromBoxedFunction<dispatch_view<DispatchKey::Conjugate>>(); }, all);
  for (const DispatchKey key : {DispatchKey::QuantizedCPU, DispatchKey::QuantizedCUDA, DispatchKey::QuantizedXPU}) {
    add_kernels(
        "c10d", key, [] { return CppFunction::makeFromBoxedFunction<dispatch_quantised>(); }, all);
  }
  // Functional collectives hand their tensors on to c10d's operators. For those that work in place, the default would
  // copy the result back before the call has completed, and then wait for a copy that has no call in flight.
  const auto in_place = [](const c10::FunctionSchema& schema) {
    return schema.is_mutable() || schema.name().find("::wait_tensor") != std::string::npos;
  };
  for (const DispatchKey key : {DispatchKey::Negative, DispatchKey::Conjugate}) {
    add_kernels("_c10d_functional", key, CppFunction::makeFallthrough, in_place);
  }
  return true;
}();

}  // namespace colligo::adapter
