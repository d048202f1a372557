// The methods of `Group` with which a binding builds operations of its own.
#include "comm/communicator.hpp"

namespace colligo {

Group Group::new_group(const std::vector<int>& ranks, const GroupOptions& options) const {
  return state_->new_group(ranks, options);
}

std::uint64_t Group::enqueue(std::function<void()> task, bool run_if_next) const {
  return state_->queue()->enqueue(std::move(task), run_if_next);
}

void Group::run_if_next(std::uint64_t ticket) const { state_->queue()->run_if_next(ticket); }

void Group::leave_place() const { state_->queue()->leave_place(); }

std::shared_ptr<const void> Group::claim(std::span<const ConstBuffer> written,
                                         std::span<const ConstBuffer> read) const {
  return state_->claim(written, read);
}

}  // namespace colligo
