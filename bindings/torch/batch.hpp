#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "operation.hpp"

namespace colligo::adapter {

/// The calls made between `startCoalescing` and `endCoalescing`, as one `Work`.
class Batch final : public c10d::Work {
 public:
  using Parts = std::vector<c10::intrusive_ptr<c10d::Work>>;

  Batch(int rank, Parts parts) : Work(rank, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

  bool isCompleted() override {
    return std::ranges::all_of(parts_, [](const auto& part) { return part->isCompleted(); });
  }

  bool isSuccess() const override { return !exception(); }

  std::exception_ptr exception() const override {
    const auto failed = std::ranges::find_if(parts_, [](const auto& part) { return !part->isSuccess(); });
    return failed == parts_.end() ? nullptr : (*failed)->exception();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    using namespace std::chrono;
    const TimeLimit limit(to_duration(timeout));
    for (const auto& part : parts_) {
      part->wait(timeout == kNoTimeout ? timeout : std::max(1ms, floor<milliseconds>(limit.left())));
    }
    return true;
  }

  void synchronize() override {
    for (const auto& part : parts_) part->synchronize();
  }

  void abort() override {
    for (const auto& part : parts_) part->abort();
  }

  Tensors result() override {
    Tensors all;
    for (const auto& part : parts_) std::ranges::move(part->result(), std::back_inserter(all));
    return all;
  }

  c10::intrusive_ptr<Future> getFuture() override {
    std::vector<c10::intrusive_ptr<Future>> futures;
    std::vector<c10::Device> devices;
    for (const auto& part : parts_) {
      futures.push_back(part->getFuture());
      std::ranges::copy(futures.back()->devices(), std::back_inserter(devices));
    }
    auto whole = c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::move(devices));
    complete_after(whole, std::move(futures), 0, result());
    return whole;
  }

 private:
  static void complete_after(const c10::intrusive_ptr<Future>& whole, std::vector<c10::intrusive_ptr<Future>> futures,
                             std::size_t next, Tensors value) {
    while (next < futures.size() && futures[next]->completed()) ++next;
    if (next < futures.size()) {
      const auto& awaited = futures[next];
      return awaited->addCallback([=](Future&) { complete_after(whole, futures, next, value); });
    }
    for (const auto& future : futures) {
      if (future->hasError()) return whole->setError(future->exception_ptr());
      future->wait();  // Makes the current streams wait for the part's device work.
    }
    whole->markCompleted(std::move(value));
  }

  const Parts parts_;
};

}  // namespace colligo::adapter
