// Collectives among the neighbours in a topology. Each is one message along each edge.
#include "collective_forms.hpp"
#include "messages.hpp"

namespace colligo::mpi {
namespace {

class NeighborhoodCollective {
 public:
  NeighborhoodCollective(Function function, Communicator& comm) : function_(function), comm_(comm) {}

  /// `sent(i)` is the block for destination i.
  template <class Sent>
  void plan(Sent sent, const BlockList& received) {
    if (!comm_.topology) fail(MPI_ERR_TOPOLOGY, "the communicator has no topology");
    for (int i = 0; i < std::ssize(comm_.topology->destinations); ++i) sent_.push_back(sent(i));
    for (int i = 0; i < std::ssize(comm_.topology->sources); ++i) received_.push_back(received[i]);
  }

  void run() {
    MPI_Status unused = empty_status;
    start();
    finish(unused);
  }
  void start() {
    if (!sent_.empty() || !received_.empty()) make_messages();
    exchange_.start();
  }
  const Work* pending() const { return exchange_.pending(); }
  void finish(MPI_Status&) const {
    MPI_Status unused = empty_status;
    exchange_.finish(unused);
  }
  bool unpacks_in_finish() const { return exchange_.unpacks_in_finish(); }

  /// The neighbours wait for messages that will never come, so their calls must fail.
  [[gnu::noinline]] void refuse(const std::string& reason) const {
    if (comm_.topology) comm_.neighborhood().abort(fmt::format("{} refused: {}", function_.name, reason));
  }
  void make_persistent() { first_tag_ = comm_.number_child() << 32; }

 private:
  [[gnu::noinline]] void make_messages() {
    const Topology& topology = *comm_.topology;
    // In a grid, both neighbours in a dimension may be the same rank. So a tag tells the directions apart: what is sent
    // to the lower neighbour, block 2d, is what that receives from its upper one, block 2d + 1.
    const auto route = [&](int peer, std::size_t direction) {
      const std::int64_t tag = first_tag_ + (topology.kind == MPI_CART ? static_cast<std::int64_t>(direction) : 0);
      return Route{peer != MPI_PROC_NULL ? &comm_.neighborhood() : nullptr, peer, tag};
    };
    for (std::size_t i = 0; i < sent_.size(); ++i) {
      exchange_.sends.emplace_back(function_, sent_[i], route(topology.destinations[i], i));
    }
    for (std::size_t i = 0; i < received_.size(); ++i) {
      exchange_.receives.emplace_back(function_, received_[i], route(topology.sources[i], i ^ 1), 0, true);
    }
    sent_.clear();
    received_.clear();
  }

  Function function_;
  Communicator& comm_;
  std::int64_t first_tag_ = 0;
  std::vector<Data> sent_;  // These two become `exchange_` at the first start.
  std::vector<Data> received_;
  Exchange exchange_;
};

void neighbor_allgather(NeighborhoodCollective& call, const void* sent, Count send_count, MPI_Datatype send_type,
                        void* received, Count receive_count, MPI_Datatype receive_type) {
  call.plan([&](int) { return Data(sent, send_count, send_type); }, {received, receive_count, receive_type});
}

void neighbor_allgatherv(NeighborhoodCollective& call, const void* sent, Count send_count, MPI_Datatype send_type,
                         void* received, Counts counts, Counts displacements, MPI_Datatype receive_type) {
  call.plan([&](int) { return Data(sent, send_count, send_type); }, {received, counts, displacements, receive_type});
}

void plan_neighbor_blocks(NeighborhoodCollective& call, const BlockList& sent, const BlockList& received) {
  call.plan([&](int block) { return sent[block]; }, received);
}

void neighbor_alltoall(NeighborhoodCollective& call, const void* sent, Count send_count, MPI_Datatype send_type,
                       void* received, Count receive_count, MPI_Datatype receive_type) {
  plan_neighbor_blocks(call, {sent, send_count, send_type}, {received, receive_count, receive_type});
}

/// The "v" and the "w" form.
template <class Displacements, class Types>
void neighbor_alltoall_of(NeighborhoodCollective& call, const void* sent, Counts send_counts,
                          Displacements send_displacements, Types send_types, void* received, Counts receive_counts,
                          Displacements receive_displacements, Types receive_types) {
  plan_neighbor_blocks(call, {sent, send_counts, send_displacements, send_types},
                       {received, receive_counts, receive_displacements, receive_types});
}

}  // namespace

void define_neighborhoods(Functions& functions) {
  add_collective<neighbor_allgather>(functions, "Neighbor_allgather");
  add_collective<neighbor_allgatherv>(functions, "Neighbor_allgatherv");
  add_collective<neighbor_alltoall>(functions, "Neighbor_alltoall");
  add_collective<neighbor_alltoall_of<Counts, MPI_Datatype>>(functions, "Neighbor_alltoallv");
  add_collective<neighbor_alltoall_of<const MPI_Aint*, const MPI_Datatype*>>(functions, "Neighbor_alltoallw");
}

}  // namespace colligo::mpi
