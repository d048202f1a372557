// User-mode qemu has no robust mutexes, so the linker sends the request for one here, and the mutex stays plain.
// All then works but the news of a rank's death.
#include <pthread.h>

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): the linker chooses the name
extern "C" int __wrap_pthread_mutexattr_setrobust(pthread_mutexattr_t*, int) { return 0; }
