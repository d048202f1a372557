// What the rig needs of SYCL. A library of its own, so that the suite itself links no SYCL.
#include <colligo/common.hpp>
#include <sycl/sycl.hpp>

extern "C" {

COLLIGO_API int allocate_on_queue(void** address, std::size_t bytes, sycl::queue* queue) {
  *address = sycl::malloc_device(bytes, *queue);
  return *address == nullptr ? 1 : 0;
}

COLLIGO_API int free_on_queue(void* address, sycl::queue* queue) {
  sycl::free(address, *queue);
  return 0;
}

COLLIGO_API int hold_queue(sycl::queue* queue, void (*function)(void*), void* argument) {
  queue->submit([&](sycl::handler& handler) { handler.host_task([=] { function(argument); }); });
  return 0;
}
}
