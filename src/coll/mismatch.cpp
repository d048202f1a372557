#include "coll/mismatch.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <optional>

#include "coll/operands.hpp"
#include "coll/signature.hpp"
#include "util/rank_format.hpp"
#include "util/shape.hpp"

namespace colligo::coll {
namespace {

using Run = std::function<void(const Call&)>;

constexpr std::size_t max_lines = 12;
constexpr std::size_t max_description = 400;

/// A string that can be sent. Longer text is cut short.
class Text {
 public:
  Text() = default;
  explicit Text(std::string_view text) {
    const std::string cut = std::string(clip(text, max_description)) + (text.size() > max_description ? "..." : "");
    cut.copy(letters_.data(), cut.size());
  }

  std::string_view view() const { return letters_.data(); }

 private:
  std::array<char, max_description + 4> letters_{};
};

/// A rank's call, apart from its element types and shapes.
struct Statement {
  bool refused = false;
  bool has_metadata = false;    // Whether those count in its signature.
  std::int64_t coalesced = -1;  // How many calls, or -1 for a single one.
  std::uint64_t digest = 0;
  Text description;
  std::uint16_t signature = 0;  // From its label.
};

struct TypeClaim {
  Dtype dtype;
  std::uint32_t grain;
  Text name;

  ElementType value() const { return {dtype, grain, name.view()}; }
  std::string text() const { return "of " + value().text(); }
};

struct ShapeClaim {
  ShapeClaim() = default;
  explicit ShapeClaim(const Operand& operand) : shape(operand.shape()), description(operand.text()) {}

  BlockShape shape;
  Text description;

  const BlockShape& value() const { return shape; }
  std::string text() const { return fmt::format("with {}", description.view()); }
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

/// `calls` is one call or a coalesced list.
template <class Calls>
Statement signed_statement(const fault::CommState& comm_state, const Calls& calls, std::int64_t coalesced,
                           std::string_view text) {
  const Signature whole = sign(calls, comm_state.rank(), comm_state.size());
  const Signature bare = sign(without_metadata(calls), comm_state.rank(), comm_state.size());
  return {false, whole != bare, coalesced, bare.digest, Text(text)};
}

Statement statement_of(const fault::CommState& comm_state, const Call& call, const std::string& refusal) {
  if (!refusal.empty()) {
    const std::string_view function = call.label.function != nullptr ? call.label.function : name(call.kind);
    return {.refused = true, .description = Text(fmt::format("{} refused: {}", function, refusal))};
  }
  Statement statement = signed_statement(comm_state, call, -1, describe(call, comm_state.size()));
  statement.signature = call.label.signature;
  return statement;
}

Statement statement_of(const fault::CommState& comm_state, std::span<const Call> calls, const std::string& refusal) {
  if (!refusal.empty()) return {.refused = true, .description = Text("coalesced, refused: " + refusal)};
  return signed_statement(comm_state, calls, std::ssize(calls), describe(calls, comm_state.size(), max_description));
}

std::vector<RanksByValue> buckets_of(const std::vector<Statement>& statements) {
  std::vector<RanksByValue> buckets;
  for (int rank = 0; rank < std::ssize(statements); ++rank) {
    add_rank(buckets, fmt::format("{} {}", statements[rank].digest, statements[rank].description.view()), rank);
  }
  return buckets;
}

/// Gives each bucket a line, with `text(rank)` for its first rank. A lone culprit's line also says where it runs.
template <class TextOf>
Account tabulate(const fault::CommState& comm_state, const std::vector<RanksByValue>& buckets,
                 std::vector<int> culprits, TextOf text) {
  Account account{std::move(culprits), {}};
  std::size_t width = 0;
  for (const RanksByValue& bucket : buckets) width = std::max(width, name_ranks(bucket.ranks).size());
  for (const auto& [view, ranks] : buckets) {
    const bool lone_culprit = ranks.size() == 1 && std::ranges::binary_search(account.culprits, ranks.front());
    account.lines.push_back(fmt::format("{:{}}  {}{}", name_ranks(ranks), width, text(ranks.front()),
                                        lone_culprit ? "    " + comm_state.rank_map().whereabouts(ranks.front()) : ""));
  }
  return account;
}

/// Explains a mismatch in which the ranks made different calls. Blames the ranks whose call was refused, or else the
/// minority.
Account contrast_calls(const fault::CommState& comm_state, const std::vector<Statement>& statements) {
  const std::vector<RanksByValue> buckets = buckets_of(statements);
  std::vector<int> culprits;
  for (int rank = 0; rank < comm_state.size(); ++rank) {
    if (statements[rank].refused) culprits.push_back(rank);
  }
  if (culprits.empty()) culprits = minority(buckets);
  return tabulate(comm_state, buckets, culprits, [&](int rank) { return statements[rank].description.view(); });
}

/// The ranks that are in the most disputes, given the number for each. None if there is no dispute.
std::vector<int> most_disputed(const std::vector<int>& disputes) {
  std::vector<int> ranks;
  const int most = std::ranges::max(disputes);
  for (int rank = 0; most > 0 && rank < std::ssize(disputes); ++rank) {
    if (disputes[rank] == most) ranks.push_back(rank);
  }
  return ranks;
}

/// Compares the details of a call that all ranks made with the same kind, dtype, op, root and shared counts. Each
/// method is a collective, and returns the same on all ranks: the explanation of a mismatch, or nothing.
class Comparison {
 public:
  Comparison(const Run& run, const fault::CommState& comm_state, const Call& call)
      : run_(run),
        comm_state_(comm_state),
        call_(call),
        rank_(comm_state.rank()),
        ranks_(comm_state.size()),
        operands_(call, rank_, ranks_) {}

  std::optional<Account> counts() const {
    if (!has_private_counts(call_.kind)) return std::nullopt;
    std::vector<std::uint64_t> sent(ranks_);
    for (int peer = 0; peer < ranks_; ++peer) sent[peer] = traffic(call_, rank_, peer, ranks_).sent;
    run_({.kind = Kind::all_to_all, .output = sent, .input = sent});

    std::vector<Dispute> disputes;
    for (int from = 0; from < ranks_; ++from) {
      const std::uint64_t expected = traffic(call_, rank_, from, ranks_).expected;
      if (sent[from] == expected) continue;
      const bool in_bytes = call_.label.function != nullptr && sample_of(call_).dtype == Dtype::bytes;
      disputes.push_back({from, rank_,
                          fmt::format("rank {} sends {} {} to rank {}, which expects {}", from, sent[from],
                                      in_bytes ? "bytes" : "elements", rank_, expected)});
    }
    return collect(disputes);
  }

  /// Compares the signatures of the labels. With private counts, only ranks that exchange data need to agree.
  std::optional<Account> signatures(const std::vector<Statement>& statements) const {
    // Different types may have the same label, as a binding's structs do.
    const auto text = [&](int rank) {
      const Statement& own = statements[rank];
      const auto looks_alike = [&](const Statement& other) {
        return other.signature != own.signature && other.description.view() == own.description.view();
      };
      const bool ambiguous = std::ranges::any_of(statements, looks_alike);
      return fmt::format("{}{}", own.description.view(),
                         ambiguous ? fmt::format(", type signature {:04x}", own.signature) : "");
    };
    std::vector<RanksByValue> by_signature;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (statements[rank].signature != 0) add_rank(by_signature, std::to_string(statements[rank].signature), rank);
    }
    if (by_signature.size() <= 1) return std::nullopt;
    if (!has_private_counts(call_.kind)) return tabulate(comm_state_, by_signature, minority(by_signature), text);

    std::vector<Dispute> disputes;
    for (int from = 0; from < ranks_ && call_.label.signature != 0; ++from) {
      const std::uint16_t sent = statements[from].signature;
      if (sent == 0 || sent == call_.label.signature || traffic(call_, rank_, from, ranks_).expected == 0) continue;
      disputes.push_back(
          {from, rank_,
           fmt::format("rank {} gets other types from rank {}, whose call is {}", rank_, from, text(from))});
    }
    return collect(disputes);
  }

  std::optional<Account> types() const {
    const ElementType type = operands_.type();
    return all_against_all(TypeClaim{type.dtype, type.grain, Text(abbreviate(type.name))});
  }

  std::optional<Account> shapes() const {
    std::array uniform{operands_.uniform()};
    run_({Kind::all_reduce, uniform, uniform, Op::min});
    if (uniform[0]) return all_against_all(ShapeClaim(operands_.representative()));
    return has_private_counts(call_.kind) ? private_shapes() : shared_shapes();
  }

 private:
  struct Dispute {
    int one;
    int other;
    std::string text;
  };

  /// Compares one claim of each rank's with every other. Blames the ranks that conflict with the most others.
  template <class Claim>
  std::optional<Account> all_against_all(const Claim& own) const {
    const std::vector<Claim> claims = gather_all(run_, own, ranks_);
    std::vector<RanksByValue> buckets;
    for (int rank = 0; rank < ranks_; ++rank) add_rank(buckets, claims[rank].text(), rank);
    std::vector<int> disputes(ranks_);
    for (int rank = 0; rank < ranks_; ++rank) {
      for (const RanksByValue& bucket : buckets) {
        if (compatible(claims[rank].value(), claims[bucket.ranks.front()].value())) continue;
        disputes[rank] += static_cast<int>(bucket.ranks.size());
      }
    }
    const std::vector<int> culprits = most_disputed(disputes);
    if (culprits.empty()) return std::nullopt;
    return tabulate(comm_state_, buckets, culprits,
                    [&](int rank) { return fmt::format("{} {}", describe(call_, ranks_), claims[rank].text()); });
  }

  /// Sends each peer the shape of `operand(peer)`, and returns what the peers sent.
  template <class OperandOf>
  std::vector<ShapeClaim> exchange_shapes(OperandOf operand) const {
    std::vector<ShapeClaim> claims(ranks_);
    for (int peer = 0; peer < ranks_; ++peer) claims[peer] = ShapeClaim(operand(peer));
    run_({.kind = Kind::all_to_all, .output = claims, .input = claims});
    return claims;
  }

  /// For a gather, scatter or all_to_all: each receiver compares what it expects with what is sent.
  std::optional<Account> private_shapes() const {
    const std::vector<ShapeClaim> sent = exchange_shapes([&](int peer) { return operands_.sent(peer); });
    std::vector<Dispute> disputes;
    for (int from = 0; from < ranks_; ++from) {
      const Operand expected = operands_.expected(from);
      if (from == rank_ || compatible(sent[from].shape, expected.shape())) continue;
      disputes.push_back({from, rank_,
                          fmt::format("rank {} sends {} to rank {}, which expects {}", from,
                                      sent[from].description.view(), rank_, expected.text())});
    }
    return collect(disputes);
  }

  /// For an all_gather or reduce_scatter: each rank compares the shapes that all ranks give its block.
  std::optional<Account> shared_shapes() const {
    const bool gathers = call_.kind == Kind::all_gather;
    std::vector<ShapeClaim> claims =
        exchange_shapes([&](int peer) { return gathers ? operands_.output(peer) : operands_.input(peer); });
    const ShapeClaim own(gathers ? operands_.input(rank_) : operands_.output(rank_));
    if (own.shape.dimensions > 0) claims[rank_] = own;
    int reference = rank_;
    for (int peer = 0; claims[reference].shape.dimensions == 0 && peer < ranks_; ++peer) reference = peer;

    std::vector<Dispute> disputes;
    for (int peer = 0; peer < ranks_; ++peer) {
      if (compatible(claims[reference].shape, claims[peer].shape)) continue;
      disputes.push_back({reference, peer,
                          fmt::format("for block {}, rank {} has {}, and rank {} {}", rank_, reference,
                                      claims[reference].description.view(), peer, claims[peer].description.view())});
    }
    return collect(disputes);
  }

  /// Merges the disputes that each rank has found, and shows the first of each rank's. Blames the ranks that are in the
  /// most. The root is not blamed if it agrees with any peer.
  std::optional<Account> collect(const std::vector<Dispute>& found) const {
    std::vector<int> disputes(ranks_);
    for (const Dispute& dispute : found) {
      ++disputes[dispute.one];
      ++disputes[dispute.other];
    }
    run_({.kind = Kind::all_reduce, .output = disputes, .input = disputes});
    if (is_rooted(call_.kind) && disputes[call_.root] < ranks_ - 1) disputes[call_.root] = 0;
    Account account{most_disputed(disputes), {}};
    if (account.culprits.empty()) return std::nullopt;
    const std::string own = found.empty() ? "" : fmt::format("{}: {}", describe(call_, ranks_), found.front().text);
    for (const Text& text : gather_all(run_, Text(own), ranks_)) {
      if (!text.view().empty()) account.lines.emplace_back(text.view());
    }
    return account;
  }

  const Run& run_;
  const fault::CommState& comm_state_;
  const Call& call_;
  int rank_;
  int ranks_;
  Operands operands_;
};

/// Explains why the ranks' calls do not match. Returns nothing if only their metadata differs, and that matches.
std::optional<Account> contrast(const Run& run, const fault::CommState& comm_state, const Call& call,
                                const std::string& refusal) {
  const std::vector<Statement> statements = gather_all(run, statement_of(comm_state, call, refusal), comm_state.size());
  // Not by their descriptions: equal calls may have different labels.
  const auto differs = [&](const Statement& other) { return other.refused || other.digest != statements[0].digest; };
  if (std::ranges::any_of(statements, differs)) return contrast_calls(comm_state, statements);
  const Comparison comparison(run, comm_state, call);
  if (auto account = comparison.counts()) return account;
  if (std::ranges::none_of(statements, &Statement::has_metadata)) return contrast_calls(comm_state, statements);
  if (auto account = comparison.signatures(statements)) return account;
  if (auto account = comparison.types()) return account;
  return comparison.shapes();
}

/// Returns the indices of the calls whose signatures differ between the ranks' coalesced lists, which are equally long.
std::vector<std::size_t> disputed_calls(const Run& run, std::span<const Call> calls, int rank, int ranks) {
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
  std::vector<std::size_t> members;
  for (std::size_t member = 0; member < calls.size(); ++member) {
    if (least[member] != greatest[member] || balances[member] != 0) members.push_back(member);
  }
  return members;
}

[[noreturn]] void fail(const OpMonitor& op_monitor, std::string text, Account account) {
  if (account.lines.size() > max_lines) {
    account.lines.resize(max_lines);
    account.lines.emplace_back("...");
  }
  for (const std::string& entry : account.lines) text += "\n  " + entry;
  fault::CommState& comm_state = op_monitor.comm_state();
  comm_state.fail({Fault::mismatch, std::move(account.culprits), comm_state.headline(op_monitor.subject(), text)});
}

}  // namespace

void confirm_mismatch(const Run& run, const OpMonitor& op_monitor, const Call& call, const std::string& refusal) {
  if (auto account = contrast(run, op_monitor.comm_state(), call, refusal)) {
    fail(op_monitor, "ranks disagree", std::move(*account));
  }
}

void confirm_mismatch(const Run& run, const OpMonitor& op_monitor, std::span<const Call> calls,
                      const std::string& refusal) {
  const fault::CommState& comm_state = op_monitor.comm_state();
  const std::vector<Statement> statements =
      gather_all(run, statement_of(comm_state, calls, refusal), comm_state.size());
  const auto as_long = [&](const Statement& statement) { return statement.coalesced == std::ssize(calls); };
  std::vector<std::size_t> members;
  if (std::ranges::all_of(statements, as_long))
    members = disputed_calls(run, calls, comm_state.rank(), comm_state.size());
  if (members.empty()) fail(op_monitor, "ranks disagree", contrast_calls(comm_state, statements));
  for (const std::size_t member : members) {
    if (auto account = contrast(run, comm_state, calls[member], {})) {
      fail(op_monitor, fmt::format("ranks disagree about calls[{}] of {} coalesced", member, calls.size()),
           std::move(*account));
    }
  }
}

}  // namespace colligo::coll
