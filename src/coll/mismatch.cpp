#include "coll/mismatch.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "coll/signature.hpp"
#include "util/rank_format.hpp"
#include "util/shape.hpp"

namespace colligo::coll {
namespace {

using Run = std::function<void(const Call&)>;

constexpr std::size_t max_lines = 12;
constexpr std::size_t max_description = 400;

struct Statement {
  bool refused;
  std::int64_t coalesced;  // How many calls, or -1 for a single one.
  std::uint64_t digest;
  std::array<char, max_description + 4> description;
};

/// The first sender whose element count differs from what a rank expects. `from` is -1 if there is none.
struct Complaint {
  std::int64_t from = -1;
  std::uint64_t sent = 0;
  std::uint64_t expected = 0;
};

struct Account {
  std::vector<int> culprits;
  std::vector<std::string> lines;
};

template <class T>
std::vector<T> gather_all(const Run& run, const T& mine, int ranks) {
  std::vector<T> all(ranks);
  run({.kind = Kind::all_gather, .output = all, .input = std::span(&mine, 1)});
  return all;
}

Statement statement_of(bool refused, std::int64_t coalesced, std::uint64_t digest, std::string text) {
  if (text.size() > max_description) text = std::string(clip(text, max_description)) + "...";
  Statement statement{refused, coalesced, digest, {}};
  text.copy(statement.description.data(), text.size());
  return statement;
}

Statement statement_of(const fault::CommState& comm_state, const Call& call, const std::string& refusal) {
  if (!refusal.empty()) return statement_of(true, -1, 0, fmt::format("{} refused: {}", name(call.kind), refusal));
  return statement_of(false, -1, sign(call, comm_state.rank(), comm_state.size()).digest,
                      describe(call, comm_state.size()));
}

Statement statement_of(const fault::CommState& comm_state, std::span<const Call> calls, const std::string& refusal) {
  if (!refusal.empty()) return statement_of(true, -1, 0, fmt::format("coalesced, refused: {}", refusal));
  return statement_of(false, std::ssize(calls), sign(calls, comm_state.rank(), comm_state.size()).digest,
                      describe(calls, comm_state.size(), max_description));
}

std::vector<RanksByValue> buckets_of(const std::vector<Statement>& statements) {
  std::vector<RanksByValue> buckets;
  for (int rank = 0; rank < std::ssize(statements); ++rank) {
    add_rank(buckets, fmt::format("{} {}", statements[rank].digest, statements[rank].description.data()), rank);
  }
  return buckets;
}

/// Explains a mismatch in which the ranks made different calls. Blames the ranks whose call was refused, or else the
/// minority.
Account contrast_calls(const fault::CommState& comm_state, const std::vector<Statement>& statements,
                       const std::vector<RanksByValue>& buckets) {
  Account account;
  for (int rank = 0; rank < comm_state.size(); ++rank) {
    if (statements[rank].refused) account.culprits.push_back(rank);
  }
  if (account.culprits.empty()) account.culprits = minority(buckets);

  std::size_t width = 0;
  for (const RanksByValue& bucket : buckets) width = std::max(width, name_ranks(bucket.ranks).size());
  for (const auto& [view, ranks] : buckets) {
    const bool lone_culprit = ranks.size() == 1 && std::ranges::binary_search(account.culprits, ranks.front());
    account.lines.push_back(fmt::format("{:{}}  {}{}", name_ranks(ranks), width,
                                        statements[ranks.front()].description.data(),
                                        lone_culprit ? "    " + comm_state.rank_map().whereabouts(ranks.front()) : ""));
  }
  return account;
}

/// Explains a mismatch in which the ranks made the same call, but send and receive counts differ. Blames the ranks that
/// are involved in the most differing pairs. The root is not blamed if its counts match those of any peer.
Account contrast_counts(const Run& run, const Call& call, int rank, int ranks) {
  std::vector<std::uint64_t> sent(ranks);
  for (int peer = 0; peer < ranks; ++peer) sent[peer] = traffic(call, rank, peer, ranks).sent;
  run({.kind = Kind::all_to_all, .output = sent, .input = sent});

  std::vector<int> disputes(ranks);
  Complaint first;
  for (int from = ranks - 1; from >= 0; --from) {
    const std::uint64_t expected = traffic(call, rank, from, ranks).expected;
    if (sent[from] == expected) continue;
    ++disputes[from];
    ++disputes[rank];
    first = {from, sent[from], expected};
  }
  run({.kind = Kind::all_reduce, .output = disputes, .input = disputes});
  const std::vector<Complaint> complaints = gather_all(run, first, ranks);

  Account account;
  if (is_rooted(call.kind) && disputes[call.root] < ranks - 1) disputes[call.root] = 0;
  const int most = std::ranges::max(disputes);
  for (int to = 0; to < ranks; ++to) {
    if (disputes[to] == most) account.culprits.push_back(to);
    const Complaint& complaint = complaints[to];
    if (complaint.from < 0) continue;
    account.lines.push_back(fmt::format("{}: rank {} sends {} elements to rank {}, which expects {}",
                                        describe(call, ranks), complaint.from, complaint.sent, to, complaint.expected));
  }
  return account;
}

Account contrast(const Run& run, const fault::CommState& comm_state, const Call& call, const std::string& refusal) {
  const std::vector<Statement> statements = gather_all(run, statement_of(comm_state, call, refusal), comm_state.size());
  const std::vector<RanksByValue> buckets = buckets_of(statements);
  return buckets.size() > 1 ? contrast_calls(comm_state, statements, buckets)
                            : contrast_counts(run, call, comm_state.rank(), comm_state.size());
}

/// Returns the index of the first call on which the ranks' coalesced lists differ. The lists are equally long.
std::size_t first_dispute(const Run& run, std::span<const Call> calls, int rank, int ranks) {
  std::vector<std::uint64_t> least;
  std::vector<std::uint64_t> balances;
  for (const Call& call : calls) {
    const Signature signature = sign(call, rank, ranks);
    least.push_back(signature.digest);
    balances.push_back(signature.count_checksum);
  }
  std::vector<std::uint64_t> greatest(calls.size());
  run({Kind::all_reduce, greatest, least, Op::max});
  run({Kind::all_reduce, least, least, Op::min});
  run({Kind::all_reduce, balances, balances, Op::sum});
  std::size_t member = 0;
  while (member + 1 < calls.size() && least[member] == greatest[member] && balances[member] == 0) ++member;
  return member;
}

fault::Failure failure_of(const OpMonitor& op_monitor, std::string text, Account account) {
  if (account.lines.size() > max_lines) {
    account.lines.resize(max_lines);
    account.lines.emplace_back("...");
  }
  for (const std::string& entry : account.lines) text += "\n  " + entry;
  return {Fault::mismatch, std::move(account.culprits), op_monitor.comm_state().headline(op_monitor.subject(), text)};
}

}  // namespace

fault::Failure explain_mismatch(const Run& run, const OpMonitor& op_monitor, const Call& call,
                                const std::string& refusal) {
  return failure_of(op_monitor, "ranks disagree", contrast(run, op_monitor.comm_state(), call, refusal));
}

fault::Failure explain_mismatch(const Run& run, const OpMonitor& op_monitor, std::span<const Call> calls,
                                const std::string& refusal) {
  const fault::CommState& comm_state = op_monitor.comm_state();
  const std::vector<Statement> statements =
      gather_all(run, statement_of(comm_state, calls, refusal), comm_state.size());
  const auto as_long = [&](const Statement& statement) { return statement.coalesced == std::ssize(calls); };
  if (calls.empty() || !std::ranges::all_of(statements, as_long)) {
    return failure_of(op_monitor, "ranks disagree", contrast_calls(comm_state, statements, buckets_of(statements)));
  }
  const std::size_t member = first_dispute(run, calls, comm_state.rank(), comm_state.size());
  return failure_of(op_monitor, fmt::format("ranks disagree about calls[{}] of {} coalesced", member, calls.size()),
                    contrast(run, comm_state, calls[member], {}));
}

}  // namespace colligo::coll
