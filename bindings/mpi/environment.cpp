#include "environment.hpp"

#include <dlfcn.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "communicators.hpp"
#include "functions.hpp"

namespace colligo::mpi {
namespace {

enum class Stage : std::uint8_t { not_started, running, finalized };

/// Stored with release, after the three below; loaded with acquire.
std::atomic<Stage> stage = Stage::not_started;
int thread_level = MPI_THREAD_SINGLE;
std::thread::id main_thread;
std::uint64_t job_id = 0;  // The same on all ranks. A launcher's store may outlive a job, and serve its restart.

/// Preloading also captures the calls of a program that was built for Open MPI, whose handles mean nothing here.
void refuse_open_mpi() {
  // A library that was opened privately, as by a Python extension, is found only by its name.
  if (dlsym(RTLD_DEFAULT, "ompi_mpi_comm_world") != nullptr ||
      dlopen("libmpi.so.40", RTLD_LAZY | RTLD_NOLOAD) != nullptr) {
    fail(MPI_ERR_OTHER,
         "this program was built for Open MPI. Colligo has MPICH's binary interface: rebuild it for MPICH");
  }
}

void initialize_with_threads(int*, char***, int required_level, int& provided) {
  if (stage != Stage::not_started) fail(MPI_ERR_OTHER, "MPI has been initialised before");
  refuse_open_mpi();
  Options options{.name = "MPI_COMM_WORLD"};
  // A rank may compute for hours while another waits for it.
  const char* const timeout = std::getenv("COLLIGO_TIMEOUT");
  if (timeout == nullptr || *timeout == '\0') options.timeout = Duration::max();
  const Group world = init(options);
  if (world.rank() == 0) job_id = std::random_device()();
  world.run(merging_call({"MPI_Init"}, std::as_writable_bytes(std::span(&job_id, 1))));
  open_communicators(world);
  provided = thread_level = std::clamp<int>(required_level, MPI_THREAD_SINGLE, MPI_THREAD_MULTIPLE);
  concurrent_calls = provided == MPI_THREAD_MULTIPLE;
  main_thread = std::this_thread::get_id();
  stage = Stage::running;
}

void initialize(int* argc, char*** argv) {
  int provided = 0;
  initialize_with_threads(argc, argv, MPI_THREAD_SINGLE, provided);
}

void finalize(Function function) {
  for (const MPI_Comm handle : {MPI_COMM_SELF, MPI_COMM_WORLD}) communicator_of(handle).attributes.clear(handle);
  // Once all ranks are here, every message that will be received has been, so no shutdown can disturb another rank.
  synchronize(function, communicator_of(MPI_COMM_WORLD));
  for (const std::shared_ptr<Communicator>& comm : all_communicators())
    comm->for_each_group(std::mem_fn(&Group::shutdown));
  close_communicators();
  stage = Stage::finalized;
}

void abort_job(MPI_Comm, int status) {
  const Communicator* const world = find_communicator(MPI_COMM_WORLD);
  const std::string who = world != nullptr ? fmt::format("rank {}", world->rank()) : "the program";
  end_job(status, fmt::format("colligo: {} called MPI_Abort with the error code {}", who, status), false);
}

/// Prints `text` as `end_job` describes. The ranks tell each other through the job's store.
void print_once(const std::string& text, bool is_consequence) {
  bool is_printed = false;
  const auto print = [&] {
    if (!std::exchange(is_printed, true)) std::fprintf(stderr, "%s\n", text.c_str());
  };
  try {
    constexpr std::chrono::seconds patience(5);
    const std::shared_ptr<Store> store = communicator_of(MPI_COMM_WORLD).group().store();
    if (!store) return print();
    const std::string any = fmt::format("colligo/mpi/{}/error", job_id);
    const std::string same = fmt::format("{}/{}", any, std::hash<std::string>()(text.substr(0, text.find('\n'))));
    if (is_consequence && store->wait(any, Duration::zero())) return;
    // Wait for the rank that prints. This one's exit could have the launcher kill that one first.
    if (store->add(same + "/ranks", 1, patience) > 1 && store->wait(same, patience)) return;
    print();
    for (const std::string& key : {any, same}) store->set(key, "", patience);
  } catch (const std::exception&) {
    print();
  }
}

void get_library_version(char* text, int& length) {
  length = copy_text(fmt::format("Colligo {}, with MPICH's binary interface", version()), text,
                     MPI_MAX_LIBRARY_VERSION_STRING);
}

template <int major, int minor>
void get_version(int& version, int& subversion) {
  version = major;
  subversion = minor;
}

void allocate_memory(MPI_Aint size, MPI_Info info, void*& result) {
  if (size < 0) fail(MPI_ERR_ARG, "the size is {}", size);
  const std::string hint = hints_of(info).get("mpi_minimum_memory_alignment").value_or("");
  std::size_t alignment = 0;
  std::from_chars(hint.data(), hint.data() + hint.size(), alignment);
  constexpr std::size_t cache_line = 64;
  if (posix_memalign(&result, std::max(alignment, cache_line), std::max(size, 1L)) != 0) {
    fail(MPI_ERR_NO_MEM, "cannot allocate {} bytes", size);
  }
}

int same_handle(int handle) { return handle; }

/// The library takes no memory of any device.
int no_device_support() { return 0; }

}  // namespace

void check_running() {
  if (stage == Stage::not_started) fail(MPI_ERR_OTHER, "MPI_Init has not been called");
  if (stage == Stage::finalized) fail(MPI_ERR_OTHER, "MPI_Finalize has been called");
}

void end_job(int status, const std::string& text, bool is_consequence) {
  std::fflush(nullptr);
  print_once(text, is_consequence);
  // Ranks that wait elsewhere then end too, even under a launcher that would let them run.
  for (const std::shared_ptr<Communicator>& comm : all_communicators()) {
    comm->for_each_group([&](const Group& group) { group.abort(text.substr(0, text.find('\n'))); });
  }
  _exit(status);  // The program's destructors might call MPI, or pull memory from under its other threads.
}

std::string processor_name() {
  utsname system{};
  uname(&system);
  return system.nodename;
}

void define_environment(Functions& functions) {
  functions.add<initialize>("MPI_Init");
  functions.add<initialize_with_threads>("MPI_Init_thread");
  functions.add<finalize>("MPI_Finalize");
  functions.add<abort_job>("MPI_Abort");
  functions.add<[](int& flag) { flag = stage != Stage::not_started ? 1 : 0; }>("MPI_Initialized");
  functions.add<[](int& flag) { flag = stage == Stage::finalized ? 1 : 0; }>("MPI_Finalized");
  functions.add<[](int& level) { level = thread_level; }>("MPI_Query_thread");
  functions.add<[](int& flag) { flag = std::this_thread::get_id() == main_thread ? 1 : 0; }>("MPI_Is_thread_main");
  functions.add<get_version<4, 1>>("MPI_Get_version");
  functions.add<get_version<-1, -1>>("MPI_Abi_get_version");  // This is not the standard ABI of MPI 5.
  functions.add<[](MPI_Info& info) { info = MPI_INFO_NULL; }>("MPI_Abi_get_info");
  functions.add<get_library_version>("MPI_Get_library_version");
  functions.add<[](char* name, int& length) { length = copy_text(processor_name(), name, MPI_MAX_PROCESSOR_NAME); }>(
      "MPI_Get_processor_name");
  functions.add<[](MPI_Info& info) { info = add_info({}); }>("MPI_Get_hw_resource_info");
  functions.add<allocate_memory>("MPI_Alloc_mem");
  functions.add<[](void* memory) { std::free(memory); }>("MPI_Free_mem");
  functions.add<[](int) {}>("MPI_Pcontrol");
  functions.add<no_device_support>("MPIX_Query_cuda_support", "MPIX_Query_hip_support", "MPIX_Query_ze_support");
  functions.add<[](int, int& is_supported) { is_supported = no_device_support(); }>("MPIX_GPU_query_support");

  // Handles are the same integers in every language. The only file is MPI_FILE_NULL, which is 0.
  for (const char* conversion : {"c2f", "f2c", "toint", "fromint"}) {
    for (const char* kind :
         {"Comm", "Errhandler", "Group", "Info", "Message", "Op", "Request", "Session", "Type", "Win"}) {
      functions.add<same_handle>(fmt::format("MPI_{}_{}", kind, conversion));
    }
  }
  functions.add<[](void*) { return 0; }>("MPI_File_c2f", "MPI_File_toint");
  functions.add<[](int) -> void* { return nullptr; }>("MPI_File_f2c", "MPI_File_fromint");
}

}  // namespace colligo::mpi
