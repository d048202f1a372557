// Builds nested datatypes at random, and prints what MPI says about each. The test compares that with MPICH's output.
#include <stdint.h>

#include "check.h"

static uint64_t state = 1;

static int below(int limit) {
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (int)(state >> 33) % limit;
}

static MPI_Aint extent_of(MPI_Datatype type) {
  MPI_Aint lb, extent;
  MPI_Type_get_extent(type, &lb, &extent);
  return extent;
}

// Displacements in bytes are multiples of 8. MPIs differ in how they pad a type that is misaligned.
static MPI_Datatype random_type(int depth) {
  const MPI_Datatype basic[] = {MPI_CHAR, MPI_SHORT, MPI_INT, MPI_FLOAT, MPI_DOUBLE, MPI_C_DOUBLE_COMPLEX, MPI_SHORT_INT};
  if (depth == 0) return basic[below(LENGTH(basic))];
  MPI_Datatype old = random_type(depth - 1), type, types[3] = {old};
  int n = 1 + below(3), lengths[3], places[3], sizes[3], parts[3], starts[3], ways[3], blocks[3], grid[3], ranks = 1;
  MPI_Aint bytes[3];
  FOR(i, 3) {
    lengths[i] = 1 + below(3), places[i] = below(12) - 3, bytes[i] = 8 * (below(12) - 3);
    sizes[i] = 4 + below(4), parts[i] = 1 + below(3), starts[i] = below(2), grid[i] = 1 + below(2);
    ways[i] = below(2) ? MPI_DISTRIBUTE_CYCLIC : grid[i] == 1 ? MPI_DISTRIBUTE_NONE : MPI_DISTRIBUTE_BLOCK;
    blocks[i] = ways[i] == MPI_DISTRIBUTE_CYCLIC ? 1 + below(2) : MPI_DISTRIBUTE_DFLT_DARG;
    if (i < n) ranks *= grid[i];
  }
  int order = below(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN, kind = below(depth == 1 ? 12 : 10);
  switch (kind) {
    case 0: MPI_Type_contiguous(n, old, &type); break;
    case 1: MPI_Type_vector(n, lengths[0], places[0], old, &type); break;
    case 2: MPI_Type_create_hvector(n, lengths[0], bytes[0], old, &type); break;
    case 3: MPI_Type_indexed(n, lengths, places, old, &type); break;
    case 4: MPI_Type_create_hindexed(n, lengths, bytes, old, &type); break;
    case 5: MPI_Type_create_indexed_block(n, lengths[0], places, old, &type); break;
    case 6: MPI_Type_create_hindexed_block(n, lengths[0], bytes, old, &type); break;
    case 7: MPI_Type_create_resized(old, bytes[0], (extent_of(old) + 7) / 8 * 8 + 8 * lengths[0], &type); break;
    case 8: MPI_Type_dup(old, &type); break;
    case 9:
      for (int i = 1; i < n; ++i) types[i] = random_type(below(depth));
      MPI_Type_create_struct(n, lengths, bytes, types, &type);
      break;
    case 10: MPI_Type_create_subarray(n, sizes, parts, starts, order, old, &type); break;
    default: MPI_Type_create_darray(ranks, below(ranks), n, sizes, ways, blocks, grid, order, old, &type);
  }
  printf("%d ", kind);
  return type;
}

static unsigned digest(const void* data, size_t bytes) {
  unsigned hash = 0;
  for (size_t i = 0; i < bytes; ++i) hash = hash * 31 + ((const unsigned char*)data)[i];
  return hash;
}

static void print_contents(MPI_Datatype type) {
  int integers[32], counts[3], combiner;
  MPI_Aint addresses[4];
  MPI_Datatype types[4];
  MPI_Type_get_envelope(type, &counts[0], &counts[1], &counts[2], &combiner);
  MPI_Type_get_contents(type, counts[0], counts[1], counts[2], integers, addresses, types);
  printf(" combiner %d of %d: %x %x", combiner, counts[2], digest(integers, 4 * counts[0]), digest(addresses, 8 * counts[1]));
}

static void random_types(void) {
  enum { room = 1 << 23 };
  static char memory[room], packed[room], unpacked[room];
  FOR(i, room) memory[i] = (char)(i * 7 + i / 251);
  FOR(trial, 600) {
    MPI_Datatype type = random_type(1 + trial % 3);
    MPI_Aint lb, extent, true_lb, true_extent;
    int bytes, position = 0;
    MPI_Type_commit(&type);
    MPI_Type_size(type, &bytes);
    MPI_Type_get_extent(type, &lb, &extent);
    MPI_Type_get_true_extent(type, &true_lb, &true_extent);
    printf("size %d, bounds %ld %ld, true bounds %ld %ld", bytes, lb, extent, true_lb, true_extent);
    print_contents(type);
    if (extent + true_extent < room && 2 * bytes < room) {
      MPI_Pack(memory - true_lb, 2, type, packed, room, &position, WORLD);
      printf(" packed %x", digest(packed, position));
      memset(unpacked, 0, extent + true_extent);
      MPI_Unpack(packed, position, &(int){0}, unpacked - true_lb, 2, type, WORLD);
      printf(" unpacked %x", digest(unpacked, extent + true_extent));
    }
    puts("");
    MPI_Type_free(&type);
  }
}

static void external_representation(void) {
  struct { short small; int number; double weight; } record = {-2, 0x01020304, 1.5}, copy = {0, 0, 0};
  unsigned char packed[14];
  MPI_Datatype type;
  MPI_Aint position = 0;
  MPI_Type_create_struct(3, (int[]){1, 1, 1}, (MPI_Aint[]){0, 4, 8}, (MPI_Datatype[]){MPI_SHORT, MPI_INT, MPI_DOUBLE}, &type);
  MPI_Type_commit(&type);
  MPI_Pack_external("external32", &record, 1, type, packed, sizeof packed, &position);
  CHECK(position == 14 && memcmp(packed, "\xff\xfe\1\2\3\4\x3f\xf8\0\0\0\0\0\0", 14) == 0);
  MPI_Unpack_external("external32", packed, sizeof packed, &(MPI_Aint){0}, &copy, 1, type);
  CHECK(copy.small == -2 && copy.number == record.number && copy.weight == 1.5);
}

static void dimensions(void) {
  for (int nodes = 1; nodes < 7000; nodes += nodes < 200 ? 1 : 40) FOR(count, 3) {
    int lengths[3] = {0, 0, 0};
    MPI_Dims_create(nodes, count + 1, lengths);
    printf("%d is %d x %d x %d\n", nodes, lengths[0], lengths[1], lengths[2]);
  }
}

int main(int argc, char** argv) {
  const struct Case cases[] = {CASE(random_types), CASE(external_representation), CASE(dimensions)};
  return run_cases(cases, LENGTH(cases), MPI_THREAD_SINGLE, argc, argv);
}
