// Wrong programs, for three ranks. Rank 1 is usually the one at fault.
#include <signal.h>
#include <unistd.h>

#include "check.h"

static int in[64], out[64];
#define ODD (rank == 1)

static MPI_Datatype pair_of(MPI_Datatype first, MPI_Datatype second) {
  MPI_Datatype type;
  MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 4}, (MPI_Datatype[]){first, second}, &type);
  MPI_Type_commit(&type);
  return type;
}

static void count(void) { MPI_Bcast(in, ODD ? 5 : 6, MPI_INT, 0, WORLD); }
static void operation(void) { MPI_Reduce(in, out, 4, MPI_INT, ODD ? MPI_LOR : MPI_LAND, 0, WORLD); }
static void sign(void) { MPI_Allreduce(in, out, 4, ODD ? MPI_UNSIGNED : MPI_INT, MPI_MAX, WORLD); }
static void moved_type(void) { MPI_Bcast(in, 4, ODD ? MPI_REAL : MPI_INT, 0, WORLD); }
static void gathered_type(void) { MPI_Gather(in, 2, ODD ? MPI_DOUBLE : MPI_LONG, out, 2, MPI_LONG, 0, WORLD); }
static void gathered_count(void) { MPI_Gather(in, ODD ? 3 : 2, MPI_INT, out, 2, MPI_INT, 0, WORLD); }
static void own_block(void) { MPI_Allgather(in, 2, MPI_INT, out, ODD ? 6 : 2, MPI_INT, WORLD); }
static void root(void) { MPI_Scatter(in, 1, MPI_INT, out, 1, MPI_INT, ODD ? 2 : 0, WORLD); }
static void struct_order(void) { MPI_Bcast(in, 2, ODD ? pair_of(MPI_INT, MPI_FLOAT) : pair_of(MPI_FLOAT, MPI_INT), 0, WORLD); }
static void barrier_against_finalize(void) { if (ODD) MPI_Barrier(WORLD); }

static void split_against_dup(void) {
  MPI_Comm child;
  ODD ? MPI_Comm_split(WORLD, 0, 0, &child) : MPI_Comm_dup(WORLD, &child);
}

static void shift(int sent, MPI_Datatype send_type, int expected, MPI_Datatype receive_type) {
  MPI_Sendrecv(in, sent, send_type, next, 8, out, expected, receive_type, previous, 8, WORLD, MPI_STATUS_IGNORE);
}
static void message_type(void) { shift(2, ODD ? MPI_REAL8 : MPI_LONG, 2, MPI_LONG); }
static void message_struct(void) { shift(2, ODD ? MPI_INT : MPI_BYTE, 2, pair_of(MPI_INT, MPI_FLOAT)); }
static void truncation(void) { shift(ODD ? 9 : 8, MPI_INT, 8, MPI_INT); }

static void uncommitted(void) {
  MPI_Datatype type;
  MPI_Type_contiguous(2, MPI_INT, &type);
  if (ODD) MPI_Send(in, 1, type, 0, 0, WORLD);
}

static void freed_communicator(void) {
  MPI_Comm child, stale;
  MPI_Comm_dup(WORLD, &child);
  stale = child;
  MPI_Comm_free(&child);
  if (ODD) MPI_Barrier(stale);
}

static void receive_while_the_others_leave(int source) {
  MPI_Comm child;
  MPI_Comm_dup(WORLD, &child);
  if (rank == 0) MPI_Recv(out, 1, MPI_INT, source, 0, child, MPI_STATUS_IGNORE);
  MPI_Comm_free(&child);
}

static void source_has_left(void) { receive_while_the_others_leave(1); }
static void any_source_has_left(void) { receive_while_the_others_leave(MPI_ANY_SOURCE); }

// The other ranks are in no call, so they are not part of any deadlock.
static void all_sources_have_left(void) {
  int index;
  MPI_Comm children[2];
  MPI_Request requests[2];
  FOR(i, 2) MPI_Comm_dup(WORLD, &children[i]);
  if (rank == 0) {
    FOR(i, 2) MPI_Irecv(&out[i], 1, MPI_INT, i + 1, 0, children[i], &requests[i]);
    MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
  }
  FOR(i, 2) MPI_Comm_free(&children[i]);
  pause();
}

// Rank 1 has rightly left. The mistake is rank 2's tag, on the same communicator or on another.
static void tag_after_a_rank_has_left(int same) {
  int index;
  MPI_Comm child;
  MPI_Request requests[2];
  MPI_Comm_dup(WORLD, &child);
  if (rank == 0) {
    MPI_Irecv(&out[0], 1, MPI_INT, 1, 41, child, &requests[0]);
    MPI_Irecv(&out[1], 1, MPI_INT, 2, 41, same ? child : WORLD, &requests[1]);
    MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
  }
  if (rank == 2) MPI_Ssend(in, 1, MPI_INT, 0, 42, same ? child : WORLD);
  MPI_Comm_free(&child);
}

static void tag_beside_a_rank_that_has_left(void) { tag_after_a_rank_has_left(1); }
static void tag_on_another_communicator(void) { tag_after_a_rank_has_left(0); }

static void tag(void) {
  if (ODD) MPI_Send(in, 1, MPI_INT, 0, 42, WORLD);
  if (rank == 0) MPI_Recv(out, 1, MPI_INT, 1, 41, WORLD, MPI_STATUS_IGNORE);
  MPI_Barrier(WORLD);
}

static void long_sends_first(void) {
  int* many = values(rank, 1 << 20);
  MPI_Send(many, 1 << 20, MPI_INT, next, 0, WORLD);
  MPI_Recv(many, 1 << 20, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
}

static void wait_against_other_communicator(void) {
  MPI_Comm child;
  MPI_Request request;
  int index;
  MPI_Comm_dup(WORLD, &child);
  if (ODD) MPI_Irecv(out, 1, MPI_INT, MPI_ANY_SOURCE, 0, child, &request), MPI_Waitany(1, &request, &index, MPI_STATUS_IGNORE);
  MPI_Iallreduce(in, out, 1, MPI_INT, MPI_SUM, WORLD, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void neighbor_count(void) {
  MPI_Comm ring;
  MPI_Cart_create(WORLD, 1, &size, (int[]){1}, 0, &ring);
  MPI_Neighbor_allgather(in, ODD ? 1 : 2, MPI_INT, out, 2, MPI_INT, ring);
}

static void refusal_returns(void) {
  MPI_Comm_set_errhandler(WORLD, ODD ? MPI_ERRORS_RETURN : MPI_ERRORS_ARE_FATAL);
  MPI_Bcast(in, ODD ? -1 : 1, MPI_INT, 0, WORLD);
  MPI_Bcast(in, 1, MPI_INT, 0, WORLD);  // This must not pair with the others' first.
}

static void unsupported(void) {
  MPI_File file;
  MPI_File_open(WORLD, "nowhere", MPI_MODE_RDONLY, MPI_INFO_NULL, &file);
}

static void aborts(void) { if (ODD) MPI_Abort(WORLD, 17); }
static void dies(void) { if (ODD) raise(SIGKILL); }

// No mistake: the test watches it with `colligo status`, and ends it by closing rank 0's input.
static void waits_for_input(void) {
  if (rank == 0) puts("waiting"), fflush(stdout), getchar();
  MPI_Allreduce(in, out, 5, MPI_UNSIGNED, MPI_BXOR, WORLD);
}

int main(int argc, char** argv) {
  const struct Case cases[] = {
      CASE(count), CASE(operation), CASE(sign), CASE(moved_type), CASE(gathered_type), CASE(gathered_count),
      CASE(own_block), CASE(root), CASE(struct_order), CASE(barrier_against_finalize), CASE(split_against_dup),
      CASE(message_type), CASE(message_struct), CASE(truncation), CASE(uncommitted), CASE(freed_communicator),
      CASE(source_has_left), CASE(all_sources_have_left), CASE(any_source_has_left),
      CASE(tag_beside_a_rank_that_has_left), CASE(tag_on_another_communicator),
      CASE(tag), CASE(long_sends_first), CASE(wait_against_other_communicator), CASE(neighbor_count),
      CASE(refusal_returns), CASE(unsupported), CASE(aborts), CASE(dies), CASE(waits_for_input)};
  return run_cases(cases, LENGTH(cases), MPI_THREAD_SINGLE, argc, argv);
}
