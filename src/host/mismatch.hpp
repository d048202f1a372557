#pragma once

#include <string>

#include "host/steps.hpp"

namespace colligo::host {

/// After a `Disagreement`: all ranks exchange the details of their calls, and derive the same account of it.
/// `refusal` is why this rank's call was refused, or empty.
Failure explain_mismatch(Steps& steps, const Link& link, const Call& call, const std::string& refusal);

}  // namespace colligo::host
