#pragma once

#include <colligo/call.hpp>
#include <functional>
#include <span>
#include <string>

#include "coll/op_monitor.hpp"

namespace colligo::coll {

/// Builds the error for a `Disagreement`. All ranks exchange the details of their calls, by collectives that `run`
/// carries out, and derive the same failure. `refusal` is why this rank's call was refused, or empty.
fault::Failure explain_mismatch(const std::function<void(const Call&)>& run, const OpMonitor& op_monitor,
                                const Call& call, const std::string& refusal);

/// The same, for a rank that made a coalesced list of calls. Its peers may have made a single call.
fault::Failure explain_mismatch(const std::function<void(const Call&)>& run, const OpMonitor& op_monitor,
                                std::span<const Call> calls, const std::string& refusal);

}  // namespace colligo::coll
