// What the test programs share. Each is a list of cases, which it runs in order, or only those named as arguments.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define FOR(i, n) for (int i = 0; i < (n); ++i)
#define CHECK(condition) ((condition) ? (void)0 : failed(__LINE__, #condition))
#define CASE(name) {#name, name}

static int rank, size, next, previous;

static inline void failed(int line, const char* condition) {
  fprintf(stderr, "rank %d, line %d: not true: %s\n", rank, line, condition);
  exit(3);
}

// Differs for each rank and element.
static inline int value(int of_rank, int index) { return 1000003 * (of_rank + 1) + 7 * index; }

static inline int* values(int of_rank, int count) {
  int* all = malloc(sizeof(int) * (count + 1));
  FOR(i, count) all[i] = value(of_rank, i);
  return all;
}

static inline int* blank(int count) { return memset(malloc(sizeof(int) * (count + 1)), -1, sizeof(int) * (count + 1)); }

// Whether `all` begins with `count` values of that rank, from its value number `first` on.
static inline int holds(const int* all, int of_rank, int first, int count) {
  FOR(i, count) if (all[i] != value(of_rank, first + i)) return 0;
  return 1;
}

static inline int class_of(int code) {
  MPI_Error_class(code, &code);
  return code;
}

// An int, and a gap as long.
static inline MPI_Datatype spaced_int(void) {
  MPI_Datatype type;
  MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &type);
  MPI_Type_commit(&type);
  return type;
}

struct Case {
  const char* name;
  void (*run)(void);
};

static inline int run_cases(const struct Case* cases, int count, int thread_level, int argc, char** argv) {
  int provided, ran = 0;
  MPI_Init_thread(&argc, &argv, thread_level, &provided);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &size);
  CHECK(provided >= thread_level);
  next = (rank + 1) % size;
  previous = (rank + size - 1) % size;
  FOR(i, count) {
    int wanted = argc == 1;
    for (int word = 1; word < argc; ++word) wanted |= strcmp(argv[word], cases[i].name) == 0;
    if (!wanted) continue;
    cases[i].run();
    if (argc == 1) MPI_Barrier(WORLD);
    ++ran;
  }
  MPI_Finalize();
  if (rank == 0) printf("%d cases passed on %d ranks\n", ran, size);
  return ran > 0 ? 0 : 2;
}
