#include "host/mismatch.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "base/blame.hpp"
#include "base/shape.hpp"

namespace colligo::host {
namespace {

constexpr std::size_t max_lines = 12;
constexpr std::size_t max_description = 400;

/// What a rank tells the others. Its traffic with each rank follows in the slot.
struct Statement {
  bool refused;
  std::uint64_t digest;
  std::array<char, max_description + 4> description;
};

const Statement& statement_of(const Steps& steps, int rank) {
  return *reinterpret_cast<const Statement*>(steps.incoming(rank, 0));
}

const Traffic& traffic_of(const Steps& steps, int rank, int peer) {
  return reinterpret_cast<const Traffic*>(steps.incoming(rank, 0) + sizeof(Statement))[peer];
}

void testify(Steps& steps, const Call& call, const std::string& refusal) {
  const bool refused = !refusal.empty();
  std::string text = refused ? fmt::format("{} refused: {}", name(call.kind), refusal) : describe(call, steps.size());
  if (text.size() > max_description) text = std::string(clip(text, max_description)) + "...";
  Statement statement{refused, refused ? 0 : sign(call, steps.rank(), steps.size()).digest, {}};
  text.copy(statement.description.data(), text.size());

  steps.begin({}, {.width = sizeof statement + steps.size() * sizeof(Traffic)});
  std::memcpy(steps.outgoing(0), &statement, sizeof statement);
  if (!refused && has_private_counts(call.kind)) {
    auto* counts = reinterpret_cast<Traffic*>(steps.outgoing(0) + sizeof statement);
    for (int peer = 0; peer < steps.size(); ++peer) counts[peer] = traffic(call, steps.rank(), peer, steps.size());
  }
  steps.post();
  steps.await();
}

struct Account {
  std::vector<int> culprits;
  std::vector<std::string> lines;
};

/// The ranks made different calls. Those whose call was refused are at fault, or else the minority.
Account contrast_calls(const Steps& steps, const Link& link, const std::vector<Camp>& camps) {
  Account account;
  for (int rank = 0; rank < steps.size(); ++rank) {
    if (statement_of(steps, rank).refused) account.culprits.push_back(rank);
  }
  if (account.culprits.empty()) account.culprits = minority(camps);

  std::size_t width = 0;
  for (const Camp& camp : camps) width = std::max(width, name_ranks(camp.ranks).size());
  for (const auto& [view, ranks] : camps) {
    const bool lone_culprit = ranks.size() == 1 && std::ranges::binary_search(account.culprits, ranks.front());
    account.lines.push_back(fmt::format("{:{}}  {}{}", name_ranks(ranks), width,
                                        statement_of(steps, ranks.front()).description.data(),
                                        lone_culprit ? "    " + link.whereabouts(ranks.front()) : ""));
  }
  return account;
}

/// The ranks made the same call with counts that do not fit. Those in the most disputes are at fault; a root that
/// agrees with anyone is believed.
Account contrast_counts(const Steps& steps, const Call& call) {
  Account account;
  std::vector<int> disputes(steps.size());
  for (int from = 0; from < steps.size(); ++from) {
    for (int to = 0; to < steps.size(); ++to) {
      const std::uint64_t sent = traffic_of(steps, from, to).sent;
      const std::uint64_t expected = traffic_of(steps, to, from).expected;
      if (sent == expected) continue;
      ++disputes[from];
      ++disputes[to];
      if (account.lines.size() > max_lines) continue;
      account.lines.push_back(fmt::format("{}: rank {} sends {} elements to rank {}, which expects {}",
                                          describe(call, steps.size()), from, sent, to, expected));
    }
  }
  if (is_rooted(call.kind) && disputes[call.root] < steps.size() - 1) disputes[call.root] = 0;
  const int most = std::ranges::max(disputes);
  for (int rank = 0; rank < steps.size(); ++rank) {
    if (disputes[rank] == most) account.culprits.push_back(rank);
  }
  return account;
}

}  // namespace

Failure explain_mismatch(Steps& steps, const Link& link, const Call& call, const std::string& refusal) {
  testify(steps, call, refusal);
  std::vector<Camp> camps;
  for (int rank = 0; rank < steps.size(); ++rank) {
    const Statement& statement = statement_of(steps, rank);
    enlist(camps, fmt::format("{} {}", statement.digest, statement.description.data()), rank);
  }
  Account account = camps.size() > 1 ? contrast_calls(steps, link, camps) : contrast_counts(steps, call);

  if (account.lines.size() > max_lines) {
    account.lines.resize(max_lines);
    account.lines.emplace_back("...");
  }
  std::string text = "ranks disagree";
  for (const std::string& entry : account.lines) text += "\n  " + entry;
  return {Fault::mismatch, std::move(account.culprits), link.headline(steps.subject(), text)};
}

}  // namespace colligo::host
