#include "comm/warnings.hpp"

#include <atomic>
#include <colligo/error.hpp>

#include "util/log.hpp"
#include "util/spelling.hpp"

namespace colligo::comm {
namespace {

/// Prints a warning for each misspelt setting, once per process. With a `store`, only the first rank to count a
/// misspelling there prints it.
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
    warn(nullptr, timeout);  // A misspelt setting may have caused the error.
    throw;
  }
}

}  // namespace colligo::comm
