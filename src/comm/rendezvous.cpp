// A rendezvous is a numbered round in the store. Each process takes a ticket from the open round's counter and stores
// its peer record under that ticket. One process then closes the round: it opens the next round, and publishes all the
// records as one list. Every process validates that same list, so all succeed or all throw the same error. An empty
// list restarts the rendezvous: the live processes enter the next round, and the records of dead ones are left behind.
//
// Each process makes a few requests, however large the job is. The closer reads the records in batches, and the first
// process of each host to see the round closed reads the list and relays it to the others there.
//
// A store may outlive a job, as torchrun's does. Its open round may then hold *stale* records, of an attempt that was
// killed. They come first, so a round has none if the holder of ticket 1, its *leader*, is alive. Therefore the last
// process to arrive asks the leader to close the round. A dead leader does not, and the round is restarted as soon as
// it has more tickets than ranks, or when the leader's heartbeat is missed.
#include "comm/rendezvous.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <colligo/batch_store.hpp>
#include <colligo/error.hpp>
#include <optional>
#include <span>

#include "bootstrap/secondary_failure.hpp"
#include "bootstrap/slow_init_warning.hpp"
#include "util/digest.hpp"
#include "util/printable.hpp"
#include "util/rank_format.hpp"
#include "util/serialize.hpp"
#include "util/wait.hpp"

namespace colligo::comm {
namespace {

using namespace std::chrono_literals;

/// How often a process enters a restarted round. One restart removes the records of dead processes, so repeated
/// restarts mean that two live processes claim one rank.
constexpr int max_round_restarts = 10;

/// Torch's store refuses a value of more than 8 MiB, so a list is stored in parts. All but the last have this size.
constexpr std::size_t list_part_bytes = 4 << 20;
constexpr std::int64_t records_per_batch = 16'384;

/// Shortens `text` to one printable line. If that changes it, appends a digest, so that different texts still differ.
std::string comparable(const std::string& text) {
  const std::string shown = printable(clip(text, 100));
  return shown == text ? text : fmt::format("{} #{:016x}", shown, Digest().add(text).value());
}

/// The ranks below `size` that have no record in `records`, which is sorted by rank.
std::vector<int> absent_ranks(const std::vector<PeerRecord>& records, int size) {
  std::vector<int> absent;
  for (int rank = 0; rank < size; ++rank) {
    if (!std::ranges::binary_search(records, rank, {}, &PeerRecord::rank)) absent.push_back(rank);
  }
  return absent;
}

/// Why a round was closed before all ranks had arrived, unless that was a timeout.
struct EarlyClose {
  bool interrupted = false;  // Otherwise the ranks have exited.
  std::vector<int> ranks;
  std::string text;

  static auto fields(auto& self) { return std::tie(self.interrupted, self.ranks, self.text); }
};

/// The keys of the round that is open at construction.
class Round {
 public:
  static constexpr Duration grace = 5s;

  Round(Store& store, Deadline deadline)
      : store_(store),
        deadline_(deadline),
        number_(store.add(round_key, 0, limit())),
        prefix_(fmt::format("colligo/{}/", number_)) {}

  struct Entry {
    std::int64_t ticket;
    bool sizes_differ;  // Some earlier record has another size, so the tickets may never reach ours.
  };

  Entry enter(const PeerRecord& mine) {
    const std::int64_t ticket = add("tickets", 1);
    store_.set(record_key(ticket), write_record(mine), limit());
    // One counter holds the number of records in its upper half, and the sum of their sizes in its lower half.
    constexpr std::int64_t one = std::int64_t{1} << 32;
    const std::int64_t sizes = add("sizes", one + mine.size);
    return {ticket, sizes % one != sizes / one * mine.size};
  }

  void wake_leader() { store_.set(prefix_ + "ready", "1", limit()); }
  bool await_wake(Duration timeout) { return woken_ = store_.wait(prefix_ + "ready", timeout); }
  bool await_list(Duration timeout) { return store_.wait(list_key(), timeout); }

  /// Adds to a counter that a waiting process polls. It does not wait long for the store, so that the process still
  /// notices an interrupt. Returns nothing if the store does not answer.
  std::optional<std::int64_t> try_add(const char* counter, std::int64_t amount) {
    try {
      return store_.add(prefix_ + counter, amount, 1s);
    } catch (const Timeout&) {
      return std::nullopt;
    }
  }

  /// Opens the next round and returns true, unless another process closes this one. The caller must then `publish`.
  bool begin_close(int rank) {
    // The first process to add to "closer" wins. The others subtract again, so the counter keeps the winner's rank + 1.
    if (add("closer", rank + 1) != rank + 1) return add("closer", -(rank + 1)), false;
    store_.add(round_key, 1, limit());
    return true;
  }

  void publish(const std::string& records) {
    const std::string list = compact_list(records);
    // The first part goes last, because it says that the round is closed.
    for (std::size_t part = list.size() / list_part_bytes + 1; part-- > 0;)
      store_.set(list_key(part), list.substr(part * list_part_bytes, list_part_bytes), limit());
    published_ = list;
    if (!woken_) wake_leader();
  }

  void set_early_close(const EarlyClose& cause) { store_.set(prefix_ + "cause", pack(cause), limit()); }
  std::optional<EarlyClose> early_close() {
    return store_.wait(prefix_ + "cause", {}) ? unpack<EarlyClose>(fetch(prefix_ + "cause")) : std::nullopt;
  }

  /// Concatenates the records of all tickets. Waits until `patience` for a process that has taken a ticket but has not
  /// yet stored its record.
  std::string collect(Deadline patience) {
    std::string records;
    for (std::int64_t ticket = 1, drawn = add("tickets", 0); ticket <= drawn;) {
      std::vector<std::string> keys;
      while (ticket <= drawn && std::ssize(keys) < records_per_batch) keys.push_back(record_key(ticket++));
      for (const auto& record : get_all(store_, keys, patience.left())) records += record.value_or("");
    }
    return records;
  }

  /// Waits for the closer to publish its list, and does so in its place if it was lost halfway. If this process wants
  /// a `restart`, the closer may be of an earlier attempt, and is given only `grace` to open the next round.
  void await_closer(bool restart) {
    if (await_list(grace)) return;
    const auto still_open = [this] { return store_.add(round_key, 0, limit()) == number_; };
    restart = restart && still_open();
    if ((!restart && await_list(limit())) || add("takeover", 1) != 1) return;
    const std::int64_t closer = add("closer", 0) - 1;
    if (still_open()) store_.add(round_key, 1, limit());
    // Omits the closer's record, so that it is reported missing.
    std::string records;
    for (const PeerRecord& record : read_list(restart ? "" : collect(Deadline(Duration::zero()))))
      records += record.rank == closer ? "" : write_record(record);
    publish(records);
  }

  /// Returns the list of the closed round. Of the processes on a host that have a `relay`, one reads it from the store.
  std::string list(const PeerRecord& mine, ListRelay* relay) {
    if (published_) return *published_;
    if (relay == nullptr) return fetch_list();
    const std::string host = fmt::format("{}host/{:016x}/", prefix_, Digest().add(mine.machine).add(mine.user).value());
    if (store_.add(host + "readers", 1, limit()) != 1) {
      // Nothing comes if the reader is lost, or if the list lacks this process. The reader is given longer in a larger
      // job, because all hosts read at once.
      await_or_set(host + "relayed", 1s + 1ms * mine.size);
      auto relayed = relay->receive(number_);
      return relayed ? std::move(*relayed) : fetch_list();
    }
    std::string list = fetch_list();
    std::vector<PeerRecord> neighbours = read_host(list, mine);
    std::erase_if(neighbours, [&](const PeerRecord& record) { return record.nonce == mine.nonce; });
    relay->send(neighbours, number_, list);
    store_.set(host + "relayed", "", limit());
    return list;
  }

  /// After a failure, waits briefly until all `present` processes have seen it too, because this process may be the one
  /// that serves the store.
  void await_readers(std::size_t present) noexcept {
    try {
      if (add("informed", 1) == static_cast<std::int64_t>(present)) store_.set(prefix_ + "over", "1", grace);
      await_or_set(prefix_ + "over", 500ms);
    } catch (const std::exception&) {
      // The store has already gone. The caller reports the rendezvous's error, which matters more.
    }
  }

 private:
  // These keys, "tickets" and "closer" keep their names in every release, so that ranks of two releases find each other
  // and report the mismatch.
  static constexpr const char* round_key = "colligo/round";
  std::string record_key(std::int64_t ticket) const { return fmt::format("{}card/{}", prefix_, ticket); }
  std::string list_key(std::size_t part = 0) const {
    return part == 0 ? prefix_ + "cards" : fmt::format("{}cards/{}", prefix_, part);
  }

  /// Waits for a key that only ends a wait. If it is not set in time, sets it, because a wait in torch's store goes on
  /// in the background until then.
  void await_or_set(const std::string& key, Duration timeout) {
    if (!store_.wait(key, timeout)) store_.set(key, "", grace);
  }

  std::string fetch_list() {
    std::string list;
    for (std::size_t part = 0; list.size() == part * list_part_bytes; ++part) list += fetch(list_key(part));
    return list;
  }

  /// Gets a key that is set, or is about to be. After a timeout, an `add` tests whether the store still answers, which
  /// the `get` does not reveal; if it does, the `get` is tried once more.
  std::string fetch(const std::string& key) {
    try {
      return store_.get(key, limit());
    } catch (const Timeout&) {
      add("tickets", 0);
      return store_.get(key, grace);
    }
  }

  Duration limit() const { return std::max(deadline_.left(), grace); }
  std::int64_t add(const char* counter, std::int64_t amount) { return store_.add(prefix_ + counter, amount, limit()); }

  Store& store_;
  Deadline deadline_;
  std::int64_t number_;
  std::string prefix_;
  bool woken_ = false;                    // This process is the leader, and has been woken.
  std::optional<std::string> published_;  // The list, if this process has closed the round.
};

template <class View>
void require_unanimous(const std::vector<PeerRecord>& records, std::string_view trouble, View view,
                       std::string_view remedy = {}) {
  std::vector<RanksByValue> buckets;
  for (const PeerRecord& record : records) {
    if (const std::string seen = view(record); !seen.empty()) add_rank(buckets, seen, record.rank);
  }
  if (buckets.size() <= 1) return;
  throw Mismatch(printable_lines(fmt::format("colligo: init: {}{}{}", trouble, list_views(buckets), remedy)),
                 minority(buckets));
}

/// Throws unless the peer records, sorted by rank, make a whole job that includes `mine`.
void validate(std::vector<PeerRecord> records, const PeerRecord& mine, Duration timeout) {
  const bool included = std::ranges::count(records, mine.nonce, &PeerRecord::nonce) > 0;
  if (!included) records.insert(std::ranges::upper_bound(records, mine.rank, {}, &PeerRecord::rank), mine);
  require_unanimous(records, "ranks run different versions of Colligo",
                    [](const PeerRecord& record) { return record.version; });
  require_unanimous(
      records, "ranks run different programs", [](const PeerRecord& record) { return record.program; },
      "\n  If these are two jobs, give each its own port. To join them on purpose, give all ranks the same "
      "COLLIGO_TOKEN.");
  require_unanimous(records, "ranks disagree on the size of the job",
                    [](const PeerRecord& record) { return fmt::format("size {}", record.size); });
  require_unanimous(
      records, "ranks give the group different names",
      [](const PeerRecord& record) { return fmt::format("\"{}\"", record.group); },
      "\n  All ranks must make their groups in the same order.");
  require_unanimous(records, "ranks disagree on COLLIGO_ENCRYPT",
                    [](const PeerRecord& record) { return std::string(record.encrypt ? "1" : "0"); });

  std::vector<int> duplicates;
  std::vector<int> missing;
  std::string claims;
  for (int rank = 0; rank < mine.size; ++rank) {
    const std::span claimants(std::ranges::lower_bound(records, rank, {}, &PeerRecord::rank),
                              std::ranges::upper_bound(records, rank, {}, &PeerRecord::rank));
    if (claimants.empty() || (!included && rank == mine.rank && claimants.size() == 1)) missing.push_back(rank);
    if (claimants.size() < 2) continue;
    duplicates.push_back(rank);
    for (const PeerRecord& record : claimants) {
      claims += fmt::format("\n  rank {} {}", rank, record.peer_info.whereabouts(rank, rank));
    }
  }
  if (!duplicates.empty()) {
    throw Mismatch(fmt::format("colligo: init: several processes claim {}{}", name_ranks(duplicates), claims),
                   duplicates);
  }
  if (!missing.empty()) {
    throw Timeout(fmt::format("colligo: init: {} of {} did not arrive in time (the limit here is {:g} s)",
                              name_ranks(missing), mine.size, seconds(timeout)),
                  missing);
  }
}

/// One process's part in a rendezvous, through any restarts.
class Participant {
 public:
  Participant(Store& store, PeerRecord mine, const RendezvousOptions& options)
      : store_(store), mine_(std::move(mine)), options_(options) {
    mine_.group = comparable(mine_.group);
    mine_.program = comparable(mine_.program);
  }

  std::vector<PeerRecord> run() {
    for (int restarts = 0; restarts < max_round_restarts; ++restarts) {
      Round round(store_, deadline_);
      finish(round, enter(round));
      std::vector<PeerRecord> records = read_list(round.list(mine_, options_.relay));
      if (!records.empty()) return validated(round, std::move(records));
      maybe_stale_ = false;  // The next round was opened after this process arrived.
    }
    throw Mismatch(fmt::format(
        "colligo: init: rank {} cannot join the running job, in which some rank is claimed twice", mine_.rank));
  }

 private:
  /// What ended the wait in a round. All but `closed` make this process try to close it.
  enum class Event : std::uint8_t { closed, complete, stale, timeout, interrupt, exit };

  static constexpr Duration heartbeat_period = 1s;
  static constexpr int missed_heartbeats = 3;

  Event enter(Round& round) {
    const auto [ticket, sizes_differ] = round.enter(mine_);
    const bool leader = ticket == 1;
    if (ticket >= mine_.size || sizes_differ) {
      if (leader || !maybe_stale_) return Event::complete;
      if (ticket > mine_.size) return Event::stale;
      round.wake_leader();
    }
    return await(round, leader);
  }

  Event await(Round& round, bool leader) {
    Deadline next_check(heartbeat_period);
    std::optional<std::int64_t> first_heartbeat;
    for (int checks = 0;;) {
      const Duration slice = std::min({options_.interrupted ? 5 * tick : 500ms, deadline_.left(), next_check.left()});
      if (leader ? round.await_wake(slice) : round.await_list(slice)) return leader ? Event::complete : Event::closed;
      if (options_.interrupted && options_.interrupted()) return Event::interrupt;
      const bool late = deadline_.passed();
      const bool exited = !late && options_.exit_watch != nullptr && options_.exit_watch->poll();
      if (!late && !exited && !next_check.passed()) continue;
      // The leader looks at the list too, in case a closer was lost before it could wake the leader.
      if (leader && round.await_list(Duration::zero())) return Event::closed;
      if (late || exited) return late ? Event::timeout : Event::exit;

      next_check = Deadline(heartbeat_period);
      ++checks;
      if (leader) {
        round.try_add("heartbeat", 1);
      } else if (maybe_stale_ && checks == 1) {
        first_heartbeat = round.try_add("heartbeat", 0);
      } else if (maybe_stale_ && checks == 1 + missed_heartbeats) {
        if (first_heartbeat && first_heartbeat == round.try_add("heartbeat", 0)) return Event::stale;
      }
      if (warning_.passed()) warn(round);
    }
  }

  /// Says which ranks are missing, unless another process has.
  void warn(Round& round) {
    warning_ = Deadline(Duration::max());
    const auto warners = round.try_add("warned", 1);
    if (!warners) return bootstrap::warn_of_slow_init("the store, which does not answer");
    if (warners != 1) return;
    const std::vector<int> absent = absent_ranks(read_list(round.collect(Deadline(Duration::zero()))), mine_.size);
    if (absent.empty()) return;
    bootstrap::warn_of_slow_init(fmt::format("{} of {} to call init for group \"{}\" (the limit is {:g} s)",
                                             name_ranks(absent), mine_.size, mine_.group, seconds(options_.timeout)));
  }

  /// Closes the round after `event`, or waits for the process that does. One that gives up also closes it, so that a
  /// later attempt starts in a fresh round.
  void finish(Round& round, Event event) {
    if (event == Event::closed) return;
    const bool closer = round.begin_close(mine_.rank);
    if (closer) round.publish(list_after(round, event));
    if (event == Event::interrupt) throw Aborted("colligo: init: interrupted", {mine_.rank});
    if (!closer) round.await_closer(event == Event::stale);
  }

  std::string list_after(Round& round, Event event) const {
    if (event == Event::stale) return "";
    if (event == Event::interrupt) {
      round.set_early_close({true, {mine_.rank}, fmt::format("colligo: init: rank {} was interrupted", mine_.rank)});
    } else if (event == Event::exit) {
      const PeerLost error = options_.exit_watch->error();
      round.set_early_close({false, error.culprits(), error.what()});
    }
    std::string list = round.collect(Deadline(Round::grace));
    if (event != Event::complete || !maybe_stale_) return list;
    // A rank is listed twice if it died while it waited, and was started again. A restart shows whether both live.
    const std::vector<PeerRecord> records = read_list(list);
    return std::ranges::adjacent_find(records, {}, &PeerRecord::rank) == records.end() ? list : "";
  }

  std::vector<PeerRecord> validated(Round& round, std::vector<PeerRecord> records) const {
    try {
      if (const auto cause = std::ssize(records) < mine_.size ? round.early_close() : std::nullopt) {
        if (cause->interrupted) throw Aborted(printable(cause->text), cause->ranks);
        bootstrap::report_secondary_failure();
        throw PeerLost(printable(cause->text), cause->ranks);
      }
      validate(records, mine_, options_.timeout);
    } catch (const Error&) {
      round.await_readers(records.size());
      throw;
    }
    return records;
  }

  Store& store_;
  PeerRecord mine_;
  const RendezvousOptions& options_;
  Deadline deadline_{options_.timeout};
  Deadline warning_{bootstrap::init_warning_delay};
  bool maybe_stale_ = !options_.fresh;
};

}  // namespace

std::vector<PeerRecord> rendezvous(Store& store, const PeerRecord& mine, const RendezvousOptions& options) {
  return Participant(store, mine, options).run();
}

std::vector<PeerRecord> waiting(Store& store) {
  const Deadline now(Duration::zero());
  return read_list(Round(store, now).collect(now));
}

void restart_rendezvous(Store& store) {
  if (Round round(store, Deadline(Duration::zero())); round.begin_close(0)) round.publish("");
}

}  // namespace colligo::comm
