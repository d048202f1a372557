#include "comm/warnings.hpp"

#include <atomic>
#include <colligo/error.hpp>

#include "util/log.hpp"
#include "util/spelling.hpp"

namespace colligo::comm {
namespace {

/// Leaves each warning to the first rank that claims it in the `store`, if there is one.
void warn(Store* store, Duration timeout) {
  static std::atomic_flag warned;
  if (warned.test_and_set(std::memory_order_relaxed)) return;  // It guards no data.
  for (const settings::Misspelling& misspelling : settings::misspellings()) {
    if (store != nullptr && store->add("colligo/misspelt/" + misspelling.name, 1, timeout) > 1) continue;
    log_warning("colligo: " + misspelling.complaint());
  }
}

}  // namespace

bootstrap::Placement locate_and_warn(const Options& options, Duration timeout) {
  try {
    bootstrap::Placement place = bootstrap::locate(options, timeout);
    warn(place.store.get(), timeout);
    return place;
  } catch (const Error&) {
    warn(nullptr, timeout);  // A misspelling may be the very cause.
    throw;
  }
}

}  // namespace colligo::comm
