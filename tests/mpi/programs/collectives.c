// Collectives, on any number of ranks. Each case runs in every form: blocking, non-blocking and persistent, on
// contiguous and on spaced ints, short and long, and in place or not.
#include <complex.h>
#include <stdint.h>

#include "check.h"

static int form, step, count, in_place;  // `step` is 2 for spaced ints.
static MPI_Datatype type;

#define CALL(Name, name, ...)                                                  \
  do {                                                                         \
    MPI_Request request = MPI_REQUEST_NULL;                                    \
    if (form == 0) MPI_##Name(__VA_ARGS__);                                    \
    if (form == 1) MPI_I##name(__VA_ARGS__, &request);                         \
    if (form == 2) MPI_##Name##_init(__VA_ARGS__, MPI_INFO_NULL, &request);    \
    if (form == 2) MPI_Start(&request);                                        \
    MPI_Wait(&request, MPI_STATUS_IGNORE);                                     \
    if (form == 2) MPI_Request_free(&request);                                 \
  } while (0)

static void in_every_form(void (*body)(void)) {
  MPI_Datatype spaced = spaced_int();
  for (form = 0; form < 3; ++form) FOR(variant, 12) {
    step = 1 + variant % 2, in_place = variant / 2 % 2, count = (int[]){3, 0, 40000}[variant / 4];
    type = step == 2 ? spaced : MPI_INT;
    if (form == 0 || count == 3) body();
  }
  MPI_Type_free(&spaced);
}

// Writes, or checks, `n` values of a rank from its value `first` on, as the elements of `type` from `at` on.
static void put(int* to, int at, int of_rank, int first, int n) { FOR(i, n) to[(at + i) * step] = value(of_rank, first + i); }
static int has(const int* from, int at, int of_rank, int first, int n) {
  FOR(i, n) if (from[(at + i) * step] != value(of_rank, first + i) || (step == 2 && from[(at + i) * 2 + 1] != -1)) return 0;
  return 1;
}

// The length of a rank's block in a "v" form, and its displacement: the blocks lie in reverse order, with gaps.
static int *lengths, *starts, total;
static void lay_out(int uneven, int salt) {
  lengths = realloc(lengths, size * sizeof(int)), starts = realloc(starts, size * sizeof(int)), total = 0;
  FOR(i, size) {
    int block = uneven ? size - 1 - i : i;
    lengths[block] = uneven ? (block + salt) % 3 * count : count;
    starts[block] = total + uneven;
    total += lengths[block] + uneven;
  }
}

static void broadcasts(void) {
  FOR(root, size) {
    int* data = blank(2 * count);
    if (rank == root) put(data, 0, root, 0, count);
    CALL(Bcast, bcast, data, count, type, root, WORLD);
    CHECK(has(data, 0, root, 0, count));
    free(data);
  }
  CALL(Barrier, barrier, WORLD);
}

static void gathers(void) {
  FOR(uneven, 2) for (int root = -1; root < size; root += 2) {  // The root -1 stands for an allgather.
    lay_out(uneven, 1);
    int gets = root < 0 || root == rank, n = lengths[rank], *own = values(rank, n), *all = gets ? blank(2 * total) : NULL;
    const void* sent = in_place && gets ? MPI_IN_PLACE : own;
    MPI_Datatype unless_unused = gets ? type : MPI_DATATYPE_NULL;
    if (in_place && gets) put(all, starts[rank], rank, 0, n);
    if (root < 0 && !uneven) CALL(Allgather, allgather, sent, n, MPI_INT, all, count, type, WORLD);
    if (root < 0 && uneven) CALL(Allgatherv, allgatherv, sent, n, MPI_INT, all, lengths, starts, type, WORLD);
    if (root >= 0 && !uneven) CALL(Gather, gather, sent, n, MPI_INT, all, count, unless_unused, root, WORLD);
    if (root >= 0 && uneven) CALL(Gatherv, gatherv, sent, n, MPI_INT, all, lengths, starts, unless_unused, root, WORLD);
    FOR(i, gets ? size : 0) CHECK(has(all, starts[i], i, 0, lengths[i]) && (!uneven || all[(starts[i] - 1) * step] == -1));
    free(own), free(all);
  }
}

static void scatters(void) {
  FOR(uneven, 2) FOR(root, size) {
    lay_out(uneven, root);
    int n = lengths[rank], *own = blank(n), *all = rank == root ? blank(2 * total) : NULL;
    void* got = in_place && rank == root ? MPI_IN_PLACE : own;
    FOR(i, rank == root ? size : 0) put(all, starts[i], i, root, lengths[i]);
    if (!uneven) CALL(Scatter, scatter, all, count, type, got, n, MPI_INT, root, WORLD);
    if (uneven) CALL(Scatterv, scatterv, all, lengths, starts, type, got, n, MPI_INT, root, WORLD);
    CHECK(got == MPI_IN_PLACE ? has(all, starts[rank], rank, root, n) : holds(own, rank, root, n) && own[n] == -1);
    free(own), free(all);
  }
}

static void all_to_alls(void) {
  FOR(kind, 3) {
    lay_out(kind > 0, rank);  // So two ranks send each other the same length.
    int *from = blank(2 * total), *to = in_place ? from : blank(2 * total), bytes[size];
    MPI_Datatype types[size];
    const void* sent = in_place ? MPI_IN_PLACE : from;
    FOR(i, size) put(from, starts[i], rank, 100 * i, lengths[i]), bytes[i] = starts[i] * step * 4, types[i] = type;
    if (kind == 0) CALL(Alltoall, alltoall, sent, count, type, to, count, type, WORLD);
    if (kind == 1) CALL(Alltoallv, alltoallv, sent, lengths, starts, type, to, lengths, starts, type, WORLD);
    if (kind == 2) CALL(Alltoallw, alltoallw, sent, lengths, bytes, types, to, lengths, bytes, types, WORLD);
    FOR(i, size) CHECK(has(to, starts[i], i, 100 * rank, lengths[i]));
    if (to != from) free(to);
    free(from);
  }
}

// An operation that is associative, but does not commute: each int is a map x -> ax + b on 16 bits, and they compose.
static unsigned compose(unsigned first, unsigned then) {
  unsigned a = (first >> 16 | 1) * (then >> 16 | 1), b = (then >> 16 | 1) * first + then;
  return a << 16 | (b & 0xffff);
}

static void compose_all(void* in, void* in_out, int* n, MPI_Datatype* given) {
  int bytes, *left = in, *right = in_out;
  CHECK(*given == type);
  MPI_Type_size(*given, &bytes);
  FOR(i, *n * bytes / 4) right[i * step] = (int)compose(left[i * step], right[i * step]);
}

// Whether `result` has `n` elements of the reduction over the first `ranks`, from element `first` on.
static int has_reduction(const int* result, MPI_Op op, int ranks, int first, int n) {
  FOR(i, n) {
    unsigned wanted = value(0, first + i);
    for (int r = 1; r < ranks; ++r) wanted = op == MPI_SUM ? wanted + value(r, first + i) : compose(wanted, value(r, first + i));
    if (result[i * step] != (int)wanted || (step == 2 && result[2 * i + 1] != -1)) return 0;
  }
  return 1;
}

// Each element of `type` has `width` ints.
static void reduce_in_every_way(MPI_Op op, int width) {
  FOR(way, 6) {
    lay_out(way == 5, 1);
    int n = way < 4 ? count : 0, first = 0, root = size - 1, ranks = way == 2 ? rank + 1 : way == 3 ? rank : size;
    if (way >= 4) FOR(i, size) n += lengths[i], first += i < rank ? lengths[i] : 0;
    int *from = blank(2 * n * width), replaces = in_place && (way != 0 || rank == root);
    int* to = replaces ? from : blank(2 * n * width);
    const void* sent = replaces ? MPI_IN_PLACE : from;
    put(from, 0, rank, 0, n * width);
    if (way == 0) CALL(Reduce, reduce, sent, rank == root ? to : NULL, count, type, op, root, WORLD);
    if (way == 1) CALL(Allreduce, allreduce, sent, to, count, type, op, WORLD);
    if (way == 2) CALL(Scan, scan, sent, to, count, type, op, WORLD);
    if (way == 3) CALL(Exscan, exscan, sent, to, count, type, op, WORLD);
    if (way == 4) CALL(Reduce_scatter_block, reduce_scatter_block, sent, to, count, type, op, WORLD);
    if (way == 5) CALL(Reduce_scatter, reduce_scatter, sent, to, lengths, type, op, WORLD);
    int has_result = ranks > 0 && (way != 0 || rank == root);
    CHECK(!has_result || has_reduction(to, op, ranks, first * width, lengths[rank] * width));
    CHECK((replaces && has_result) || has(from, 0, rank, 0, n * width));
    if (to != from) free(to);
    free(from);
  }
}

static void reductions(void) {
  MPI_Op op;
  MPI_Datatype each = type;
  MPI_Op_create(compose_all, 0, &op);
  if (step == 1) reduce_in_every_way(MPI_SUM, 1);
  reduce_in_every_way(op, 1);
  FOR(i, count < 100 ? 2 : 0) {  // The second kind of element is longer than Colligo's own can be.
    MPI_Type_contiguous(i ? 100 : 3, each, &type);
    MPI_Type_commit(&type);
    reduce_in_every_way(op, i ? 100 : 3);
    MPI_Type_free(&type);
  }
  MPI_Op_free(&op);
}

static void moving_data(void) {
  in_every_form(broadcasts), in_every_form(gathers), in_every_form(scatters), in_every_form(all_to_alls);
}

static void reducing_data(void) { in_every_form(reductions); }

// Compares `op` with `expression` of the result so far, a, and the next rank's element, b.
#define CHECK_OP(T, datatype, op, expression)                                    \
  FOR(i, 8) {                                                                    \
    T own = ELEMENT(rank, i), result, a = ELEMENT(0, i), local = a;              \
    MPI_Allreduce(&own, &result, 1, datatype, op, WORLD);                        \
    for (int r = 1; r < size; ++r) {                                             \
      T b = ELEMENT(r, i), before = local;                                       \
      a = (expression), local = b;                                               \
      MPI_Reduce_local(&before, &local, 1, datatype, op);                        \
    }                                                                            \
    CHECK(result == a && local == a);                                            \
  }
#define CHECK_ARITHMETIC(T, datatype)    \
  CHECK_OP(T, datatype, MPI_SUM, a + b)  \
  CHECK_OP(T, datatype, MPI_PROD, a * b)
#define CHECK_REAL(T, datatype)                 \
  CHECK_ARITHMETIC(T, datatype)                 \
  CHECK_OP(T, datatype, MPI_MAX, a > b ? a : b) \
  CHECK_OP(T, datatype, MPI_MIN, a < b ? a : b)
#define CHECK_INTEGER(T, datatype)          \
  CHECK_REAL(T, datatype)                   \
  CHECK_OP(T, datatype, MPI_LAND, a && b)   \
  CHECK_OP(T, datatype, MPI_LOR, a || b)    \
  CHECK_OP(T, datatype, MPI_LXOR, !a != !b) \
  CHECK_OP(T, datatype, MPI_BAND, a & b)    \
  CHECK_OP(T, datatype, MPI_BOR, a | b)     \
  CHECK_OP(T, datatype, MPI_BXOR, a ^ b)

static void predefined_operations(void) {
#define ELEMENT(r, i) (((r) * 3 + (i)) % 5 - 2)
  CHECK_INTEGER(signed char, MPI_SIGNED_CHAR)
  CHECK_INTEGER(uint8_t, MPI_UINT8_T)
  CHECK_INTEGER(short, MPI_SHORT)
  CHECK_INTEGER(unsigned, MPI_UNSIGNED)
  CHECK_INTEGER(long long, MPI_LONG_LONG)
  CHECK_INTEGER(unsigned long, MPI_UNSIGNED_LONG)
  CHECK_REAL(float, MPI_FLOAT)
  CHECK_REAL(double, MPI_DOUBLE_PRECISION)
  CHECK_REAL(long double, MPI_LONG_DOUBLE)
#undef ELEMENT
#define ELEMENT(r, i) ((r) - (i) % 3 + ((r) + (i)) % 2 * I)
  CHECK_ARITHMETIC(float complex, MPI_C_FLOAT_COMPLEX)
  CHECK_ARITHMETIC(long double complex, MPI_C_LONG_DOUBLE_COMPLEX)
}

#define CHECK_LOCATED(T, datatype)                                                        \
  FOR(greatest, 2) {                                                                      \
    struct { T value; int index; } own[5], best[5];                                       \
    FOR(i, 5) own[i].value = (rank + i) % 3 / 2, own[i].index = size - rank;              \
    MPI_Allreduce(own, best, 5, datatype, greatest ? MPI_MAXLOC : MPI_MINLOC, WORLD);     \
    FOR(i, 5) {                                                                           \
      int winner = size - 1;                                                              \
      for (int r = size - 2; r >= 0; --r) {                                               \
        if ((r + i) % 3 / 2 - (winner + i) % 3 / 2 == (greatest ? 1 : -1)) winner = r;    \
      }                                                                                   \
      CHECK(best[i].value == (winner + i) % 3 / 2 && best[i].index == size - winner);     \
    }                                                                                     \
  }

static void locations(void) {
  CHECK_LOCATED(short, MPI_SHORT_INT)
  CHECK_LOCATED(int, MPI_2INT)
  CHECK_LOCATED(long, MPI_LONG_INT)
  CHECK_LOCATED(float, MPI_FLOAT_INT)
  CHECK_LOCATED(double, MPI_DOUBLE_INT)
  CHECK_LOCATED(long double, MPI_LONG_DOUBLE_INT)
}

static void types_that_match(void) {
  int *data = values(rank, 4), *all = blank(4 * size), none[size];
  if (rank == 0) MPI_Bcast(data, 16, MPI_BYTE, 0, WORLD);
  if (rank != 0) MPI_Bcast(data, 4, rank == 1 ? MPI_UNSIGNED : MPI_INTEGER, 0, WORLD);
  CHECK(holds(data, 0, 0, 4));
  MPI_Allreduce(MPI_IN_PLACE, data, 4, rank % 2 ? MPI_UNSIGNED : MPI_INT32_T, MPI_SUM, WORLD);
  CHECK(data[3] == size * value(0, 3));
  FOR(i, size) none[i] = 0;
  MPI_Gatherv(NULL, 0, rank % 2 ? MPI_DOUBLE : MPI_INT, all, none, none, MPI_FLOAT, 0, WORLD);
}

static void large_count_forms(void) {
  MPI_Count counts[size];
  MPI_Aint displacements[size];
  int *own = values(rank, rank), *all = blank(size * size);
  FOR(i, size) counts[i] = i, displacements[i] = i * size;
  MPI_Allgatherv_c(own, rank, MPI_INT, all, counts, displacements, MPI_INT, WORLD);
  FOR(i, size) CHECK(holds(all + i * size, i, 0, i));
}

static void several_in_flight(void) {
  MPI_Request requests[2];
  int own[2], sums[2];
  FOR(i, 2) MPI_Allreduce_init(&own[i], &sums[i], 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &requests[i]);
  FOR(round, 3) {
    FOR(i, 2) own[i] = round + 10 * i;
    FOR(i, 2) MPI_Start(&requests[(i + rank) % 2]);  // In different orders on different ranks.
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    FOR(i, 2) CHECK(sums[i] == size * (round + 10 * i));
  }
  FOR(i, 2) MPI_Request_free(&requests[i]);
  // A barrier that is pending holds up no message.
  if (rank == 0 && size > 1) MPI_Recv(sums, 1, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
  MPI_Ibarrier(WORLD, &requests[0]);
  if (rank == 1) MPI_Ssend(own, 1, MPI_INT, 0, 0, WORLD);
  for (int done = 0; !done;) MPI_Test(&requests[0], &done, MPI_STATUS_IGNORE);
}

static void add_ints(void* in, void* in_out, int* length, MPI_Datatype* of_type) {
  int bytes;
  MPI_Type_size(*of_type, &bytes);
  FOR(i, *length * bytes / (int)sizeof(int)) ((int*)in_out)[i] += ((int*)in)[i];
}

static void an_operation_can_use_a_type_that_was_freed(void) {
  int *sent = values(rank, 3), *got = blank(3);
  MPI_Op op;
  MPI_Datatype triple, other;
  MPI_Request request;
  MPI_Op_create(add_ints, 1, &op);
  MPI_Type_contiguous(3, MPI_INT, &triple);
  MPI_Type_commit(&triple);
  MPI_Allreduce_init(sent, got, 1, triple, op, WORLD, MPI_INFO_NULL, &request);
  MPI_Type_free(&triple);
  MPI_Type_contiguous(1, MPI_INT, &other);  // It must not get the freed handle.
  MPI_Start(&request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  MPI_Request_free(&request);
  FOR(i, 3) FOR(of_rank, size) got[i] -= value(of_rank, i);
  CHECK(got[0] == 0 && got[1] == 0 && got[2] == 0);
}

int main(int argc, char** argv) {
  const struct Case cases[] = {CASE(moving_data), CASE(reducing_data), CASE(predefined_operations), CASE(locations),
                               CASE(types_that_match), CASE(large_count_forms), CASE(several_in_flight),
                               CASE(an_operation_can_use_a_type_that_was_freed)};
  return run_cases(cases, LENGTH(cases), MPI_THREAD_SINGLE, argc, argv);
}
