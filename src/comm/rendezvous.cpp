// A rendezvous is a numbered round in the store. Each process takes a ticket from the open round's counter and stores
// its peer record under that ticket. The last process to arrive, or the first to give up, closes the round: it opens
// the next round, and then publishes all the records under the key "cards". Every process validates that same list, so
// all succeed or all throw the same error.
#include "comm/rendezvous.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <fstream>
#include <optional>
#include <span>
#include <sstream>

#include "util/process.hpp"
#include "util/rank_format.hpp"
#include "util/wait.hpp"

namespace colligo::comm {
namespace {

using namespace std::chrono_literals;

/// How often a process enters a restarted round (see `restart_rendezvous`). One restart removes a dead process that
/// claims a rank, so repeated restarts mean that two live processes claim it.
constexpr int max_recalls = 10;

// Formats a record as one line. Every release starts the line with version, rank and size, so that any two releases can
// report a version mismatch.
std::string write(const PeerRecord& record) {
  return fmt::format("{} {} {} {} {} {} {} {:d} {} [{}] {}\n", record.version, record.rank, record.size, record.machine,
                     record.nonce, record.peer_info.fd_exchange, record.peer_info.pid, record.survivor, record.port,
                     fmt::join(record.addresses, ","), record.peer_info.host);
}

std::vector<PeerRecord> read(const std::string& text) {
  std::vector<PeerRecord> records;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    PeerRecord& record = records.emplace_back();
    if (!(words >> record.version >> record.rank >> record.size) || record.rank < 0 || record.rank >= record.size) {
      throw Error("colligo: init: the store holds something else under Colligo's keys");
    }
    words >> record.machine >> record.nonce >> record.peer_info.fd_exchange >> record.peer_info.pid >>
        record.survivor >> record.port;
    std::string addresses;
    std::getline(words.ignore(2), addresses, ']');
    std::getline(words >> std::ws, record.peer_info.host);
    std::istringstream list(addresses);
    for (std::string address; std::getline(list, address, ',');) record.addresses.push_back(address);
  }
  std::ranges::stable_sort(records, {}, &PeerRecord::rank);
  return records;
}

class Round {
 public:
  Round(Store& store, Duration timeout)
      : store_(store),
        deadline_(timeout),
        number_(store.add("colligo/round", 0, limit())),
        prefix_(fmt::format("colligo/{}/", number_)) {}

  /// Takes a ticket and stores `mine`. Returns true if this process should close the round without waiting.
  bool enter(const PeerRecord& mine) {
    const std::int64_t ticket = add("tickets", 1);
    store_.set(record_key(ticket), write(mine), limit());
    if (ticket >= mine.size) return true;
    // Close early if the first record has another size, because the tickets might then never reach `mine.size`.
    const auto differs = [&](const PeerRecord& record) { return record.size != mine.size; };
    return ticket > 1 && store_.wait(record_key(1), grace) && std::ranges::any_of(read(fetch(record_key(1))), differs);
  }

  /// Waits for the round to close. Returns false on a timeout or an interrupt.
  bool await(const std::function<bool()>& interrupted) {
    // Wait in short slices if `interrupted` must be polled, and otherwise in a single request to the store.
    while (!store_.wait(prefix_ + "cards", interrupted ? std::min(5 * tick, deadline_.left()) : deadline_.left())) {
      stopped_ = interrupted && interrupted();
      if (stopped_ || deadline_.passed()) return false;
    }
    return true;
  }

  bool stopped() const { return stopped_; }

  /// The rank whose interruption closed the round, if one did.
  std::optional<int> quitter() {
    const std::int64_t mark = add("quitter", 0);
    return mark == 0 ? std::nullopt : std::optional(static_cast<int>(mark - 1));
  }

  /// Closes the round, unless another process has. If `with_records` is false, publishes an empty list, which makes
  /// every waiting process enter the next round.
  void close(int rank, bool with_records) {
    // The first process to add to "closer" wins. The others subtract again, so the counter keeps the winner's rank + 1.
    if (add("closer", rank + 1) != rank + 1) return static_cast<void>(add("closer", -(rank + 1)));
    if (stopped_) add("quitter", rank + 1);
    store_.add("colligo/round", 1, limit());
    store_.set(prefix_ + "cards", with_records ? collect(Deadline(grace)) : "", limit());
  }

  /// Concatenates the records of all tickets. Waits until `patience` for a process that has taken a ticket but has not
  /// yet stored its record.
  std::string collect(Deadline patience) {
    std::string records;
    for (std::int64_t ticket = 1, drawn = add("tickets", 0); ticket <= drawn; ++ticket) {
      if (store_.wait(record_key(ticket), patience.left())) records += fetch(record_key(ticket));
    }
    return records;
  }

  std::vector<PeerRecord> records() {
    if (!store_.wait(prefix_ + "cards", limit() + grace) && add("heirs", 1) == 1) close_for_the_closer();
    return read(fetch(prefix_ + "cards"));
  }

  /// After a failure, waits briefly until all `present` processes have seen it too, because this process may be the one
  /// that serves the store.
  void linger(std::size_t present) noexcept {
    try {
      if (add("informed", 1) == static_cast<std::int64_t>(present)) store_.set(prefix_ + "over", "1", grace);
      store_.wait(prefix_ + "over", 500ms);
    } catch (const std::exception&) {
      // The store has already gone. The caller reports the rendezvous's error, which matters more.
    }
  }

 private:
  static constexpr Duration grace = 5s;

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

  /// Finishes closing the round for a closer that was lost halfway. Omits the closer's record, so it is reported
  /// missing.
  void close_for_the_closer() {
    const std::int64_t closer = add("closer", 0) - 1;
    if (store_.add("colligo/round", 0, limit()) == number_) store_.add("colligo/round", 1, limit());
    std::string records;
    for (const PeerRecord& record : read(collect(Deadline(Duration::zero()))))
      records += record.rank == closer ? "" : write(record);
    store_.set(prefix_ + "cards", records, limit());
  }

  Duration limit() const { return std::max(deadline_.left(), grace); }
  std::string record_key(std::int64_t ticket) const { return fmt::format("{}card/{}", prefix_, ticket); }
  std::int64_t add(const char* counter, std::int64_t amount) { return store_.add(prefix_ + counter, amount, limit()); }

  Store& store_;
  Deadline deadline_;
  std::int64_t number_;
  std::string prefix_;
  bool stopped_ = false;
};

template <class View>
void require_unanimous(const std::vector<PeerRecord>& records, std::string_view trouble, View view) {
  std::vector<RanksByValue> buckets;
  for (const PeerRecord& record : records) add_rank(buckets, view(record), record.rank);
  if (buckets.size() > 1)
    throw Mismatch(fmt::format("colligo: init: {}{}", trouble, list_views(buckets)), minority(buckets));
}

/// Throws unless the peer records, sorted by rank, make a whole job that includes `mine`.
void judge(std::vector<PeerRecord> records, const PeerRecord& mine, Duration timeout) {
  const bool included = std::ranges::count(records, mine.nonce, &PeerRecord::nonce) > 0;
  if (!included) records.insert(std::ranges::upper_bound(records, mine.rank, {}, &PeerRecord::rank), mine);
  require_unanimous(records, "ranks run different versions of Colligo",
                    [](const PeerRecord& record) { return record.version; });
  require_unanimous(records, "ranks disagree on the size of the job",
                    [](const PeerRecord& record) { return fmt::format("size {}", record.size); });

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
      claims += fmt::format("\n  rank {} (host {}, pid {})", rank, record.peer_info.host, record.peer_info.pid);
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

/// Takes part in one round, and returns the validated records. Returns none if `restart_rendezvous` restarted the
/// round.
std::vector<PeerRecord> attend(Round round, const PeerRecord& mine, Duration timeout,
                               const std::function<bool()>& interrupted) {
  // A process that gives up also closes the round, so that a later attempt starts in a fresh one.
  if (round.enter(mine) || !round.await(interrupted)) round.close(mine.rank, true);
  if (round.stopped()) throw Aborted("colligo: init: interrupted", {mine.rank});

  std::vector<PeerRecord> records = round.records();
  if (records.empty()) return records;
  try {
    if (const auto quitter = std::ssize(records) < mine.size ? round.quitter() : std::nullopt) {
      throw Aborted(fmt::format("colligo: init: rank {} was interrupted", *quitter), {*quitter});
    }
    judge(records, mine, timeout);
  } catch (const Error&) {
    round.linger(records.size());
    throw;
  }
  return records;
}

}  // namespace

PeerRecord PeerRecord::draw(int rank, int size, const std::string& fd_exchange) {
  // Identify the machine by boot id and network namespace, because host names are unreliable. Exactly the processes
  // that share both can reach each other's abstract sockets.
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network {};
  stat("/proc/self/ns/net", &network);
  return {.version = std::string(colligo::version()),
          .rank = rank,
          .size = size,
          .machine = fmt::format("boot={},net={}", boot, network.st_ino),
          .nonce = random_token(),
          .peer_info = {host_name(), getpid(), fd_exchange}};
}

std::vector<PeerRecord> meet(Store& store, const PeerRecord& mine, Duration timeout,
                             const std::function<bool()>& interrupted) {
  const Deadline deadline(timeout);
  for (int recalls = 0; recalls < max_recalls; ++recalls) {
    std::vector<PeerRecord> records = attend(Round(store, deadline.left()), mine, timeout, interrupted);
    if (!records.empty()) return records;
  }
  throw Mismatch(fmt::format("colligo: init: rank {} cannot join the running job, in which some rank is claimed twice",
                             mine.rank));
}

std::vector<PeerRecord> waiting(Store& store) { return read(Round(store, {}).collect(Deadline(Duration::zero()))); }

void restart_rendezvous(Store& store) { Round(store, {}).close(0, false); }

}  // namespace colligo::comm
