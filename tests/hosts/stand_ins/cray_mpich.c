// Stands in for Cray MPICH's check for its GPU library. Linked in front of a real MPICH, it aborts in MPI_Init_thread
// as Cray's does. With -DGTL it is that GPU library instead.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef GTL
int gtl_is_loaded;
#else
int PMPI_Init_thread(int* argc, char*** argv, int required, int* provided);

int MPI_Init_thread(int* argc, char*** argv, int required, int* provided) {
  const char* setting = getenv("MPICH_GPU_SUPPORT_ENABLED");
  const int requested = setting != NULL && strcmp(setting, "1") == 0;
  if (requested && dlsym(RTLD_DEFAULT, "gtl_is_loaded") == NULL) {
    fputs("GPU_SUPPORT_ENABLED is requested, but GTL library is not linked\n", stderr);
    abort();
  }
  fprintf(stderr, "GPU support is %s\n", requested ? "on" : "off");
  return PMPI_Init_thread(argc, argv, required, provided);
}
#endif
