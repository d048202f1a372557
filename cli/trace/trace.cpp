#include "trace/trace.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <fstream>

#include "trace/model.hpp"
#include "trace/trace_writer.hpp"
#include "util/settings.hpp"

namespace colligo::cli {

int merge_traces(const TraceOptions& options) {
  namespace fs = std::filesystem;
  const fs::path output = options.output.empty() ? fs::path(options.folder) / "trace.json" : fs::path(options.output);
  if (output.extension() == colligo::trace::trace_extension) {
    throw InvalidArgument(fmt::format("{:?} is named like a timeline; choose another --output", output.string()));
  }

  std::deque<trace::Job> jobs = trace::read_jobs(options.folder);
  std::vector<const trace::Job*> in_order;
  for (trace::Job& job : jobs) {
    if (job.texts.empty()) continue;
    trace::align(job);
    trace::find_waits(job);
    in_order.push_back(&job);
  }
  if (in_order.empty()) {
    throw InvalidArgument(fmt::format("{:?} holds no timeline with a call in it; run a job with {} set to that folder",
                                      options.folder, settings::trace));
  }
  std::ranges::sort(in_order, {}, &trace::Job::begin);
  for (const trace::Job* job : in_order) fmt::print("{}\n", trace::summary(*job));
  std::fflush(stdout);

  std::ofstream file(output);
  if (file) trace::write_events(in_order, file);
  if (file) file.close();
  if (!file) {
    throw Error(fmt::format("cannot write {:?}: {}; choose another file with --output", output.string(),
                            std::generic_category().message(errno)));
  }
  fmt::print("wrote {:?}; open it at https://ui.perfetto.dev\n", output.string());
  return 0;
}

}  // namespace colligo::cli
