// Environment variables that look like settings, but are none.
#pragma once

#include <string>
#include <vector>

namespace colligo::settings {

struct Misspelling {
  std::string name;
  std::string nearest;  ///< The setting that was most likely meant.

  /// The warning's text. It omits the variable's value, which may be the job's secret.
  std::string complaint() const;
};

/// Finds the misspelt settings in this process's environment.
std::vector<Misspelling> misspellings();

}  // namespace colligo::settings
