// Group creation: the members on each host share a segment, and then all members compare their settings.
#include <fmt/core.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <numeric>

#include "comm/arguments.hpp"
#include "comm/communicator.hpp"
#include "transport/plugins.hpp"
#include "transport/shm/numa.hpp"
#include "util/digest.hpp"
#include "util/log.hpp"
#include "util/rank_format.hpp"
#include "util/settings.hpp"

namespace colligo::comm {
namespace {

/// The settings that members all-gather when a group is created. `order` is a digest of the member list.
struct Introduction {
  std::uint64_t order;
  std::uint32_t message_context;
  Backend transport;
  bool invariant;
  bool rdma;
};

template <class View>
void require_unanimous(coll::OpMonitor& op_monitor, const std::vector<Introduction>& all, std::string_view trouble,
                       View view) {
  std::vector<RanksByValue> buckets;
  for (int rank = 0; rank < std::ssize(all); ++rank) add_rank(buckets, view(all[rank]), rank);
  if (buckets.size() <= 1) return;
  const std::string text = std::string(trouble) + list_views(buckets);
  op_monitor.comm_state().fail(
      {Fault::mismatch, minority(buckets), op_monitor.comm_state().headline(op_monitor.subject(), text)});
}

/// The member list in the segment's header: the job ranks of this host's members, in the order of the segment's
/// creator.
std::span<std::uint16_t> listed_in(const shm::Segment& memory, std::size_t count) {
  return std::span(shm::Layout(memory.get(), static_cast<int>(count)).header().members).first(count);
}

void list(const std::vector<int>& locals, const shm::Segment& memory) {
  std::ranges::copy(locals, listed_in(memory, locals.size()).begin());
}

std::vector<int> locals_of(const fault::RankMap& rank_map) {
  std::vector<int> locals = rank_map.members;
  std::erase_if(locals, [&](int member) { return !rank_map.job->is_local(member); });
  return locals;
}

std::size_t bytes_for(const std::vector<int>& locals) {
  return shm::Layout(nullptr, static_cast<int>(locals.size())).bytes();
}

/// Asks for this rank's part of `layout` to be on the NUMA node of its readers.
void place_near_readers(const auto& layout, const fault::CommState& comm_state) {
  std::vector<int> nodes;
  for (const int rank : comm_state.locals())
    nodes.push_back(comm_state.rank_map().job->liveness->node(comm_state.members()[rank]));
  if (const auto placement = shm::placement_of(layout, nodes, comm_state.local_rank(comm_state.rank())))
    shm::prefer(*placement);
}

}  // namespace

Group init(const Options& options, TestHooks test_hooks) {
  return Communicator::form_world(std::make_shared<Runtime>(options, std::move(test_hooks)));
}

Group Communicator::form_world(const std::shared_ptr<Runtime>& runtime) {
  CommConfig config{runtime,
                    runtime->options().name,
                    Digest().add(runtime->job()->name()).value(),
                    std::vector<int>(runtime->job()->size()),
                    *runtime->options().timeout,
                    runtime->options().placement_invariant};
  std::iota(config.members.begin(), config.members.end(), 0);
  config.newcomers = runtime->newcomers();
  config.first = true;
  const shm::Segment segment = config.share_memory(shm::RingLayout(nullptr, runtime->local_size()).bytes());
  const shm::Segment rings(segment, segment.get() + shm::Layout(nullptr, runtime->local_size()).bytes());
  runtime->progress_engine = std::make_shared<ProgressEngine>(*runtime->job(), rings);
  return form(config, segment);
}

void Communicator::CommConfig::watch() const {
  raise_if(parent_error());
  // Stop if other members have failed to create the group and have begun to shrink it. They may share no segment with
  // this rank, so the control service is asked. Wait `gossip_delay` first, so that their own error can arrive instead.
  if (runtime->control_service().disputed_for(context_id) > fault::CommState::gossip_delay)
    throw Aborted(rank_map().headline("while forming", "other ranks abandoned creating the group"));
}

bool Communicator::CommConfig::deserted(int in_job) const {
  if (parent == nullptr) return false;
  return parent->gone(static_cast<int>(std::ranges::find(parent->members(), in_job) - parent->members().begin()));
}

shm::Segment Communicator::CommConfig::share_memory(std::size_t extra) const {
  const fault::RankMap own = rank_map();
  const std::vector<int> locals = locals_of(own);
  // Register the group while waiting for the segment. It has no `CommState` yet, and without an entry hang detection
  // would report this rank as late.
  const fault::StatusRegistry::Registration<fault::StatusRegistry::GroupEntry> registration(
      *own.job->registry, {own.job.get(), context_id, [this] {
                             return fault::Progress{context_id, name};
                           }});
  try {
    return runtime->share({
        .rank_map = own,
        .bytes = bytes_for(locals) + extra,
        .prepare = [&](const shm::Segment& memory) { list(locals, memory); },
        .watch = [&] { watch(); },
        .deserted = [&](int member) { return deserted(member); },
        .timeout = timeout,
    });
  } catch (const Error& error) {
    // Publish only this group's own errors. The culprits of the parent's error are ranks of the parent, not of `own`.
    const bool unresponsive = fault::Failure::of(error).fault == Fault::unresponsive;
    if (!parent_error()) own.job->registry->publish_root_cause({own.ids(error.culprits()), error.what(), unresponsive});
    throw;
  }
}

std::shared_ptr<Communicator> Communicator::create(const CommConfig& config, const shm::Segment& segment) {
  // Order this host's members as the segment lists them, so that no two take the same local rank even if their own
  // lists disagree.
  fault::RankMap rank_map = config.rank_map();
  auto listed = listed_in(segment, locals_of(rank_map).size()).begin();
  for (int& member : rank_map.members) {
    if (rank_map.job->is_local(member)) member = *listed++;
  }
  fault::CommState::Setup setup{std::move(rank_map),
                                segment,
                                config.runtime->options().interrupted,
                                config.timeout,
                                config.placement_invariant,
                                config.runtime->progress_engine->messages().failure_notifier()};
  return {new Communicator(config, std::move(setup)), release};
}

Group Communicator::form(const CommConfig& config, const shm::Segment& segment) {
  const std::shared_ptr<Communicator> state = create(config, segment);
  if (const auto error = state->try_handshake(config)) {
    raise_if(config.parent_error());
    raise_if(error);
  }
  return Group(state);
}

/// As `form`, but returns a failed group instead of throwing if a member is lost. Some members may already have the new
/// group, and all must shrink the same one next.
Group Communicator::form_even_if_failed(const CommConfig& config) {
  shm::Segment segment;
  std::optional<fault::Failure> failure;
  try {
    segment = config.share_memory();
  } catch (const Error& error) {
    failure = fault::Failure::of(error);
    const std::vector<int> locals = locals_of(config.rank_map());
    segment = shm::map_memory(shm::create_memory(bytes_for(locals)));
    list(locals, segment);
  }
  const std::shared_ptr<Communicator> state = create(config, segment);
  if (failure) {
    state->comm_state_->report(*failure);
  } else {
    state->try_handshake(config);
  }
  return Group(state);
}

std::exception_ptr Communicator::try_handshake(const CommConfig& config) {
  std::exception_ptr error = capture_exception([&] { handshake(config); });
  op_monitor_.deserted = nullptr;
  op_monitor_.watch = [this] {
    if (selector_) selector_->progress();
  };
  error ? give_up(error) : registry_.go_on();
  op_monitor_.end();
  return error;
}

void Communicator::handshake(const CommConfig& config) {
  const bool spans_hosts = comm_state_->rank_map().spans_hosts();
  op_monitor_.begin(Kind::barrier, config.timeout);
  comm_state_->recorder().trace_to(runtime_->trace_writer(), config.context_id, comm_state_->name(),
                                   comm_state_->members());
  auto span = comm_state_->recorder().begin(0, trace::Entry::forming());
  op_monitor_.watch = [&] { config.watch(); };
  op_monitor_.deserted = [&](int rank) { return config.deserted(comm_state_->members()[rank]); };

  Digest order;
  for (const int member : config.members) order.add(member);
  const Backend wanted = runtime_->transport();
  // UCX does not encrypt, so `auto` passes it over if the user has asked for encryption.
  const bool offers_rdma = spans_hosts && wanted == Backend::automatic && !runtime_->rdma_unusable &&
                           !settings::read_flag(settings::encrypt, false) && transport::has_rdma();
  const std::array own{
      Introduction{order.value(), messages_->context_id(), wanted, config.placement_invariant, offers_rdma}};
  std::vector<Introduction> all(comm_state_->size());
  if (spans_hosts) {
    selector_.emplace(*runtime_, op_monitor_, collectives_, config.context_id).introduce(own, all);
  } else {
    collectives_.run({Kind::all_gather, all, own});
  }
  span.succeed();
  op_monitor_.deserted = nullptr;
  require_unanimous(op_monitor_, all, "the members are listed in different orders",
                    [](const auto& other) { return fmt::format("order {:016x}", other.order); });
  require_unanimous(op_monitor_, all, "ranks ask for different routes", [](const auto& other) {
    return fmt::format("transport {}{}", name(other.transport), other.invariant ? ", placement invariant" : "");
  });

  std::vector<std::uint32_t> message_contexts(all.size());
  std::ranges::transform(all, message_contexts.begin(), &Introduction::message_context);
  messages_->connect(std::move(message_contexts));

  // Every member has now arrived, so those on this host have all filled in their entries in the liveness table.
  const shm::Hardware hardware = runtime_->job()->liveness->hardware();
  const auto tuning =
      runtime_->test_hooks().tuning.value_or(shm::Tuning::choose(collectives_.primitives().size(), hardware));
  comm_state_->set_oversubscribed(hardware.oversubscribed);
  place_near_readers(comm_state_->layout(), *comm_state_);
  collectives_.tune(tuning);
  // A subgroup nearly always chooses as the whole job did.
  const LogLevel level = config.first || !config.completed_calls.empty() ? LogLevel::info : LogLevel::debug;
  log_at(level, *runtime_->options().rank, "group {:?} has {} ranks, {} of them here in shared memory{}", config.name,
         comm_state_->size(), comm_state_->locals().size(),
         hardware.oversubscribed ? ", on fewer cores than ranks" : "");
  if (selector_) {
    const Backend best = std::ranges::all_of(all, &Introduction::rdma) ? Backend::ucx : Backend::tcp;
    const bool chosen = wanted != Backend::automatic;
    selector_->settle(chosen ? wanted : best, chosen, tuning);
    if (config.first && best == Backend::ucx) runtime_->rdma_unusable = selector_->default_transport() != best;
    log_at(level, *runtime_->options().rank, "group {:?} uses {} between hosts", config.name,
           name(selector_->default_transport()));
  }
  if (config.first) set_up_messages(tuning);
}

/// Sets up the runtime's engine for messages. This group has all of the job's ranks, in order.
void Communicator::set_up_messages(const shm::Tuning& tuning) {
  ProgressEngine& engine = *runtime_->progress_engine;
  place_near_readers(engine.messages().layout(), *comm_state_);
  engine.messages().tune(tuning);
  engine.set_spin(comm_state_->spin_policy().spin);
  if (selector_) engine.connect(selector_->open_for_messages());
}

/// Creates the group of `ranks`. `parent` is this group's state if its failure is to end the attempt, and otherwise
/// null.
Group Communicator::form_part(const std::vector<int>& ranks, const GroupOptions& options,
                              const fault::CommState* parent) {
  check_not_forked();
  if (const std::string refusal = check_members(ranks, comm_state_->rank(), comm_state_->size()); !refusal.empty()) {
    throw InvalidArgument(comm_state_->headline("subgroup", refusal));
  }
  if (options.timeout && *options.timeout <= Duration::zero()) {
    throw InvalidArgument(comm_state_->headline("subgroup", "the timeout must be positive"));
  }
  CommConfig config{runtime_,
                    {},
                    0,
                    {},
                    options.timeout.value_or(comm_state_->timeout()),
                    options.placement_invariant.value_or(comm_state_->placement_invariant()),
                    parent};
  raise_if(config.parent_error());
  for (const int rank : ranks) {
    config.members.push_back(comm_state_->members()[rank]);
    config.name += fmt::format("{}{}", config.name.empty() ? "" : ",", config.members.back());
  }
  constexpr std::size_t max_name = 60;
  if (config.name.size() > max_name) config.name = config.name.substr(0, config.name.rfind(',', max_name)) + ",...";
  if (!options.name.empty()) config.name = options.name;
  if (options.others_are_lost) bypass_all_but(config.members);

  // Derive the context id from the sorted members. Ranks that list them in different orders then still find each other,
  // and get a Mismatch.
  std::vector<int> sorted = config.members;
  std::ranges::sort(sorted);
  Digest set;
  set.add(comm_state_->rank_map().context_id);
  for (const int member : sorted) set.add(member);
  set.add(options.name);  // Groups with different names never pair.
  std::unique_lock lock(mutex_);
  if (shut_down_) throw Aborted(comm_state_->headline("subgroup", "the group has been shut down"));
  config.context_id = Digest(set).add(subgroups_[set.value()]++).value();
  lock.unlock();

  shm::Segment segment;
  if (const auto error = capture_exception([&] { segment = config.share_memory(); })) {
    // Undo the count. No other member knows of this attempt, so a retry must use the same context id.
    lock.lock();
    --subgroups_[set.value()];
    raise_if(error);
  }
  return form(config, segment);
}

}  // namespace colligo::comm
