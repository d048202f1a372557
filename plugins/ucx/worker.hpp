#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "fabric/progress_thread.hpp"
#include "ucx/functions.hpp"
#include "util/deadline.hpp"

namespace colligo::plugin {

/// A UCX worker with its endpoints. Each transport has its own, because destroying the worker is the only sure way to
/// cancel a transfer that has begun. It outlives its transport until the peers have received what was sent. The caller
/// must hold `mutex` for all methods but `background_progress`.
class Worker final : public ProgressHook {
 public:
  Worker(const UcxFunctions& ucx, ucp_context_h context);
  ~Worker() override { destroy(); }

  std::mutex mutex;
  std::size_t transfers = 0;  ///< Pending transfers, which may still access the program's buffers.

  ucp_worker_h handle() const { return handle_; }
  std::string address() const;

  /// Connects on first use. Throws Error if UCX knows no route.
  ucp_ep_h endpoint(int peer, const std::string& address);

  /// Fails the transfers on the peer's endpoint, if it has one.
  void disconnect(int peer);

  /// Progresses the worker. Returns whether anything has moved since the last call, here or in the background.
  bool progress();

  /// As `Transport::arm`.
  int arm();

  /// Waits up to `patience` for the peers to receive all that was sent. Returns whether the flush has completed or
  /// failed.
  bool flush(Duration patience);

  /// Leaves it to the progress thread to finish a flush and then destroy the worker.
  void linger() { linger_.emplace(std::chrono::seconds(30)); }

  void destroy();

  Outcome background_progress() override;

 private:
  bool advance();
  void discard_unread();

  const UcxFunctions& ucx_;
  ucp_worker_h handle_ = nullptr;
  int descriptor_ = -1;
  std::map<int, ucp_ep_h> endpoints_;
  bool moved_ = false;
  bool armed_ = false;
  void* flush_ = nullptr;
  std::optional<Deadline> linger_;
};

}  // namespace colligo::plugin
