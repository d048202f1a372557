// The doctor's checks that need no job. They call the same code that a job would.
#include <fmt/format.h>

#include <colligo/error.hpp>
#include <filesystem>

#include "bootstrap/addresses.hpp"
#include "device/plugins.hpp"
#include "doctor/doctor.hpp"
#include "kernels/targets.hpp"
#include "run/cores.hpp"
#include "transport/plugins.hpp"
#include "util/descriptor.hpp"
#include "util/log.hpp"
#include "util/process.hpp"
#include "util/settings.hpp"
#include "util/shape.hpp"
#include "util/spelling.hpp"

namespace colligo::cli {
namespace {

namespace fs = std::filesystem;
using Findings = std::vector<Finding>;

/// Runs `attempt`, and returns the message of the error that it throws, if any.
template <class Attempt>
std::optional<std::string> trouble_with(Attempt attempt) {
  try {
    attempt();
    return std::nullopt;
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

void try_setting(const std::string& name, const std::string& value) {
  if (name == settings::timeout || name == settings::host_timeout) settings::read_seconds(name.c_str(), {});
  if (name == settings::log) read_log_level();
  if (name == settings::interface) bootstrap::local_addresses();
  if (name == settings::transport && value != "auto" && !is_transport(backend_named(value))) {
    throw InvalidArgument("it must be auto, tcp, ucx or mpi");
  }
  if (name == settings::trace) {
    // Tests writing in the nearest existing ancestor, since a job creates the folder itself.
    fs::path folder = fs::absolute(value);
    while (!fs::exists(folder)) folder = folder.parent_path();
    std::string probe = folder / "colligo-doctor-XXXXXX";
    const Descriptor file(checked(mkstemp(probe.data()), fmt::format("write in {:?}", folder.string())));
    unlink(probe.c_str());
  }
}

void examine_settings(Findings& findings) {
  const std::size_t before = findings.size();
  for (const std::string name : settings::all) {
    const auto value = settings::read(name.c_str());
    if (!value) continue;
    Finding& finding = findings.emplace_back(Finding{
        "settings", name == settings::token ? fmt::format("{} is set", name) : fmt::format("{}={:?}", name, *value)});
    if (const auto trouble = trouble_with([&] { try_setting(name, *value); })) {
      finding.text += ": " + *trouble;
      finding.remedy = fmt::format("correct {}, or unset it", name);
    }
  }
  for (const settings::Misspelling& misspelling : settings::misspellings()) {
    findings.push_back(
        {"settings", misspelling.complaint(), fmt::format("rename it {}, or unset it", misspelling.nearest)});
  }
  if (findings.size() == before) findings.push_back({"settings", "none is set, and none is needed"});
}

void examine_network(Findings& findings) {
  std::vector<std::string> addresses;
  trouble_with([&] { addresses = bootstrap::local_addresses(); });  // `examine_settings` reports a failure.
  findings.push_back({"addresses", addresses.empty() ? "none that another host could reach"
                                                     : fmt::format("{}", fmt::join(addresses, ", "))});

  const bool rdma = transport::has_rdma();
  findings.push_back({"transports", fmt::format("shared memory on a host; {} between hosts by default",
                                                rdma ? "ucx over RDMA" : "tcp")});
  for (const Backend transport : {Backend::ucx, Backend::mpi}) {
    const auto trouble = trouble_with([&] { transport::require(transport); });
    findings.push_back({"transports", trouble.value_or(fmt::format("{} is available", name(transport)))});
  }
  if (std::error_code absent; !rdma && fs::exists("/dev/infiniband", absent)) {
    findings.push_back(
        {"transports", "there is RDMA hardware, but no port is active or UCX does not load: see ibstat"});
  }
}

void examine_devices(Findings& findings) {
  for (const DeviceType type : {DeviceType::cuda, DeviceType::hip, DeviceType::xpu}) {
    int count = 0;
    const auto no_driver = trouble_with([&] { count = device::driver(type).count(); });
    std::string text = no_driver.value_or(fmt::format("{}: {} visible", name(type), count));
    if (count > 0) {
      const Backend backend = device::vendor_backend(type);
      const auto no_vendor = trouble_with([&] { device::vendor(backend); });
      text += no_vendor ? ", staged through host memory, as " + *no_vendor : fmt::format(", with {}", name(backend));
    }
    findings.push_back({"devices", text});
  }
}

}  // namespace

Findings examine_host() {
  const kernels::Target& target = kernels::find_targets().front();
  Findings findings{{"host", fmt::format("{}, CPUs {}", host_name(), cpu_text(allowed_cpus()))},
                    {"vectors", fmt::format("{}, {} bytes", target.name, target.vector_bytes)}};
  examine_settings(findings);
  examine_network(findings);
  examine_devices(findings);
  return findings;
}

}  // namespace colligo::cli
