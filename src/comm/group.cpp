#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <colligo/group.hpp>
#include <numeric>

#include "bootstrap/secondary_failure.hpp"
#include "comm/communicator.hpp"
#include "transport/shm/heap.hpp"

namespace colligo {

Group init(const Options& options) {
  const StandardStreamsGuard guard;  // For the descriptors that other libraries open.
  Group world = comm::init(options, {});
  if (world.size() > 1) bootstrap::declare_joined();
  return world;
}

int Group::rank() const { return state_->comm_state().rank(); }
int Group::size() const { return state_->comm_state().size(); }
const std::vector<int>& Group::members() const { return state_->comm_state().members(); }
const std::string& Group::name() const { return state_->comm_state().name(); }
std::shared_ptr<Store> Group::store() const { return state_->runtime().options().store; }

int Group::local_rank() const { return state_->runtime().local_rank(); }
bool Group::on_one_host() const { return std::ssize(state_->comm_state().locals()) == size(); }

Group Group::subgroup(const std::vector<int>& ranks) const { return state_->subgroup(ranks); }

std::optional<Group> Group::split(int colour, int key) const {
  struct Choice {
    int colour = 0;
    int key = 0;
  };
  std::vector<Choice> choices(size());
  choices[rank()] = {colour, key};
  // Exchange the choices by a named reduction. An all_gather could match one that another rank's program made.
  const auto merge = [](Choice a, Choice b) { return Choice{a.colour | b.colour, a.key | b.key}; };
  all_reduce(choices, Reduction::custom<Choice>(merge, "Group::split"));
  if (colour < 0) return std::nullopt;

  std::vector<int> ranks(size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::erase_if(ranks, [&](int rank) { return choices[rank].colour != colour; });
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return choices[rank].key; });
  return subgroup(ranks);
}

Group Group::shrink() const { return state_->shrink(); }
const std::vector<std::int64_t>& Group::completed_calls() const { return state_->completed_calls(); }
std::optional<Group> Group::regrow(Duration patience) const { return state_->regrow(patience); }
const std::vector<int>& Group::newcomers() const { return state_->newcomers(); }

void Group::shutdown() const { state_->shutdown(); }
void Group::abort(const std::string& reason) const { state_->abort(reason); }
std::exception_ptr Group::error() const { return state_->error(); }

void Group::run(const Call& call) const { state_->run(call); }
Work Group::start(Call call) const { return state_->start(std::move(call)); }
std::shared_ptr<const void> Group::reserve_launch(const Device& device, const void* before) const {
  return state_->reserve_launch(device, before);
}
void Group::run_coalesced(std::span<const Call> calls) const { state_->run_coalesced(calls); }
Work Group::start_coalesced(std::vector<Call> calls) const { return state_->start_coalesced(std::move(calls)); }

std::shared_ptr<void> Group::allocate_elements(std::size_t count, std::size_t element_size) const {
  // Refuse more than physical memory. The kernel would grant any size, and kill a process once the pages were touched.
  const auto memory = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (count > memory / element_size) {
    throw InvalidArgument(state_->comm_state().headline(
        "allocate",
        fmt::format("{} elements of {} bytes exceed this host's {} bytes of memory", count, element_size, memory)));
  }
  return shm::heap::allocate(count * element_size);
}

}  // namespace colligo
