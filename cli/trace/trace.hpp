// `colligo trace`: merges the traces that COLLIGO_TRACE left in a folder.
#pragma once

#include <string>

namespace colligo::cli {

struct TraceOptions {
  std::string folder;
  std::string output;  ///< By default trace.json in the folder.
};

/// Returns the exit status. Throws InvalidArgument if the folder has no trace with a call in it.
int merge_traces(const TraceOptions& options);

}  // namespace colligo::cli
