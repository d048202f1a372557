// Meetings are numbered rounds. Each process draws a ticket in the open round and leaves its card under it. The last
// to come, or the first to give up, closes the round: it opens the next one, and then publishes the cards. Everyone
// judges those same cards, and so all succeed or all throw the same error.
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

namespace colligo::context {
namespace {

using namespace std::chrono_literals;

/// One recall gets rid of a claimant that has died. If they go on, the claimants are alive.
constexpr int max_recalls = 10;

// Version, rank and size open the line in every release, so that any two releases can name each other.
std::string write(const Card& card) {
  return fmt::format("{} {} {} {} {} {} {} {:d} {} [{}] {}\n", card.version, card.rank, card.size, card.machine,
                     card.nonce, card.identity.door, card.identity.pid, card.veteran, card.port,
                     fmt::join(card.addresses, ","), card.identity.host);
}

std::vector<Card> read(const std::string& text) {
  std::vector<Card> cards;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    Card& card = cards.emplace_back();
    if (!(words >> card.version >> card.rank >> card.size) || card.rank < 0 || card.rank >= card.size) {
      throw Error("colligo: init: the store holds something else under Colligo's keys");
    }
    words >> card.machine >> card.nonce >> card.identity.door >> card.identity.pid >> card.veteran >> card.port;
    std::string addresses;
    std::getline(words.ignore(2), addresses, ']');
    std::getline(words >> std::ws, card.identity.host);
    std::istringstream list(addresses);
    for (std::string address; std::getline(list, address, ',');) card.addresses.push_back(address);
  }
  std::ranges::stable_sort(cards, {}, &Card::rank);
  return cards;
}

class Round {
 public:
  Round(Store& store, Duration timeout)
      : store_(store),
        deadline_(timeout),
        number_(store.add("colligo/round", 0, limit())),
        prefix_(fmt::format("colligo/{}/", number_)) {}

  /// Returns whether there is no point in waiting for others.
  bool enter(const Card& mine) {
    const std::int64_t ticket = add("tickets", 1);
    store_.set(card_key(ticket), write(mine), limit());
    if (ticket >= mine.size) return true;
    // Ranks that disagree on the size may never reach it.
    const auto differs = [&](const Card& card) { return card.size != mine.size; };
    return ticket > 1 && store_.wait(card_key(1), grace) && std::ranges::any_of(read(fetch(card_key(1))), differs);
  }

  /// Returns whether the round was closed in time.
  bool await(const std::function<bool()>& interrupted) {
    // Only a caller who wants to be asked makes this more than one request.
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

  /// Without cards, all who have come enter the next round.
  void close(int rank, bool with_cards) {
    // Those who come second take their marks back, which leaves the closer's.
    if (add("closer", rank + 1) != rank + 1) return static_cast<void>(add("closer", -(rank + 1)));
    if (stopped_) add("quitter", rank + 1);
    store_.add("colligo/round", 1, limit());
    store_.set(prefix_ + "cards", with_cards ? collect(Deadline(grace)) : "", limit());
  }

  /// `patience` is for a process between its ticket and its card.
  std::string collect(Deadline patience) {
    std::string cards;
    for (std::int64_t ticket = 1, drawn = add("tickets", 0); ticket <= drawn; ++ticket) {
      if (store_.wait(card_key(ticket), patience.left())) cards += fetch(card_key(ticket));
    }
    return cards;
  }

  std::vector<Card> cards() {
    if (!store_.wait(prefix_ + "cards", limit() + grace) && add("heirs", 1) == 1) close_for_the_closer();
    return read(fetch(prefix_ + "cards"));
  }

  /// After a failure: stays a moment for the others to learn of it, in case the store goes with this process.
  void linger(std::size_t present) noexcept {
    try {
      if (add("informed", 1) == static_cast<std::int64_t>(present)) store_.set(prefix_ + "over", "1", grace);
      store_.wait(prefix_ + "over", 500ms);
    } catch (const std::exception&) {
      // The store has gone already, and the error that matters is the meeting's.
    }
  }

 private:
  static constexpr Duration grace = 5s;

  /// A key that is set, or about to be. A `get` that times out does not say whether the store is silent; an `add` does.
  std::string fetch(const std::string& key) {
    try {
      return store_.get(key, limit());
    } catch (const Timeout&) {
      add("tickets", 0);
      return store_.get(key, grace);
    }
  }

  /// It was lost halfway, and counts as missing.
  void close_for_the_closer() {
    const std::int64_t closer = add("closer", 0) - 1;
    if (store_.add("colligo/round", 0, limit()) == number_) store_.add("colligo/round", 1, limit());
    std::string cards;
    for (const Card& card : read(collect(Deadline(Duration::zero())))) cards += card.rank == closer ? "" : write(card);
    store_.set(prefix_ + "cards", cards, limit());
  }

  Duration limit() const { return std::max(deadline_.left(), grace); }
  std::string card_key(std::int64_t ticket) const { return fmt::format("{}card/{}", prefix_, ticket); }
  std::int64_t add(const char* counter, std::int64_t amount) { return store_.add(prefix_ + counter, amount, limit()); }

  Store& store_;
  Deadline deadline_;
  std::int64_t number_;
  std::string prefix_;
  bool stopped_ = false;
};

template <class View>
void require_unanimous(const std::vector<Card>& cards, std::string_view trouble, View view) {
  std::vector<Camp> camps;
  for (const Card& card : cards) enlist(camps, view(card), card.rank);
  if (camps.size() > 1) throw Mismatch(fmt::format("colligo: init: {}{}", trouble, list_views(camps)), minority(camps));
}

/// Throws unless the cards, sorted by rank, make a whole job that includes `mine`.
void judge(std::vector<Card> cards, const Card& mine, Duration timeout) {
  const bool included = std::ranges::count(cards, mine.nonce, &Card::nonce) > 0;
  if (!included) cards.insert(std::ranges::upper_bound(cards, mine.rank, {}, &Card::rank), mine);
  require_unanimous(cards, "ranks run different versions of Colligo", [](const Card& card) { return card.version; });
  require_unanimous(cards, "ranks disagree on the size of the job",
                    [](const Card& card) { return fmt::format("size {}", card.size); });

  std::vector<int> duplicates;
  std::vector<int> missing;
  std::string claims;
  for (int rank = 0; rank < mine.size; ++rank) {
    const std::span claimants(std::ranges::lower_bound(cards, rank, {}, &Card::rank),
                              std::ranges::upper_bound(cards, rank, {}, &Card::rank));
    if (claimants.empty() || (!included && rank == mine.rank && claimants.size() == 1)) missing.push_back(rank);
    if (claimants.size() < 2) continue;
    duplicates.push_back(rank);
    for (const Card& card : claimants) {
      claims += fmt::format("\n  rank {} (host {}, pid {})", rank, card.identity.host, card.identity.pid);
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

/// Nothing, if the round was called again.
std::vector<Card> attend(Round round, const Card& mine, Duration timeout, const std::function<bool()>& interrupted) {
  // Whoever gives up closes the round, so that another attempt starts afresh.
  if (round.enter(mine) || !round.await(interrupted)) round.close(mine.rank, true);
  if (round.stopped()) throw Aborted("colligo: init: interrupted", {mine.rank});

  std::vector<Card> cards = round.cards();
  if (cards.empty()) return cards;
  try {
    if (const auto quitter = std::ssize(cards) < mine.size ? round.quitter() : std::nullopt) {
      throw Aborted(fmt::format("colligo: init: rank {} was interrupted", *quitter), {*quitter});
    }
    judge(cards, mine, timeout);
  } catch (const Error&) {
    round.linger(cards.size());
    throw;
  }
  return cards;
}

}  // namespace

Card Card::draw(int rank, int size, const std::string& door) {
  // Host names lie. Abstract sockets are shared by exactly the processes of one kernel and one network namespace.
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network {};
  stat("/proc/self/ns/net", &network);
  return {.version = std::string(colligo::version()),
          .rank = rank,
          .size = size,
          .machine = fmt::format("boot={},net={}", boot, network.st_ino),
          .nonce = random_token(),
          .identity = {host_name(), getpid(), door}};
}

std::vector<Card> meet(Store& store, const Card& mine, Duration timeout, const std::function<bool()>& interrupted) {
  const Deadline deadline(timeout);
  for (int recalls = 0; recalls < max_recalls; ++recalls) {
    std::vector<Card> cards = attend(Round(store, deadline.left()), mine, timeout, interrupted);
    if (!cards.empty()) return cards;
  }
  throw Mismatch(fmt::format("colligo: init: rank {} cannot join the running job, in which some rank is claimed twice",
                             mine.rank));
}

std::vector<Card> waiting(Store& store) { return read(Round(store, {}).collect(Deadline(Duration::zero()))); }

void call_again(Store& store) { Round(store, {}).close(0, false); }

}  // namespace colligo::context
