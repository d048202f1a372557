// Loads and configures UCX. Any UCX_ variable that the user has set overrides the settings here.
#include <fmt/format.h>

#include <cstdlib>
#include <optional>

#include "transport/fabrics.hpp"
#include "ucx/transport.hpp"
#include "util/process.hpp"

namespace colligo::plugin {
namespace {

constexpr const char* library_name = "libucp.so.0";

struct Setting {
  std::string_view name;
  const char* value;

  std::string variable() const { return fmt::format("UCX_{}", name); }
  bool is_users() const { return std::getenv(variable().c_str()) != nullptr; }
};

/// Loads UCX with variables temporarily set to stop it from installing signal handlers and patching `mmap`, which it
/// does at load time by default.
Library load_harmlessly() {
  struct Variables {
    std::vector<std::string> added;
    ~Variables() {
      for (const std::string& name : added) unsetenv(name.c_str());
    }
  } variables;
  for (const Setting& setting :
       {Setting{"HANDLE_ERRORS", "none"}, {"ERROR_SIGNALS", ""}, {"DEBUG_SIGNO", "0"}, {"MEM_EVENTS", "n"}}) {
    if (!setting.is_users()) setenv(variables.added.emplace_back(setting.variable()).c_str(), setting.value, 0);
  }
  return {library_name};
}

bool is_old(const UcxFunctions& ucx) {
  unsigned major = 0, minor = 0, release = 0;
  ucx.get_version(&major, &minor, &release);
  return major == 1 && minor < 17;
}

/// Whether to disable UCX's rendezvous and zero-copy protocols. Over TCP, UCX 1.13 aborts the process if a connection
/// fails during either.
bool must_copy_all(const UcxFunctions& ucx, const std::string& devices) {
  const bool has_rdma_port = devices.find(':') != std::string::npos;
  return is_old(ucx) && !has_rdma_port;
}

ucp_context_h create_context(const UcxFunctions& ucx, const std::string& devices) {
  std::vector<Setting> settings{
      {"NET_DEVICES", devices.c_str()},
      {"TLS", "^sm,cuda,rocm"},  // Only host memory moves, and only between hosts.
      {"WARN_INVALID_CONFIG", "n"},
      {"PROTO_INDIRECT_ID", "on"},    // So that a reply to an abandoned transfer finds
                                      // nothing, not freed memory.
      {"KEEPALIVE_INTERVAL", "inf"},  // Heartbeats decide when a silent host is lost.
      {"TCP_KEEPIDLE", "inf"},
      {"TCP_CONN_NB", "y"},
      {"TCP_TX_SEG_SIZE", "520K"},
      {"TCP_RX_SEG_SIZE", "520K"},
  };
  if (must_copy_all(ucx, devices)) settings.insert(settings.end(), {{"RNDV_THRESH", "inf"}, {"ZCOPY_THRESH", "inf"}});

  ucp_config_t* read = nullptr;
  ucx.check(ucx.config_read(nullptr, nullptr, &read), "read the UCX_ variables");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> config(read, ucx.config_release);
  for (const Setting& setting : settings) {
    if (setting.is_users()) continue;
    // Old versions accept a transport's settings only without the prefix, such as "TCP_".
    const std::string name(setting.name.substr(is_old(ucx) && setting.name.starts_with("TCP_") ? 4 : 0));
    ucx.check(ucx.config_modify(read, name.c_str(), setting.value), "set " + setting.variable());
  }

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED | UCP_PARAM_FIELD_TAG_SENDER_MASK;
  params.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
  params.mt_workers_shared = 1;
  params.tag_sender_mask = ~std::uint64_t{0};
  ucp_context_h context = nullptr;
  ucx.check(ucx.init_version(1, 13, &params, read, &context), "start on " + devices);
  return context;
}

class Ucx final : public transport::UcxFabric {
 public:
  static Ucx& instance() {
    static auto* const ucx = new Ucx;
    return *ucx;
  }

  void load() override {
    if (fork_guard_ && fork_guard_->forked())
      throw InvalidArgument("a forked child cannot use UCX once its parent has");
    const std::lock_guard lock(mutex_);
    if (functions_) return;
    try {
      functions_.emplace(load_harmlessly());
    } catch (const Error& error) {
      throw InvalidArgument(fmt::format("ucx is not available: {}", error.what()));
    }
    fork_guard_.emplace();
    std::atexit([] { instance().leave(); });
    loaded = this;
  }

  std::unique_ptr<transport::Transport> open(const std::vector<std::string>& devices) override {
    load();
    const std::lock_guard lock(mutex_);
    const std::string list = fmt::to_string(fmt::join(devices, ","));
    ucp_context_h& context = contexts_[list];
    if (context == nullptr) context = create_context(*functions_, list);
    auto worker = std::make_shared<Worker>(*functions_, context);
    std::erase_if(workers_, [](const auto& known) { return known.expired(); });
    workers_.push_back(worker);
    start_background_progress(worker);
    return std::make_unique<UcxTransport>(*functions_, std::move(worker), must_copy_all(*functions_, list));
  }

  /// Keeps every thread out of UCX for good. UCX's own destructors are about to free its tables, and a thread that is
  /// still moving a call would crash the process. This runs after all exit handlers, which may need those threads.
  [[gnu::destructor]] static void lock_for_good() {
    if (loaded == nullptr || loaded->fork_guard_->forked()) return;
    loaded->mutex_.lock();
    for (const auto& known : loaded->workers_) {
      if (const auto worker = known.lock()) loaded->locked_workers_.emplace_back(worker)->mutex.lock();
    }
  }

 private:
  Ucx() {
    if (const auto reason = Library::why_absent(library_name)) throw Error(*reason);
  }

  /// The exit handler. Flushes the workers, so that completed sends still arrive. Does not destroy them, because other
  /// threads may still use them.
  void leave() {
    if (fork_guard_->forked()) return;
    const Deadline deadline(std::chrono::seconds(2));
    const std::lock_guard lock(mutex_);
    for (const auto& known : workers_) {
      const auto worker = known.lock();
      if (!worker) continue;
      const std::lock_guard in_use(worker->mutex);
      // Skip a worker with pending transfers: their buffers may have been freed when `main` returned.
      if (worker->handle() != nullptr && worker->transfers == 0) worker->flush(deadline.left());
    }
    stop_background_progress();
  }

  std::mutex mutex_;
  std::optional<ForkGuard> fork_guard_;
  std::optional<UcxFunctions> functions_;
  std::map<std::string, ucp_context_h> contexts_;  // By device list. Contexts are slow to create, so they are kept.
  std::vector<std::weak_ptr<Worker>> workers_;
  std::vector<std::shared_ptr<Worker>> locked_workers_;
  static inline Ucx* loaded = nullptr;  // The instance, once UCX has been loaded.
};

}  // namespace
}  // namespace colligo::plugin

void* COLLIGO_PLUGIN_ENTRY() { return static_cast<colligo::transport::UcxFabric*>(&colligo::plugin::Ucx::instance()); }
