// The control plane of a job of thousands of ranks: the real rendezvous, gossip and Paxos, over a modelled network and
// in modelled time. Requests and bytes are counted. Times follow from them and from the assumptions in `model`.
#pragma once

#include <cstddef>
#include <vector>

#include "comm/peer_record.hpp"
#include "fault/paxos.hpp"

namespace colligo::test {

/// In seconds. A process handles one thing at a time.
namespace model {
inline constexpr double latency = 50e-6;         ///< One way.
inline constexpr double per_byte = 8 / 10e9;     ///< 10 Gbit/s.
inline constexpr double per_message = 10e-6;     ///< For a process to send or to receive one.
inline constexpr double per_handshake = 200e-6;  ///< For each end of a new connection.
inline constexpr double per_record = 3e-6;       ///< To look up or to parse a peer record.
}  // namespace model

struct StartupCost {
  int most_requests = 0;  ///< Of any rank.
  std::size_t requests = 0;
  std::size_t list_reads = 0;  ///< How often the store has sent a list.
  std::size_t bytes_in = 0;    ///< Of the keys and values that the store has received.
  std::size_t bytes_out = 0;
  std::size_t longest_value = 0;
  double seconds = 0;
};

/// Runs the two rendezvous of a job across hosts, the first without ports and addresses. The ranks arrive in a random
/// order within 100 ms. Those in `checked` parse each list and compare it with `records`; the others stop once they
/// have the list's text, since parsing it 12,000 times would take minutes. A wait for a key is one request.
StartupCost simulate_startup(const std::vector<comm::PeerRecord>& records, const std::vector<int>& checked);

struct ShrinkCost {
  fault::Decision decision;       ///< Which every survivor has received.
  std::size_t most_messages = 0;  ///< That any rank has sent, as gossip or as an answer to the proposer.
  std::size_t most_bytes = 0;
  std::size_t proposer_requests = 0;
  std::size_t proposer_bytes = 0;
  double seconds_to_notice = 0;  ///< Until every survivor knows of the death.
  double seconds = 0;            ///< Until every survivor has the decision.
};

/// Kills `victim`, and has rank 0 propose. `hosts` numbers each rank's host, and `notes` is what each contributes.
ShrinkCost simulate_shrink(const std::vector<int>& hosts, int victim, const std::vector<std::int64_t>& notes);

}  // namespace colligo::test
