// `colligo doctor`: checks what a job would find on this host, and says how to fix each problem.
#pragma once

#include <string>
#include <vector>

namespace colligo::cli {

struct DoctorOptions {
  // Hidden options. The Python package passes the result of its torch check in `torch` and `torch_remedy`. The doctor
  // sets `trial` for the ranks that it starts, which only run a test all_reduce.
  std::string torch = "not looked for; the Python package's `colligo doctor` does that";
  std::string torch_remedy;
  bool trial = false;
};

/// Returns the exit status: 1 if something is wrong.
int doctor(const DoctorOptions& options);

struct Finding {
  std::string topic;
  std::string text;
  std::string remedy{};  ///< How to fix it. Empty if nothing is wrong; an absent optional feature is not wrong.
};

/// Looks at the settings, the network, the devices and the processor.
std::vector<Finding> examine_host();

}  // namespace colligo::cli
