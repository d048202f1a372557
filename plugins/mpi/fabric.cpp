// Manages MPI in this process: uses it if the program has initialised it, and otherwise initialises it and finalises it
// at exit.
#include <fmt/core.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <future>
#include <numeric>

#include "mpi/abis.hpp"
#include "mpi/cray.hpp"
#include "mpi/pmi.hpp"
#include "mpi/transport.hpp"
#include "transport/fabrics.hpp"
#include "util/deadline.hpp"
#include "util/process.hpp"

namespace colligo::plugin {
namespace {

/// Restores, on destruction, the signal handlers that MPI and its dependencies replace as they load and initialise.
class KeptHandlers {
 public:
  KeptHandlers() {
    for (int number = 1; number < NSIG; ++number) sigaction(number, nullptr, &actions_[number]);
  }

  ~KeptHandlers() {
    for (int number = 1; number < NSIG; ++number) {
      struct sigaction now {};
      sigaction(number, nullptr, &now);
      // Keep MPI's SIGUSR1 handler. When Hydra is set to survive a process's death, it sends that signal to the other
      // processes, and the default action would kill them.
      if (number == SIGUSR1 && actions_[number].sa_handler == SIG_DFL) continue;
      if (now.sa_handler != actions_[number].sa_handler) sigaction(number, &actions_[number], nullptr);
    }
  }

 private:
  std::array<struct sigaction, NSIG> actions_{};
};

void check_thread_level(int level) {
  constexpr std::array names{"MPI_THREAD_SINGLE", "MPI_THREAD_FUNNELED", "MPI_THREAD_SERIALIZED"};
  if (level >= mpi_thread_multiple) return;
  throw InvalidArgument(fmt::format(
      "MPI runs at the thread level {}, and Colligo needs MPI_THREAD_MULTIPLE; ask MPI_Init_thread for that level",
      names.at(level)));
}

constexpr const char* own_library = "this process's MPI is Colligo's own, which cannot carry Colligo's data";

/// Stands in for MPI in a process that has Colligo's own library. It offers no transport, and only the launcher's PMI
/// can pass on rank 0's address.
class PmiOnly final : public transport::MpiFabric {
 public:
  static PmiOnly& instance() {
    static auto* const one = new PmiOnly;
    return *one;
  }

  std::optional<bootstrap::MpiWorld> world(Duration) override { return pmi_->world(); }
  std::unique_ptr<transport::Transport> open(Duration) override { throw InvalidArgument(own_library); }
  void heed(const bootstrap::MpiExit&) override {}

  std::string broadcast(std::string text, Duration timeout) override {
    if (fork_guard_.forked()) throw InvalidArgument("a forked child cannot use its parent's launcher");
    const std::lock_guard lock(mutex_);
    return pmi_->broadcast(text, Deadline(timeout));
  }

 private:
  PmiOnly() {
    if (!pmi_) throw Error(own_library);
    on_exit([](int status, void* self) { static_cast<PmiOnly*>(self)->leave(status); }, this);
  }

  /// After a failure, the launcher should end the other processes.
  void leave(int status) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock && status == 0 && !fork_guard_.forked()) pmi_->finalize();
  }

  std::optional<PmiClient> pmi_ = started_by_mpi_launcher() ? PmiClient::from_environment() : std::nullopt;
  ForkGuard fork_guard_;
  std::mutex mutex_;
};

class Mpi final : public transport::MpiFabric {
 public:
  static Mpi& instance() {
    static auto* const mpi = new Mpi;
    return *mpi;
  }

  std::optional<bootstrap::MpiWorld> world(Duration timeout) override {
    const MpiContext* context = join(Deadline(timeout));
    return context != nullptr ? std::optional(context->world) : std::nullopt;
  }

  std::unique_ptr<transport::Transport> open(Duration timeout) override {
    return std::make_unique<MpiTransport>(require(Deadline(timeout)));
  }

  std::string broadcast(std::string text, Duration timeout) override {
    const Deadline deadline(timeout);
    MpiContext& context = require(deadline);
    std::uint64_t length = text.size();
    spread(context, std::as_writable_bytes(std::span(&length, 1)), deadline);
    text.resize(length);
    spread(context, std::as_writable_bytes(std::span(text)), deadline);
    return text;
  }

  void heed(const bootstrap::MpiExit& exit) override { exit_ = &exit; }

 private:
  Mpi() {
    if (!some_mpi_is_installed()) throw Error("neither libmpi.so.40, libmpi.so.12 nor libmpich.so.12 was found");
  }

  MpiContext& require(const Deadline& deadline) {
    if (MpiContext* context = join(deadline)) return *context;
    throw InvalidArgument(started_by_mpi_launcher()
                              ? "no installed MPI library suits this launcher; put its folder on LD_LIBRARY_PATH"
                              : "the mpi transport needs each rank to be started by mpiexec, or by srun with PMI");
  }

  /// Loads and initialises MPI on first use. Returns null if no MPI is running and none can be started.
  MpiContext* join(const Deadline& deadline) {
    if (fork_guard_ && fork_guard_->forked()) throw InvalidArgument("a forked child cannot use its parent's MPI");
    const std::lock_guard lock(mutex_);
    if (!calls_) {
      const KeptHandlers handlers;
      std::optional<MpiLibrary> library = running_mpi();
      bool has_gtl = true;
      if (!library && started_by_mpi_launcher()) {
        has_gtl = provide_gtl();  // It must be loaded before MPI is.
        library = launchers_mpi();
      }
      if (!library) return nullptr;
      // The search path may have led to Colligo's own library. Opening that has run none of its code.
      if (process_uses_colligo()) throw InvalidArgument(own_library);
      calls_ = bind_calls(*library);
      finalize_barrier_ = FinalizeBarrier::needed_by(*library);
      fork_guard_.emplace();
      if (!calls_->initialised()) start(has_gtl);
      if (started_.valid()) started_.wait_until(deadline.at());
      on_exit([](int status, void* self) { static_cast<Mpi*>(self)->leave(status); }, this);
    }
    if (started_.valid()) {
      if (started_.wait_until(deadline.at()) == std::future_status::timeout) {
        throw Timeout("MPI did not start in time: every process of its launcher must use it");
      }
      started_.get();
    }
    if (calls_->finalised()) throw InvalidArgument("the program has finalised MPI");
    check_thread_level(calls_->thread_level());
    if (!context_) context_ = MpiContext::create(*calls_, *exit_, finalize_barrier_);
    return context_.get();
  }

  /// Initialises MPI on a dedicated thread, which later finalises it. MPI_Init_thread has no timeout, may bind the
  /// calling thread to cores, and requires that same thread to call MPI_Finalize.
  void start(bool has_gtl) {
    const auto started = std::make_shared<std::promise<void>>();
    started_ = started->get_future().share();
    owner_ = start_thread("colligo-mpi", [this, started, has_gtl] {
      try {
        std::optional<GpuSupportOff> gpu_support_off;
        if (!has_gtl) gpu_support_off.emplace();
        calls_->initialise();
        gpu_support_off.reset();
        started->set_value();
      } catch (const Error&) {
        return started->set_exception(std::current_exception());
      }
      leaving_.get_future().wait();
      if (calls_->finalised()) return;
      // MPICH stops locking as MPI_Finalize begins, and aborts if that leaves another thread's lock held.
      if (context_) context_->close(*exit_, finalize_barrier_);
      calls_->finalise();
    });
  }

  /// The exit handler. Finalises MPI if this plugin initialised it, because launchers fail a job whose process exits
  /// without that. MPI_Finalize waits for all processes, so it is skipped if the job has failed already.
  void leave(int status) {
    if (fork_guard_->forked()) return;
    stop_background_progress();
    if (status != 0 || !started_.valid() || started_.wait_for(Duration::zero()) == std::future_status::timeout) return;
    const bootstrap::MpiExit& exit = *exit_;
    if (const auto hook = exit.hook.load()) hook();
    if (exit.lost_a_process) return;
    leaving_.set_value();
    owner_.join();
  }

  static void spread(MpiContext& context, std::span<std::byte> bytes, const Deadline& deadline) {
    std::vector<int> everyone(context.world.size);
    std::iota(everyone.begin(), everyone.end(), 0);
    std::unique_lock lock(context.mutex);
    const MpiContext::Communicator& communicator = context.communicator_of(std::move(everyone));
    std::optional<MpiContext::BounceBuffer> bounce;
    for (;; lock.lock()) {
      if (!communicator.trouble.empty()) throw Error(communicator.trouble);
      if (!bounce && communicator.handle) {
        bounce = context.take_bounce_buffer(bytes.size());
        std::ranges::copy(bytes, bounce->bytes.get());
        bounce->request = context.mpi.start_broadcast(*communicator.handle, {bounce->bytes.get(), bytes.size()});
      }
      if (bounce && context.mpi.is_complete(bounce->request)) break;
      if (deadline.passed()) {
        if (bounce) context.abandon(std::move(*bounce));
        throw Timeout("not every process of MPI_COMM_WORLD called init before the timeout");
      }
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    std::copy_n(bounce->bytes.get(), bytes.size(), bytes.data());
    context.request_progress();
  }

  std::mutex mutex_;
  std::optional<ForkGuard> fork_guard_;
  std::unique_ptr<MpiCalls> calls_;
  std::optional<FinalizeBarrier> finalize_barrier_;
  std::shared_ptr<MpiContext> context_;
  // Set by `heed` before any other call, always to the same object.
  std::atomic<const bootstrap::MpiExit*> exit_ = nullptr;

  // Used only if this plugin initialised MPI.
  std::thread owner_;
  std::shared_future<void> started_;
  std::promise<void> leaving_;
};

}  // namespace
}  // namespace colligo::plugin

void* COLLIGO_PLUGIN_ENTRY() {
  using namespace colligo::plugin;
  if (process_uses_colligo()) return static_cast<colligo::bootstrap::MpiRendezvous*>(&PmiOnly::instance());
  return static_cast<colligo::bootstrap::MpiRendezvous*>(&Mpi::instance());
}
