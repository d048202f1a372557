#include "comm/buffer_claims.hpp"

#include <pthread.h>

#include <bit>
#include <map>
#include <mutex>
#include <tuple>

#include "util/shape.hpp"
#include "util/spin_lock.hpp"

namespace colligo::comm {

/// New claims go in a list, which costs a few instructions. Most programs have few calls in flight, or post them at
/// rising or falling addresses, outside the bounds of that list. Otherwise the list is moved to a search tree.
class BufferClaim::Registry {
 public:
  static Registry& instance() {
    static Registry* one = [] {  // Never destroyed, since calls may outlive any static object.
      // A forked child has none of its parent's calls, and the lock may have been held at the fork.
      pthread_atfork(nullptr, nullptr, [] {
        one = new Registry;
        count_ = 0;
      });
      return new Registry;
    }();
    return *one;
  }

  /// Whether no claim that overlaps `access` makes `races` true.
  template <class Races>
  bool is_free(const Access& access, Races races) {
    constexpr std::size_t longest_searched_list = 32;
    if (listed_ > 0 && access.start < highest_ && lowest_ < access.end) {
      if (listed_ > longest_searched_list) sort();
      for (const BufferClaim& claim : list_) {
        if (races(claim.access_)) return false;
      }
    }
    return tree_.empty() || is_free_in_tree(access, races);
  }

  void add(BufferClaim& claim) {
    lowest_ = listed_ > 0 ? std::min(lowest_, claim.access_.start) : claim.access_.start;
    highest_ = listed_ > 0 ? std::max(highest_, claim.access_.end) : claim.access_.end;
    ++listed_;
    list_.push_back(claim.link_);
  }

  void remove(BufferClaim& claim) {
    if (claim.sorted_) {
      remove_from_tree(claim);
    } else {
      claim.link_.unlink();
      --listed_;
    }
  }

  SpinLock lock;

 private:
  // Ranges are grouped by the bit width of their length. A search then starts at most that length before its range.
  using Key = std::tuple<int, std::uintptr_t, std::uintptr_t, std::uintptr_t, std::uint64_t>;

  struct Entry {
    Access access;
    std::size_t count = 0;  // Of equal claims.
  };

  static Key key_of(const Access& access) {
    return {std::bit_width(access.end - access.start), access.start, access.end,
            reinterpret_cast<std::uintptr_t>(access.queue), access.time * 2 + (access.writes ? 1 : 0)};
  }

  [[gnu::noinline]] void remove_from_tree(const BufferClaim& claim) {
    if (const auto entry = tree_.find(key_of(claim.access_)); --entry->second.count == 0) tree_.erase(entry);
  }

  [[gnu::noinline]] void sort() {
    for (; listed_ > 0; --listed_) {
      BufferClaim& claim = *list_.front();
      ++tree_.try_emplace(key_of(claim.access_), claim.access_).first->second.count;
      claim.sorted_ = true;
      claim.link_.unlink();
    }
  }

  template <class Races>
  [[gnu::noinline]] bool is_free_in_tree(const Access& access, Races races) const {
    for (auto next = tree_.begin(); next != tree_.end();) {
      const int width = std::get<0>(next->first);
      const std::uintptr_t longest = UINTPTR_MAX >> (64 - width);
      const auto end = tree_.lower_bound({width, access.end, 0, 0, 0});
      for (next = tree_.lower_bound({width, access.start - std::min(access.start, longest), 0, 0, 0}); next != end;
           ++next) {
        if (races(next->second.access)) return false;
      }
      next = tree_.lower_bound({width + 1, 0, 0, 0, 0});
    }
    return true;
  }

  IntrusiveList<BufferClaim> list_;
  std::size_t listed_ = 0;
  std::uintptr_t lowest_ = 0;
  std::uintptr_t highest_ = 0;
  std::map<Key, Entry> tree_;
};

bool BufferClaim::acquire() {
  if (access_.end <= access_.start) return true;
  Registry& registry = Registry::instance();
  const std::lock_guard lock(registry.lock);
  if (!registry.is_free(access_, [this](const Access& other) { return access_.races_with(other); })) return false;
  registry.add(*this);
  count_.store(count_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  held_ = true;
  return true;
}

[[gnu::noinline]] void BufferClaim::release_held() {
  held_ = false;
  if (fork_guard_.forked()) return;
  Registry& registry = Registry::instance();
  const std::lock_guard lock(registry.lock);
  registry.remove(*this);
  count_.store(count_.load(std::memory_order_relaxed) - 1, std::memory_order_relaxed);
}

[[gnu::noinline]] bool BufferClaim::is_free(const Access& access) {
  if (access.end <= access.start) return true;
  Registry& registry = Registry::instance();
  const std::lock_guard lock(registry.lock);
  return registry.is_free(access, [&](const Access& other) {
    return access.races_with(other) && (other.time <= Activation::now() || other.queue != Activation::own_queue());
  });
}

namespace {

/// Whether `test` holds for each access that `rank` makes in `call`.
template <class Test>
bool all_accesses(const Call& call, int rank, const void* queue, Test test) {
  const auto holds = [&](const auto& blocks, Side side, bool writes) {
    if (side == Side::unused) return true;
    if (blocks.list.empty() || blocks.flat.count > 0) return test(Access(blocks.flat, writes, queue));
    return std::ranges::all_of(blocks.list, [&](const auto& block) { return test(Access(block, writes, queue)); });
  };
  const auto sides = shape_of(call, rank);
  const bool only_read = call.kind == Kind::broadcast && rank == call.root;
  const bool in_place =
      sides.output == Side::single && sides.input == Side::single && call.output.flat.data == call.input.flat.data;
  return holds(call.output, sides.output, !only_read) && (in_place || holds(call.input, sides.input, false));
}

}  // namespace

bool CallClaims::acquire(const Call& call, int rank, const void* queue) {
  return all_accesses(call, rank, queue, [this](const Access& access) { return acquire(access); });
}

bool CallClaims::acquire(const Access& access) {
  if (claims_.emplace_back(access).acquire()) return true;
  release();
  return false;
}

bool CallClaims::are_free(const Call& call, int rank, const void* queue) {
  return all_accesses(call, rank, queue, BufferClaim::is_free);
}

}  // namespace colligo::comm
