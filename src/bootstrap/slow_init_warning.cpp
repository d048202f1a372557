#include "bootstrap/slow_init_warning.hpp"

#include <fmt/core.h>

#include <cerrno>

#include "control/endpoint.hpp"
#include "util/digest.hpp"
#include "util/log.hpp"
#include "util/process.hpp"

namespace colligo::bootstrap {

void warn_of_slow_init(const std::string& awaited) {
  log_warning(
      fmt::format("colligo: init: warning: still waiting after {} s for {}", init_warning_delay.count(), awaited));
}

SlowInitWarning::SlowInitWarning(const std::string& wait_id, std::string awaited) {
  const std::string name = fmt::format("colligo-warned-{}-{:016x}", geteuid(), Digest().add(wait_id).value());
  timer_ = start_thread("colligo-init", [name, awaited = std::move(awaited), over = over_.get_future().share()] {
    if (over.wait_for(init_warning_delay) == std::future_status::ready) return;
    // An abstract socket's name serves as a lock for this host, which leaves nothing behind.
    const Descriptor lock = control::Endpoint::abstract(name).bind();
    if (lock || errno != EADDRINUSE) warn_of_slow_init(awaited);
    over.wait();
  });
}

SlowInitWarning::~SlowInitWarning() {
  over_.set_value();
  timer_.join();
}

}  // namespace colligo::bootstrap
