// Every environment variable that Colligo defines.
#pragma once

#include <array>
#include <colligo/common.hpp>
#include <cstdlib>
#include <optional>
#include <string>

namespace colligo::settings {

inline constexpr const char* timeout = "COLLIGO_TIMEOUT";            // Seconds for init and for each call.
inline constexpr const char* token = "COLLIGO_TOKEN";                // The job's secret.
inline constexpr const char* store = "COLLIGO_STORE";                // Where `colligo run` serves the job's store.
inline constexpr const char* transport = "COLLIGO_TRANSPORT";        // Between hosts: auto, tcp, ucx or mpi.
inline constexpr const char* interface = "COLLIGO_INTERFACE";        // The network interfaces to use, with commas.
inline constexpr const char* host_timeout = "COLLIGO_HOST_TIMEOUT";  // Seconds until a silent host or rank is reported.
inline constexpr const char* encrypt = "COLLIGO_ENCRYPT";            // 0 sends data between hosts in the clear.
inline constexpr const char* trace = "COLLIGO_TRACE";                // The folder that gets each rank's trace.
inline constexpr const char* log = "COLLIGO_LOG";                    // The log level: warn, info or debug.
inline constexpr const char* on_failure = "COLLIGO_ON_FAILURE";      // What `colligo run` does when a rank fails.
inline constexpr const char* replace = "COLLIGO_REPLACE";  // Torch backends to stand in for; read by the package.
inline constexpr const char* one_program = "COLLIGO_ONE_PROGRAM";  // Makes init refuse ranks of different programs.

/// Any other variable that starts with COLLIGO_ is treated as a misspelling.
inline constexpr std::array all{timeout, token, store,      transport, interface,   host_timeout,
                                trace,   log,   on_failure, replace,   one_program, encrypt};

/// The value of any environment variable; an empty one counts as unset.
inline std::optional<std::string> read(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

/// Parses the variable `name` as a positive number of seconds, or throws InvalidArgument. Returns `otherwise` if unset.
Duration read_seconds(const char* name, Duration otherwise);

/// Parses the variable `name` as 0 or 1, or throws InvalidArgument. Returns `otherwise` if unset.
bool read_flag(const char* name, bool otherwise);

inline Duration default_timeout() { return read_seconds(timeout, std::chrono::minutes(30)); }

}  // namespace colligo::settings
