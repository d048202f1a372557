// Communicators, groups, attributes, topologies, info and error handlers, on any number of ranks.
#include "check.h"

static int sum_over(MPI_Comm comm, int own) {
  MPI_Allreduce(MPI_IN_PLACE, &own, 1, MPI_INT, MPI_SUM, comm);
  return own;
}

static int rank_in(MPI_Comm comm) {
  int own;
  MPI_Comm_rank(comm, &own);
  return own;
}

static int compared(MPI_Comm one, MPI_Comm other) {
  int result;
  MPI_Comm_compare(one, other, &result);
  return result;
}

static void splits(void) {
  MPI_Comm half, reversed, host;
  int expected = 0;
  MPI_Comm_split(WORLD, rank == 2 ? MPI_UNDEFINED : rank % 2, 0, &half);
  FOR(r, size) expected += r != 2 && r % 2 == rank % 2 ? value(r, 0) : 0;
  CHECK(rank == 2 ? half == MPI_COMM_NULL : sum_over(half, value(rank, 0)) == expected);
  MPI_Comm_split(WORLD, 5, -rank, &reversed);
  CHECK(rank_in(reversed) == size - 1 - rank && compared(WORLD, reversed) == (size > 1 ? MPI_SIMILAR : MPI_CONGRUENT));
  MPI_Comm_split_type(reversed, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
  CHECK(compared(host, WORLD) == MPI_CONGRUENT && compared(host, host) == MPI_IDENT);
  MPI_Comm_free(&reversed);
  CHECK(reversed == MPI_COMM_NULL && sum_over(host, 1) == size);
}

static void groups(void) {
  MPI_Group all, even, odd, both, none;
  MPI_Comm of_parent, of_members;
  int result, translated[2];
  MPI_Comm_group(WORLD, &all);
  MPI_Group_range_incl(all, 1, (int[][3]){{(size - 1) / 2 * 2, 0, -2}}, &even);
  MPI_Group_difference(all, even, &odd);
  MPI_Group_union(odd, even, &both);
  MPI_Group_intersection(odd, even, &none);
  MPI_Group_compare(both, all, &result);
  CHECK(result == (size > 1 ? MPI_SIMILAR : MPI_IDENT) && none == MPI_GROUP_EMPTY);
  MPI_Group_translate_ranks(all, 2, (int[]){rank, MPI_PROC_NULL}, even, translated);
  MPI_Group_rank(even, &result);
  CHECK(result == (rank % 2 ? MPI_UNDEFINED : (size - 1 - rank) / 2));
  CHECK(translated[0] == result && translated[1] == MPI_PROC_NULL);
  MPI_Comm_create(WORLD, even, &of_parent);
  CHECK(rank % 2 ? of_parent == MPI_COMM_NULL : rank_in(of_parent) == result);
  MPI_Comm_create_group(WORLD, rank % 2 ? odd : even, 9, &of_members);
  CHECK(sum_over(of_members, 1) == (size + 1 - rank % 2) / 2);
}

static void duplicates_are_separate(void) {
  MPI_Comm copies[2];
  MPI_Request requests[2];
  int got;
  // Rank 0 starts both before rank 1 starts any.
  if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
  FOR(i, 2) MPI_Comm_idup(WORLD, &copies[i], &requests[i]);
  if (rank == 0 && size > 1) MPI_Ssend(NULL, 0, MPI_INT, 1, 0, WORLD);
  CHECK(sum_over(WORLD, 1) == size);
  MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
  FOR(i, 2) MPI_Isend(&(int){i}, 1, MPI_INT, next, 0, copies[i], &requests[0]), MPI_Wait(requests, MPI_STATUS_IGNORE);
  FOR(i, 2) {
    MPI_Recv(&got, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, copies[1 - i], MPI_STATUS_IGNORE);
    CHECK(got == 1 - i);
    MPI_Comm_free(&copies[1 - i]);
  }
}

static int deleted;
static int add_one(MPI_Comm comm, int keyval, void* state, void* in, void* out, int* flag) {
  return (void)comm, (void)keyval, (void)state, *(char**)out = (char*)in + 1, *flag = 1, MPI_SUCCESS;
}
static int note_deletion(MPI_Comm comm, int keyval, void* attribute, void* state) {
  return (void)keyval, (void)state, deleted += *(char*)attribute * sum_over(comm, 1), MPI_SUCCESS;
}
static int say_goodbye(MPI_Comm comm, int keyval, void* attribute, void* state) {
  if (sum_over(WORLD, 1) == size && rank == 0) puts("the attribute of MPI_COMM_SELF was deleted");
  return (void)comm, (void)keyval, (void)attribute, (void)state, MPI_SUCCESS;
}

static void attributes(void) {
  char bytes[] = {1, 10}, *got;
  int counted, copied, dropped, at_exit, flag, *greatest_tag;
  MPI_Comm first, second;
  MPI_Comm_create_keyval(add_one, note_deletion, &counted, NULL);
  MPI_Comm_create_keyval(MPI_COMM_DUP_FN, MPI_COMM_NULL_DELETE_FN, &copied, NULL);
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, &dropped, NULL);
  MPI_Comm_dup(WORLD, &first);
  FOR(i, 3) MPI_Comm_set_attr(first, (int[]){counted, copied, dropped}[i], bytes);
  MPI_Comm_dup(first, &second);
  FOR(i, 3) {
    MPI_Comm_get_attr(second, (int[]){counted, copied, dropped}[i], &got, &flag);
    CHECK(flag == (i < 2) && (i == 2 || got == bytes + 1 - i));
  }
  MPI_Comm_delete_attr(first, counted);
  MPI_Comm_free_keyval(&counted);
  MPI_Comm_free(&first), MPI_Comm_free(&second);
  CHECK(deleted == 11 * size && counted == MPI_KEYVAL_INVALID);
  MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &greatest_tag, &flag);
  CHECK(flag && *greatest_tag >= 32767);
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, say_goodbye, &at_exit, NULL);
  MPI_Comm_set_attr(MPI_COMM_SELF, at_exit, NULL);
}

static void grids(void) {
  FOR(periodic, 2) {
    int dimensions[3] = {0, 0, 1}, coordinates[3], neighbors[6], got[12], *sent = values(rank, 6), own;
    MPI_Comm grid, line;
    MPI_Request request;
    MPI_Dims_create(size, 3, dimensions);
    MPI_Cart_create(WORLD, 3, dimensions, (int[]){periodic, periodic, periodic}, 0, &grid);
    MPI_Cart_coords(grid, rank, 3, coordinates);
    MPI_Cart_rank(grid, coordinates, &own);
    CHECK(own == rank && coordinates[0] == rank / dimensions[1] && coordinates[1] == rank % dimensions[1]);
    FOR(axis, 3) MPI_Cart_shift(grid, axis, 1, &neighbors[2 * axis], &neighbors[2 * axis + 1]);
    CHECK(neighbors[1] == (periodic || rank + dimensions[1] < size ? (rank + dimensions[1]) % size : MPI_PROC_NULL));

    // A receive of the program's must not take a neighbour's block.
    MPI_Irecv(&own, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, grid, &request);
    memset(got, -1, sizeof got);
    MPI_Neighbor_alltoall(sent, 1, MPI_INT, got, 1, spaced_int(), grid);
    FOR(i, 6) CHECK(got[2 * i] == (neighbors[i] == MPI_PROC_NULL ? -1 : value(neighbors[i], i ^ 1)) && got[2 * i + 1] == -1);
    MPI_Cancel(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);

    MPI_Cart_sub(grid, (int[]){1, 0, 0}, &line);
    CHECK(rank_in(line) == coordinates[0] && sum_over(line, 1) == dimensions[0]);
    MPI_Comm_free(&line), MPI_Comm_free(&grid);
  }
}

static void graphs(void) {
  int index[size], edges[size], in, out, weighted, source, source_weight, destination, destination_weight;
  MPI_Comm ring, scattered;
  MPI_Request request;
  FOR(r, size) index[r] = r + 1, edges[r] = size - 1 - r;
  MPI_Graph_create(WORLD, size, index, edges, 0, &ring);
  MPI_Ineighbor_allgather(&rank, 1, MPI_INT, &source, 1, MPI_INT, ring, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  CHECK(source == size - 1 - rank);

  // Each rank gives the edge that leaves the next one.
  MPI_Dist_graph_create(WORLD, 1, &next, (int[]){1}, (int[]){(next + 1) % size}, (int[]){50 + next}, MPI_INFO_NULL, 0, &scattered);
  MPI_Comm_dup(scattered, &ring);
  MPI_Dist_graph_neighbors_count(ring, &in, &out, &weighted);
  MPI_Dist_graph_neighbors(ring, 1, &source, &source_weight, 1, &destination, &destination_weight);
  CHECK(in == 1 && out == 1 && weighted && source == previous && destination == next);
  CHECK(source_weight == 50 + previous && destination_weight == 50 + rank);
  int *sent = blank(rank + 1), *got = blank(previous + 3), zero = 0, two = 2;
  MPI_Neighbor_alltoallv_init(sent, &(int){rank + 1}, &zero, MPI_INT, got, (int[]){previous + 1}, &two, MPI_INT, ring, MPI_INFO_NULL, &request);
  FOR(round, 2) {
    FOR(i, rank + 1) sent[i] = value(rank, round + i);
    MPI_Start(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(got[1] == -1 && holds(got + 2, previous, round, previous + 1));
  }
  MPI_Request_free(&request);
}

static void info(void) {
  MPI_Info hints, copy;
  char text[MPI_MAX_INFO_KEY + 1];
  int length = 3, flag, keys;
  MPI_Info_create(&hints);
  MPI_Info_set(hints, "colour", "red"), MPI_Info_set(hints, "shape", "round"), MPI_Info_set(hints, "colour", "green");
  MPI_Info_dup(hints, &copy);
  MPI_Info_delete(hints, "colour");
  MPI_Info_get_string(copy, "colour", &length, text, &flag);
  CHECK(flag && length == 6 && strcmp(text, "gr") == 0);
  MPI_Info_get_nkeys(hints, &keys);
  MPI_Info_get_nthkey(hints, 0, text);
  CHECK(keys == 1 && strcmp(text, "shape") == 0);
}

static MPI_Comm handled_comm;
static int handled_code;
static void note_error(MPI_Comm* comm, int* code, ...) { handled_comm = *comm, handled_code = *code; }

static void error_handlers(void) {
  MPI_Comm parent, child;
  MPI_Errhandler handler;
  MPI_Win window;
  char text[MPI_MAX_ERROR_STRING];
  int length, code;
  MPI_Comm_dup(WORLD, &parent);
  MPI_Comm_create_errhandler(note_error, &handler);
  MPI_Comm_set_errhandler(parent, handler);
  MPI_Errhandler_free(&handler);
  MPI_Comm_dup(parent, &child);
  code = MPI_Bcast(&code, 1, MPI_INT, size, child);
  CHECK(class_of(code) == MPI_ERR_ROOT && handled_code == code && handled_comm == child);
  code = MPI_Allreduce(MPI_IN_PLACE, &(float){1}, 1, MPI_FLOAT, MPI_BOR, child);
  CHECK(class_of(code) == MPI_ERR_OP && sum_over(child, 1) == size);

  code = MPI_Win_create(text, 1, 1, MPI_INFO_NULL, parent, &window);
  MPI_Error_string(code, text, &length);
  CHECK(class_of(code) == MPI_ERR_UNSUPPORTED_OPERATION && handled_comm == parent && strstr(text, "MPI_Win_create"));

  int own_class;
  MPI_Add_error_class(&own_class);
  MPI_Add_error_code(own_class, &code);
  MPI_Add_error_string(code, "the mesh is torn");
  MPI_Comm_call_errhandler(child, code);
  MPI_Error_string(handled_code, text, &length);
  CHECK(class_of(code) == own_class && strcmp(text, "the mesh is torn") == 0);
}

int main(int argc, char** argv) {
  const struct Case cases[] = {CASE(splits), CASE(groups), CASE(duplicates_are_separate), CASE(attributes),
                               CASE(grids),  CASE(graphs), CASE(info),                    CASE(error_handlers)};
  return run_cases(cases, LENGTH(cases), MPI_THREAD_FUNNELED, argc, argv);
}
