#include "in_flight.hpp"

#include <pthread.h>

#include <utility>

namespace colligo::python {

bool ArrayUse::races() const {
  const auto races_with_list = [this](const ArrayUse* other) {
    for (; other != nullptr; other = other->next_) {
      const bool ordered = order != nullptr && order == other->order;
      if ((writes || other->writes) && !ordered && layout.overlaps(other->layout) && !other->work_.test()) return true;
    }
    return false;
  };
  return races_with_list(strided_) || (layout.strided() && races_with_list(contiguous_));
}

void ArrayUse::begin(const Work& work) {
  // A forked child has none of its parent's calls.
  [[maybe_unused]] static const int fork_handler = pthread_atfork(nullptr, nullptr, forget_all);
  work_ = work;
  link_ = layout.strided() ? &strided_ : &contiguous_;
  next_ = std::exchange(*link_, this);
  if (next_ != nullptr) next_->link_ = &next_;
}

void ArrayUse::unlink() {
  if (link_ == nullptr) return;
  *link_ = next_;
  if (next_ != nullptr) next_->link_ = link_;
  link_ = nullptr;
}

void ArrayUse::forget_all() {
  while (contiguous_ != nullptr) contiguous_->unlink();
  while (strided_ != nullptr) strided_->unlink();
}

}  // namespace colligo::python
