#pragma once

#include <chrono>
#include <future>
#include <string>
#include <thread>

namespace colligo::bootstrap {

/// How long a wait in init lasts before a warning names what it is waiting for.
inline constexpr std::chrono::seconds init_warning_delay(8);

/// Prints "still waiting for `awaited`".
void warn_of_slow_init(const std::string& awaited);

/// Calls `warn_of_slow_init` if this object lives for `init_warning_delay`. It is for waits before the store exists,
/// when the ranks cannot elect one to warn. Of the processes on a host that give the same `wait_id`, only one does.
class SlowInitWarning {
 public:
  SlowInitWarning(const std::string& wait_id, std::string awaited);
  SlowInitWarning(const SlowInitWarning&) = delete;
  ~SlowInitWarning();

 private:
  std::promise<void> over_;
  std::thread timer_;
};

}  // namespace colligo::bootstrap
