// Cartesian and graph topologies. Ranks are never reordered.
#include "topologies.hpp"

#include <algorithm>

#include "communicators.hpp"
#include "functions.hpp"

namespace colligo::mpi {
namespace {

const Topology& topology_of(const Communicator& comm, int kind) {
  if (comm.topology && comm.topology->kind == kind) return *comm.topology;
  fail(MPI_ERR_TOPOLOGY, "the communicator has no {} topology",
       kind == MPI_CART    ? "Cartesian"
       : kind == MPI_GRAPH ? "graph"
                           : "distributed graph");
}

std::vector<int> vector_of(const int* values, int count, const char* what) {
  const std::span<const int> all = array_of(values, count, what);
  return {all.begin(), all.end()};
}

/// Stores as many of `values` as the program has room for.
void give(std::span<const int> values, int capacity, int* to) {
  const auto room = array_of(to, std::min<MPI_Count>(capacity, std::ssize(values)), "results");
  std::ranges::copy(values.first(room.size()), room.begin());
}

void check_node(int rank, MPI_Count nodes) {
  if (rank < 0 || rank >= nodes) fail(MPI_ERR_RANK, "a topology of {} has no rank {}", nodes, rank);
}

/// The first `nodes` ranks of `comm`.
std::vector<int> first_ranks(const Communicator& comm, MPI_Count nodes) {
  if (nodes > comm.size())
    fail(MPI_ERR_TOPOLOGY, "the topology needs more than the communicator's {} ranks", comm.size());
  std::vector<int> ranks = all_ranks_of(comm);
  ranks.resize(nodes);
  return ranks;
}

int rank_among_first(const Communicator& comm, MPI_Count nodes) {
  return comm.rank() < std::ssize(first_ranks(comm, nodes)) ? comm.rank() : MPI_UNDEFINED;
}

// Grids. Their ranks are in row-major order.

MPI_Count nodes_of(std::span<const int> dimensions) {
  MPI_Count nodes = 1;
  for (const int length : dimensions) {
    if (length <= 0) fail(MPI_ERR_DIMS, "a dimension has {} ranks", length);
    nodes = std::min(nodes * length, MPI_Count{INT_MAX} + 1);
  }
  return nodes;
}

std::vector<int> coordinates_of(const Topology& grid, int rank) {
  std::vector<int> coordinates(grid.dimensions.size());
  for (std::size_t axis = coordinates.size(); axis-- > 0; rank /= grid.dimensions[axis]) {
    coordinates[axis] = rank % grid.dimensions[axis];
  }
  return coordinates;
}

/// MPI_PROC_NULL for coordinates beyond an edge that is not periodic.
int rank_at(const Topology& grid, std::span<const int> coordinates) {
  int rank = 0;
  for (std::size_t axis = 0; axis < coordinates.size(); ++axis) {
    const int length = grid.dimensions[axis];
    const int wrapped = (coordinates[axis] % length + length) % length;
    if (wrapped != coordinates[axis] && grid.periods[axis] == 0) return MPI_PROC_NULL;
    rank = rank * length + wrapped;
  }
  return rank;
}

int shifted(const Topology& grid, int rank, std::size_t axis, int steps) {
  std::vector<int> coordinates = coordinates_of(grid, rank);
  coordinates[axis] += steps;
  return rank_at(grid, coordinates);
}

MPI_Comm create_grid(Function function, Communicator& comm, const std::vector<int>& ranks, Topology grid) {
  const auto rank = static_cast<int>(std::ranges::find(ranks, comm.rank()) - ranks.begin());
  for (std::size_t axis = 0; axis < grid.dimensions.size(); ++axis) {
    for (const int steps : {-1, 1}) grid.sources.push_back(shifted(grid, rank, axis, steps));
  }
  grid.destinations = grid.sources;
  synchronize(function, comm);
  return create_communicator(function, comm, ranks, std::move(grid));
}

void create_cart(Function function, Communicator& comm, int count, const int* dimensions, const int* periods, int,
                 MPI_Comm& result) {
  Topology grid{.kind = MPI_CART,
                .dimensions = vector_of(dimensions, count, "dimensions"),
                .periods = vector_of(periods, count, "periods")};
  for (int& periodic : grid.periods) periodic = periodic != 0 ? 1 : 0;
  result = create_grid(function, comm, first_ranks(comm, nodes_of(grid.dimensions)), grid);
}

void create_subgrid(Function function, Communicator& comm, const int* kept_given, MPI_Comm& result) {
  const Topology& grid = topology_of(comm, MPI_CART);
  const auto kept = array_of(kept_given, std::ssize(grid.dimensions), "dimensions to keep");
  const std::vector<int> own = coordinates_of(grid, comm.rank());
  std::vector<int> ranks = all_ranks_of(comm);
  Topology part{MPI_CART};
  for (std::size_t axis = 0; axis < kept.size(); ++axis) {
    if (kept[axis] == 0) {
      std::erase_if(ranks, [&](int rank) { return coordinates_of(grid, rank)[axis] != own[axis]; });
      continue;
    }
    part.dimensions.push_back(grid.dimensions[axis]);
    part.periods.push_back(grid.periods[axis]);
  }
  result = create_grid(function, comm, ranks, std::move(part));
}

void get_cart(Communicator& comm, int capacity, int* dimensions, int* periods, int* coordinates) {
  const Topology& grid = topology_of(comm, MPI_CART);
  give(grid.dimensions, capacity, dimensions);
  give(grid.periods, capacity, periods);
  give(coordinates_of(grid, comm.rank()), capacity, coordinates);
}

void get_cart_dimensions(Communicator& comm, int& count) {
  count = static_cast<int>(topology_of(comm, MPI_CART).dimensions.size());
}

void get_cart_rank(Communicator& comm, const int* coordinates, int& rank) {
  const Topology& grid = topology_of(comm, MPI_CART);
  rank = rank_at(grid, array_of(coordinates, std::ssize(grid.dimensions), "coordinates"));
  if (rank == MPI_PROC_NULL) fail(MPI_ERR_ARG, "a coordinate is outside a dimension that is not periodic");
}

void get_cart_coordinates(Communicator& comm, int rank, int capacity, int* coordinates) {
  check_node(rank, comm.size());
  give(coordinates_of(topology_of(comm, MPI_CART), rank), capacity, coordinates);
}

void shift_in_cart(Communicator& comm, int axis, int steps, int& source, int& destination) {
  const Topology& grid = topology_of(comm, MPI_CART);
  if (axis < 0 || axis >= std::ssize(grid.dimensions)) fail(MPI_ERR_DIMS, "the grid has no dimension {}", axis);
  source = shifted(grid, comm.rank(), axis, -steps);
  destination = shifted(grid, comm.rank(), axis, steps);
}

void map_cart(Communicator& comm, int count, const int* dimensions, const int*, int& rank) {
  rank = rank_among_first(comm, nodes_of(array_of(dimensions, count, "dimensions")));
}

/// Searches the descending lists of `count` factors of `rest` that extend `factors`. Keeps in `best` the one whose ends
/// are closest, and of those the one with the greatest last factor.
void find_even_factors(int rest, std::size_t count, std::vector<int>& factors, std::vector<int>& best) {
  const auto spread = [](const std::vector<int>& list) { return std::pair(list.front() - list.back(), -list.back()); };
  if (rest == 1 || factors.size() + 1 == count) {
    if (!factors.empty() && rest > factors.back()) return;
    std::vector<int> whole = factors;
    whole.push_back(rest);
    whole.resize(count, 1);
    if (best.empty() || spread(whole) < spread(best)) best = whole;
    return;
  }
  std::vector<int> divisors{rest};
  for (int small = 2; small <= rest / small; ++small) {
    if (rest % small == 0) divisors.insert(divisors.end(), {small, rest / small});
  }
  std::ranges::sort(divisors);
  divisors.erase(std::unique(divisors.begin(), divisors.end()), divisors.end());
  for (const int factor : divisors) {
    if (!factors.empty() && factor > factors.back()) return;
    factors.push_back(factor);
    find_even_factors(rest / factor, count, factors, best);
    factors.pop_back();
  }
}

void choose_dimensions(int nodes, int count, int* given) {
  const std::span<int> dimensions = array_of(given, count, "dimensions");
  std::vector<int> fixed(dimensions.begin(), dimensions.end());
  const std::size_t open = std::erase(fixed, 0);
  const MPI_Count taken = nodes_of(fixed);
  if (nodes <= 0 || nodes % taken != 0 || (open == 0 && nodes != taken)) {
    fail(MPI_ERR_DIMS, "no grid of {} ranks has the given dimensions, which multiply to {}", nodes, taken);
  }
  std::vector<int> factors;
  std::vector<int> best;
  if (open > 0) find_even_factors(static_cast<int>(nodes / taken), open, factors, best);
  auto next = best.begin();
  for (int& length : dimensions) length = length != 0 ? length : *next++;
}

// Graphs that every rank knows.

std::span<const int> neighbors_in(const Topology& graph, int rank) {
  check_node(rank, std::ssize(graph.index));
  const int first = rank > 0 ? graph.index[rank - 1] : 0;
  return std::span(graph.edges).subspan(first, graph.index[rank] - first);
}

void create_graph(Function function, Communicator& comm, int nodes, const int* index, const int* edges, int,
                  MPI_Comm& result) {
  Topology graph{.kind = MPI_GRAPH, .index = vector_of(index, nodes, "nodes")};
  if (!std::ranges::is_sorted(graph.index) || (nodes > 0 && index[0] < 0))
    fail(MPI_ERR_ARG, "the index does not ascend");
  graph.edges = vector_of(edges, nodes > 0 ? graph.index.back() : 0, "edges");
  for (const int rank : graph.edges) check_node(rank, nodes);
  if (comm.rank() < nodes) std::ranges::copy(neighbors_in(graph, comm.rank()), std::back_inserter(graph.sources));
  graph.destinations = graph.sources;
  const std::vector<int> ranks = first_ranks(comm, nodes);
  synchronize(function, comm);
  result = create_communicator(function, comm, ranks, std::move(graph));
}

void get_graph_size(Communicator& comm, int& nodes, int& edges) {
  nodes = static_cast<int>(topology_of(comm, MPI_GRAPH).index.size());
  edges = static_cast<int>(comm.topology->edges.size());
}

void get_graph(Communicator& comm, int max_nodes, int max_edges, int* index, int* edges) {
  give(topology_of(comm, MPI_GRAPH).index, max_nodes, index);
  give(comm.topology->edges, max_edges, edges);
}

void count_graph_neighbors(Communicator& comm, int rank, int& count) {
  count = static_cast<int>(neighbors_in(topology_of(comm, MPI_GRAPH), rank).size());
}

void get_graph_neighbors(Communicator& comm, int rank, int capacity, int* neighbors) {
  give(neighbors_in(topology_of(comm, MPI_GRAPH), rank), capacity, neighbors);
}

void map_graph(Communicator& comm, int nodes, const int* index, const int*, int& rank) {
  rank = rank_among_first(comm, std::ssize(array_of(index, nodes, "nodes")));
}

// Distributed graphs.

bool gives_weights(const int* weights) { return !has_address(weights, unweighted_address); }

std::vector<int> weights_of(const int* weights, int count) {
  if (!gives_weights(weights)) return std::vector<int>(count, 1);
  return vector_of(has_address(weights, weights_empty_address) ? nullptr : weights, count, "weights");
}

std::vector<int> nodes_in(const Communicator& comm, const int* ranks, int count) {
  std::vector<int> nodes = vector_of(ranks, count, "neighbours");
  for (const int rank : nodes) check_node(rank, comm.size());
  return nodes;
}

void create_adjacent_graph(Function function, Communicator& comm, int indegree, const int* sources,
                           const int* source_weights, int outdegree, const int* destinations,
                           const int* destination_weights, MPI_Info info, int, MPI_Comm& result) {
  hints_of(info);
  Topology graph{.kind = MPI_DIST_GRAPH,
                 .sources = nodes_in(comm, sources, indegree),
                 .destinations = nodes_in(comm, destinations, outdegree),
                 .is_weighted = gives_weights(source_weights) && gives_weights(destination_weights),
                 .source_weights = weights_of(source_weights, indegree),
                 .destination_weights = weights_of(destination_weights, outdegree)};
  synchronize(function, comm);
  result = create_communicator(function, comm, all_ranks_of(comm), std::move(graph));
}

/// Any rank may give any edge, so each edge is first sent to both of its ends.
void create_distributed_graph(Function function, Communicator& comm, int count, const int* sources_given,
                              const int* degrees, const int* destinations_given, const int* weights_given,
                              MPI_Info info, int, MPI_Comm& result) {
  struct HalfEdge {
    int neighbor;
    int weight;
    int is_outgoing;
  };
  hints_of(info);
  const std::vector<int> starts = nodes_in(comm, sources_given, count);
  std::vector<int> sources;
  for (int i = 0; const int degree : array_of(degrees, count, "degrees")) {
    sources.insert(sources.end(), array_of(destinations_given, degree, "destinations").size(), starts[i++]);
  }
  const auto edges = static_cast<int>(sources.size());
  const std::vector<int> destinations = nodes_in(comm, destinations_given, edges);
  const std::vector<int> weights = weights_of(weights_given, edges);
  std::vector<std::vector<HalfEdge>> sent(comm.size());
  for (int edge = 0; edge < edges; ++edge) {
    sent[sources[edge]].push_back({destinations[edge], weights[edge], 1});
    sent[destinations[edge]].push_back({sources[edge], weights[edge], 0});
  }

  synchronize(function, comm);
  std::vector<std::size_t> counts(sent.size());
  std::ranges::transform(sent, counts.begin(), std::ranges::size);
  comm.group().run({.kind = Kind::all_to_all, .output = counts, .input = counts, .label = {function.name}});
  std::vector<std::vector<HalfEdge>> received(counts.begin(), counts.end());
  comm.group().run({.kind = Kind::all_to_all, .output = received, .input = sent, .label = {function.name}});

  Topology graph{.kind = MPI_DIST_GRAPH, .is_weighted = gives_weights(weights_given)};
  for (const std::vector<HalfEdge>& from_one : received) {
    for (const auto& [neighbor, weight, is_outgoing] : from_one) {
      (is_outgoing != 0 ? graph.destinations : graph.sources).push_back(neighbor);
      (is_outgoing != 0 ? graph.destination_weights : graph.source_weights).push_back(weight);
    }
  }
  result = create_communicator(function, comm, all_ranks_of(comm), std::move(graph));
}

void count_distributed_neighbors(Communicator& comm, int& indegree, int& outdegree, int& is_weighted) {
  const Topology& graph = topology_of(comm, MPI_DIST_GRAPH);
  indegree = static_cast<int>(graph.sources.size());
  outdegree = static_cast<int>(graph.destinations.size());
  is_weighted = graph.is_weighted ? 1 : 0;
}

void get_distributed_neighbors(Communicator& comm, int max_in, int* sources, int* source_weights, int max_out,
                               int* destinations, int* destination_weights) {
  const Topology& graph = topology_of(comm, MPI_DIST_GRAPH);
  const auto wanted = [&](const int* weights) {
    return graph.is_weighted && gives_weights(weights) && !has_address(weights, weights_empty_address);
  };
  give(graph.sources, max_in, sources);
  give(graph.destinations, max_out, destinations);
  if (wanted(source_weights)) give(graph.source_weights, max_in, source_weights);
  if (wanted(destination_weights)) give(graph.destination_weights, max_out, destination_weights);
}

void get_topology_kind(Communicator& comm, int& kind) { kind = comm.topology ? comm.topology->kind : MPI_UNDEFINED; }

}  // namespace

void define_topologies(Functions& functions) {
  functions.add<get_topology_kind>("MPI_Topo_test");
  functions.add<choose_dimensions>("MPI_Dims_create");
  functions.add<create_cart>("MPI_Cart_create");
  functions.add<create_subgrid>("MPI_Cart_sub");
  functions.add<get_cart>("MPI_Cart_get");
  functions.add<get_cart_dimensions>("MPI_Cartdim_get");
  functions.add<get_cart_rank>("MPI_Cart_rank");
  functions.add<get_cart_coordinates>("MPI_Cart_coords");
  functions.add<shift_in_cart>("MPI_Cart_shift");
  functions.add<map_cart>("MPI_Cart_map");
  functions.add<create_graph>("MPI_Graph_create");
  functions.add<get_graph_size>("MPI_Graphdims_get");
  functions.add<get_graph>("MPI_Graph_get");
  functions.add<count_graph_neighbors>("MPI_Graph_neighbors_count");
  functions.add<get_graph_neighbors>("MPI_Graph_neighbors");
  functions.add<map_graph>("MPI_Graph_map");
  functions.add<create_adjacent_graph>("MPI_Dist_graph_create_adjacent");
  functions.add<create_distributed_graph>("MPI_Dist_graph_create");
  functions.add<count_distributed_neighbors>("MPI_Dist_graph_neighbors_count");
  functions.add<get_distributed_neighbors>("MPI_Dist_graph_neighbors");
}

}  // namespace colligo::mpi
