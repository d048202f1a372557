#pragma once

#include <colligo/call.hpp>
#include <functional>
#include <span>
#include <string>

#include "coll/op_monitor.hpp"

namespace colligo::group {

/// After a `Disagreement`: all ranks exchange the details of their calls, by collectives that `run` carries out, and
/// derive the same account of it. `refusal` is why this rank's call was refused, or empty.
host::Failure explain_mismatch(const std::function<void(const Call&)>& run, const host::Turn& turn, const Call& call,
                               const std::string& refusal);

/// The same, for a rank that made a coalesced list. Its peers need not have.
host::Failure explain_mismatch(const std::function<void(const Call&)>& run, const host::Turn& turn,
                               std::span<const Call> calls, const std::string& refusal);

}  // namespace colligo::group
