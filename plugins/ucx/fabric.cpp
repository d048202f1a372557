// Loads and configures UCX. Any UCX_ variable that the user has set overrides the settings here.
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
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

/// Loads UCX with variables temporarily set to stop it from installing signal handlers, which it does at load time by
/// default. Without `rdma` it is also kept from patching `mmap`. With it, UCX needs that for its registration cache.
Library load_harmlessly(bool rdma) {
  struct Variables {
    std::vector<std::string> added;
    ~Variables() {
      for (const std::string& name : added) unsetenv(name.c_str());
    }
  } variables;
  std::vector<Setting> settings{{"HANDLE_ERRORS", "none"}, {"ERROR_SIGNALS", ""}, {"DEBUG_SIGNO", "0"}};
  if (!rdma) settings.push_back({"MEM_EVENTS", "n"});
  for (const Setting& setting : settings) {
    if (!setting.is_users()) setenv(variables.added.emplace_back(setting.variable()).c_str(), setting.value, 0);
  }
  return {library_name};
}

/// Whether this UCX is older than 1.`release`.
bool is_before(const UcxFunctions& ucx, unsigned release) {
  unsigned major = 0, minor = 0, patch = 0;
  ucx.get_version(&major, &minor, &patch);
  return major == 1 && minor < release;
}

bool is_old(const UcxFunctions& ucx) { return is_before(ucx, 17); }

bool has_rdma_port(const transport::UcxFabric::Setup& setup) {
  return std::ranges::any_of(setup.devices, [](const std::string& name) { return name.find(':') != name.npos; });
}

/// Starts UCX with Colligo's settings and `more`.
ucp_context_h start_ucx(const UcxFunctions& ucx, const transport::UcxFabric::Setup& setup,
                        const std::vector<Setting>& more) {
  const std::string devices = fmt::to_string(fmt::join(setup.devices, ","));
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
  settings.insert(settings.end(), more.begin(), more.end());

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
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED | UCP_PARAM_FIELD_TAG_SENDER_MASK |
                      UCP_PARAM_FIELD_ESTIMATED_NUM_EPS | UCP_PARAM_FIELD_ESTIMATED_NUM_PPN;
  params.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
  params.mt_workers_shared = 1;
  params.tag_sender_mask = ~std::uint64_t{0};
  // Beyond 256 peers, UCX prefers transports that need no queue pair for each.
  params.estimated_num_eps = setup.job_ranks;
  params.estimated_num_ppn = setup.host_ranks;
  ucp_context_h context = nullptr;
  ucx.check(ucx.init_version(1, 13, &params, read, &context), "start on " + devices);
  return context;
}

struct Context {
  ucp_context_h handle = nullptr;
  bool copies_all = false;  // Rendezvous and zero-copy protocols are off.
};

/// Starts UCX so that a peer's death cannot end this process. Two faults of UCX need care:
///
/// - Over TCP, 1.13 aborts if a connection fails during a rendezvous or a zero-copy send.
/// - Over RDMA, 1.16 to 1.21 dereference null if a rendezvous is aborted and there is no registration cache. They
///   quietly go without one if memory events are off, which the user or an earlier load of UCX may have caused.
Context create_context(const UcxFunctions& ucx, const transport::UcxFabric::Setup& setup) {
  const auto copying = [&] {
    return Context{start_ucx(ucx, setup, {{"RNDV_THRESH", "inf"}, {"ZCOPY_THRESH", "inf"}}), true};
  };
  if (!has_rdma_port(setup) && is_old(ucx)) return copying();
  if (!has_rdma_port(setup) || is_before(ucx, 16) || !is_before(ucx, 22)) return {start_ucx(ucx, setup, {}), false};
  if (const Setting cache{"RCACHE_ENABLE", "y"}; !cache.is_users()) {
    try {
      return {start_ucx(ucx, setup, {cache}), false};
    } catch (const Error&) {
      // There can be no cache. Any other trouble shows again below.
    }
  } else if (std::tolower(*std::getenv(cache.variable().c_str())) == 'y') {
    return {start_ucx(ucx, setup, {}), false};
  }
  return copying();
}

class Ucx final : public transport::UcxFabric {
 public:
  static Ucx& instance() {
    static auto* const ucx = new Ucx;
    return *ucx;
  }

  void load(bool rdma) override {
    if (fork_guard_ && fork_guard_->forked())
      throw InvalidArgument("a forked child cannot use UCX once its parent has");
    const std::lock_guard lock(mutex_);
    if (functions_) return;
    try {
      functions_.emplace(load_harmlessly(rdma));
    } catch (const Error& error) {
      throw InvalidArgument(fmt::format("ucx is not available: {}", error.what()));
    }
    fork_guard_.emplace();
    std::atexit([] { instance().leave(); });
    loaded = this;
  }

  std::unique_ptr<transport::Transport> open(const Setup& setup) override {
    load(has_rdma_port(setup));
    const std::lock_guard lock(mutex_);
    Context& context = contexts_[{setup.devices, setup.job_ranks}];
    if (context.handle == nullptr) context = create_context(*functions_, setup);
    auto worker = std::make_shared<Worker>(*functions_, context.handle);
    std::erase_if(workers_, [](const auto& known) { return known.expired(); });
    workers_.push_back(worker);
    start_background_progress(worker);
    return std::make_unique<UcxTransport>(*functions_, std::move(worker), context.copies_all);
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
  // By the devices and the size of the job. Contexts are slow to create, so they are kept.
  std::map<std::pair<std::vector<std::string>, int>, Context> contexts_;
  std::vector<std::weak_ptr<Worker>> workers_;
  std::vector<std::shared_ptr<Worker>> locked_workers_;
  static inline Ucx* loaded = nullptr;  // The instance, once UCX has been loaded.
};

}  // namespace
}  // namespace colligo::plugin

void* COLLIGO_PLUGIN_ENTRY() { return static_cast<colligo::transport::UcxFabric*>(&colligo::plugin::Ucx::instance()); }
