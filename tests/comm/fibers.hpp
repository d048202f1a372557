#pragma once

#include <ucontext.h>

#include <functional>
#include <vector>

#include "util/bytes.hpp"

namespace colligo::test {

/// A fiber for each rank, on the caller's thread. Only one object may exist at a time.
class Fibers {
 public:
  Fibers(int count, std::function<void(int rank)> body) : body_(std::move(body)), fibers_(count), unfinished_(count) {
    current = this;
    for (int rank = 0; rank < count; ++rank) prepare(rank);
  }
  Fibers(const Fibers&) = delete;

  /// Runs that rank until it calls `suspend` or ends.
  void resume(int rank) { swapcontext(&scheduler_, &fibers_[rank].context); }
  void suspend(int rank) { swapcontext(&fibers_[rank].context, &scheduler_); }
  int unfinished() const { return unfinished_; }

 private:
  struct Fiber {
    ucontext_t context{};
    Scratch stack;
  };

  [[gnu::noinline]] void prepare(int rank) {  // To the compiler, `getcontext` may return twice.
    Fiber& fiber = fibers_[rank];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.take(stack_bytes).data(), 0, stack_bytes};
    fiber.context.uc_link = &scheduler_;
    makecontext(&fiber.context, reinterpret_cast<void (*)()>(enter), 1, rank);
  }

  static void enter(int rank) {
    current->body_(rank);
    --current->unfinished_;
  }

  static constexpr std::size_t stack_bytes = 128 << 10;
  static inline Fibers* current = nullptr;

  std::function<void(int)> body_;
  std::vector<Fiber> fibers_;
  int unfinished_;
  ucontext_t scheduler_{};
};

}  // namespace colligo::test
