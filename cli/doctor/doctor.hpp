// `colligo doctor`: what a job would find here, and how to mend what is wrong.
#pragma once

#include <string>
#include <vector>

namespace colligo::cli {

struct DoctorOptions {
  // Not for users. The Python package looks for torch, and the doctor starts ranks that only make the trial.
  std::string torch = "not looked for; the Python package's `colligo doctor` does that";
  std::string torch_remedy;
  bool trial = false;
};

/// Returns the exit status: 1 if something is wrong.
int doctor(const DoctorOptions& options);

struct Finding {
  std::string topic;
  std::string text;
  std::string remedy{};  ///< Empty if nothing is wrong. What is merely absent is not.
};

/// Looks at the settings, the network, the devices and the processor.
std::vector<Finding> examine_host();

}  // namespace colligo::cli
