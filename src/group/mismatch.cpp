#include "group/mismatch.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/blame.hpp"
#include "base/shape.hpp"
#include "host/signature.hpp"

namespace colligo::group {
namespace {

using Run = std::function<void(const Call&)>;

constexpr std::size_t max_lines = 12;
constexpr std::size_t max_description = 400;

struct Statement {
  bool refused;
  std::uint64_t digest;
  std::array<char, max_description + 4> description;
};

/// The first count that a rank expects and is not sent.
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

Statement statement_of(const host::Link& link, const Call& call, const std::string& refusal) {
  const bool refused = !refusal.empty();
  std::string text =
      refused ? fmt::format("{} refused: {}", name(call.kind), refusal) : host::describe(call, link.size());
  if (text.size() > max_description) text = std::string(clip(text, max_description)) + "...";
  Statement statement{refused, refused ? 0 : host::sign(call, link.rank(), link.size()).digest, {}};
  text.copy(statement.description.data(), text.size());
  return statement;
}

/// The ranks made different calls. Those whose call was refused are at fault, or else the minority.
Account contrast_calls(const host::Link& link, const std::vector<Statement>& statements,
                       const std::vector<Camp>& camps) {
  Account account;
  for (int rank = 0; rank < link.size(); ++rank) {
    if (statements[rank].refused) account.culprits.push_back(rank);
  }
  if (account.culprits.empty()) account.culprits = minority(camps);

  std::size_t width = 0;
  for (const Camp& camp : camps) width = std::max(width, name_ranks(camp.ranks).size());
  for (const auto& [view, ranks] : camps) {
    const bool lone_culprit = ranks.size() == 1 && std::ranges::binary_search(account.culprits, ranks.front());
    account.lines.push_back(fmt::format("{:{}}  {}{}", name_ranks(ranks), width,
                                        statements[ranks.front()].description.data(),
                                        lone_culprit ? "    " + link.party().whereabouts(ranks.front()) : ""));
  }
  return account;
}

/// The ranks made the same call with counts that do not fit. Those in the most disputes are at fault; a root that
/// agrees with anyone is believed.
Account contrast_counts(const Run& run, const Call& call, int rank, int ranks) {
  std::vector<std::uint64_t> sent(ranks);
  for (int peer = 0; peer < ranks; ++peer) sent[peer] = host::traffic(call, rank, peer, ranks).sent;
  run({.kind = Kind::all_to_all, .output = sent, .input = sent});

  std::vector<int> disputes(ranks);
  Complaint first;
  for (int from = ranks - 1; from >= 0; --from) {
    const std::uint64_t expected = host::traffic(call, rank, from, ranks).expected;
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
                                        host::describe(call, ranks), complaint.from, complaint.sent, to,
                                        complaint.expected));
  }
  return account;
}

}  // namespace

host::Failure explain_mismatch(const Run& run, const host::Turn& turn, const Call& call, const std::string& refusal) {
  const host::Link& link = turn.link();
  const std::vector<Statement> statements = gather_all(run, statement_of(link, call, refusal), link.size());
  std::vector<Camp> camps;
  for (int rank = 0; rank < link.size(); ++rank) {
    enlist(camps, fmt::format("{} {}", statements[rank].digest, statements[rank].description.data()), rank);
  }
  Account account =
      camps.size() > 1 ? contrast_calls(link, statements, camps) : contrast_counts(run, call, link.rank(), link.size());

  if (account.lines.size() > max_lines) {
    account.lines.resize(max_lines);
    account.lines.emplace_back("...");
  }
  std::string text = "ranks disagree";
  for (const std::string& entry : account.lines) text += "\n  " + entry;
  return {host::Fault::mismatch, std::move(account.culprits), link.headline(turn.subject(), text)};
}

}  // namespace colligo::group
