#include "mpi/context.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "util/deadline.hpp"
#include "util/digest.hpp"
#include "util/process.hpp"

namespace colligo::plugin {

using namespace std::chrono_literals;

int MpiContext::Communicator::place_of(int world_rank) const {
  return static_cast<int>(std::ranges::lower_bound(members, world_rank) - members.begin());
}

std::shared_ptr<MpiContext> MpiContext::create(MpiCalls& mpi, const bootstrap::MpiExit& exit,
                                               std::optional<FinalizeBarrier> finalize_barrier) {
  auto context = std::make_shared<MpiContext>(mpi);
  mpi.before_finalising([context, &exit, finalize_barrier] { context->close(exit, finalize_barrier); });
  start_background_progress(context);
  return context;
}

const MpiContext::Communicator& MpiContext::communicator_of(std::vector<int> members) {
  if (closed_) throw InvalidArgument("the program has finalised MPI");
  std::ranges::sort(members);
  Digest digest;
  for (const int member : members) digest.add(member);
  const auto [entry, is_new] = communicators_.try_emplace(digest.value(), Communicator{digest.value(), members});
  if (is_new) {
    // MPI_Comm_create_group has no non-blocking form and may never return, so it runs on a detached thread.
    start_thread("colligo-mpi", [this, &made = entry->second] { make(made); }).detach();
    ++being_made_;
  }
  return entry->second;
}

void MpiContext::make(Communicator& communicator) {
  std::optional<MpiCalls::Handle> handle;
  std::string trouble;
  try {
    handle = mpi.create_communicator(communicator.members, communicator.key);
  } catch (const Error& error) {
    trouble = error.what();
  }
  const std::lock_guard lock(mutex);
  --being_made_;
  communicator.handle = handle;
  if (!closed_) communicator.trouble = trouble;
}

std::vector<std::uint64_t> MpiContext::ready_communicators() const {
  std::vector<std::uint64_t> keys;
  for (const auto& [key, known] : communicators_) {
    if (known.ready()) keys.push_back(key);
  }
  std::ranges::stable_sort(keys, std::greater(), [&](std::uint64_t key) { return communicator(key).members.size(); });
  return keys;
}

int MpiContext::open_inbox() {
  if (last_tag_ == highest_tag_) throw Error(fmt::format("this MPI has tags for only {} transports", highest_tag_));
  inboxes_[++last_tag_];
  return last_tag_;
}

void MpiContext::close_inbox(int tag) {
  const auto entry = inboxes_.extract(tag);
  for (const auto& [sender, arrivals] : entry.mapped()) {
    for (const MpiCalls::Arrival& arrival : arrivals) discard(arrival);
  }
  request_progress();
}

void MpiContext::collect(const Communicator& communicator) {
  if (!communicator.handle || !communicator.ready()) return;
  try {
    while (const auto arrival = mpi.next_arrival(*communicator.handle)) {
      if (const auto inbox = inboxes_.find(arrival->tag); inbox != inboxes_.end()) {
        inbox->second[communicator.members[arrival->source]].push_back(*arrival);
      } else {
        if (arrival->tag == goodbye_tag) ++goodbyes_;
        discard(*arrival);
      }
    }
  } catch (const Error&) {
    // An MPI that survives a process's death fails every wildcard probe. Ignore that: the transfers with the dead
    // process report the error too.
  }
}

MpiContext::BounceBuffer MpiContext::take_bounce_buffer(std::size_t bytes) {
  const std::size_t capacity = std::bit_ceil(std::max<std::size_t>(bytes, 256));
  const auto [first, last] = spare_.equal_range(capacity);
  if (first == last) return {std::make_unique_for_overwrite<std::byte[]>(capacity), capacity};
  spare_bytes_ -= capacity;
  return std::move(spare_.extract(std::prev(last)).mapped());  // The most recently used may still be in cache.
}

// Keeps the buffer for reuse, which avoids page faults and MPI's memory registration with the NIC.
void MpiContext::recycle(BounceBuffer bounce) {
  constexpr std::size_t most_spare_bytes = 64 << 20;
  const std::size_t capacity = bounce.capacity;
  if (spare_bytes_ + capacity > most_spare_bytes) return;
  spare_bytes_ += capacity;
  spare_.emplace(capacity, std::move(bounce));
}

void MpiContext::discard(const MpiCalls::Arrival& arrival) {
  if (closed_) return;
  try {
    BounceBuffer bounce = take_bounce_buffer(arrival.bytes);
    bounce.request = mpi.start_recv(arrival, bounce.bytes.get());
    abandon(std::move(bounce));
  } catch (const Error&) {
    // The sender has died.
  }
}

void MpiContext::tidy() {
  for (const auto& [key, communicator] : communicators_) collect(communicator);
  abandoned_.remove_if([this](const BounceBuffer& bounce) { return has_ended(bounce.request); });
}

bool MpiContext::has_ended(MpiCalls::Handle request) {
  try {
    return mpi.is_complete(request);
  } catch (const Error&) {
    return true;
  }
}

ProgressHook::Outcome MpiContext::background_progress() {
  const std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) return Outcome::idle;
  if (closed_) return Outcome::finished;
  tidy();
  return Outcome::idle;
}

// MPI must not be finalised while a thread is inside it, and should not be while transfers are open.
void MpiContext::close(const bootstrap::MpiExit& exit, std::optional<FinalizeBarrier> finalize_barrier) {
  std::unique_lock lock(mutex);
  if (closed_) return;
  const auto tidy_until = [&](const auto& goal, Duration limit) {
    for (const Deadline deadline(limit); !goal() && !deadline.passed() && !exit.lost_a_process; lock.lock()) {
      for (auto& [tag, inbox] : inboxes_) {
        for (const auto& [sender, arrivals] : std::exchange(inbox, {})) {
          for (const MpiCalls::Arrival& arrival : arrivals) discard(arrival);
        }
      }
      tidy();
      lock.unlock();
      std::this_thread::sleep_for(1ms);
    }
  };
  tidy_until([&] { return being_made_ == 0; }, 30s);

  // Wait for the other processes with non-blocking barriers, and keep receiving meanwhile. MPI_Finalize would wait for
  // them too, but it spins, and does not receive what they still send.
  std::list<MpiCalls::Handle> requests;
  int goodbyes_due = 0;
  for (const auto& [key, communicator] : communicators_) {
    if (!communicator.handle) continue;
    try {
      requests.push_back(mpi.start_barrier(*communicator.handle));
      // Send every process a goodbye message, as `FinalizeBarrier` requires. Do so only on a communicator of all
      // processes, since only that proves that all of them run this code too.
      if (!finalize_barrier || std::ssize(communicator.members) < world.size) continue;
      for (int rank = 0; rank < world.size; ++rank) {
        if (rank != world.rank) requests.push_back(mpi.start_send(*communicator.handle, rank, goodbye_tag, {}));
      }
      goodbyes_due = world.size - 1;
    } catch (const Error&) {
      // MPI has detected that a member has died.
    }
  }
  const auto all_have_come = [&] {
    requests.remove_if([this](MpiCalls::Handle request) { return has_ended(request); });
    return requests.empty() && goodbyes_ >= goodbyes_due;
  };
  tidy_until(all_have_come, Duration::max());
  tidy_until([&] { return abandoned_.empty(); }, 1s);
  closed_ = true;
  for (auto& [key, communicator] : communicators_) communicator.trouble = "the program has finalised MPI";
  if (finalize_barrier && goodbyes_due > 0 && !exit.lost_a_process) finalize_barrier->wait_for_all();
}

}  // namespace colligo::plugin
