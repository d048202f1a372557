#pragma once

#include <colligo/call.hpp>
#include <functional>
#include <span>
#include <string>

#include "coll/op_monitor.hpp"

namespace colligo::coll {

/// Follows a `Disagreement`. All ranks exchange the details of their calls, by collectives that `run` carries out, and
/// fail the group with the same Mismatch. `refusal` is why this rank's call was refused, or empty.
///
/// Returns, on all ranks, if the calls differ only in types or shapes that match, such as a flat buffer and a matrix.
/// No data has moved, and all must then make the call again `without_metadata`.
void confirm_mismatch(const std::function<void(const Call&)>& run, const OpMonitor& op_monitor, const Call& call,
                      const std::string& refusal);

/// The same, for a rank that made a coalesced list of calls. Its peers may have made a single call.
void confirm_mismatch(const std::function<void(const Call&)>& run, const OpMonitor& op_monitor,
                      std::span<const Call> calls, const std::string& refusal);

}  // namespace colligo::coll
