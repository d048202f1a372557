// What a rank costs besides its calls' time: the processor while it waits, memory, and starting. For compare.py.
//
// usage: colligo run -n N footprint wait SECONDS
//        colligo run -n N footprint memory BYTES
//        colligo run -n N footprint start
#include <chrono>
#include <colligo/colligo.hpp>
#include <ctime>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace {

void report_largest(const colligo::Group& world, const char* key, double value) {
  world.all_reduce(std::span(&value, 1), colligo::Op::max);
  if (world.rank() == 0) std::cout << R"({"version": 1, ")" << key << "\": " << std::fixed << value << "}\n";
}

/// The share of a core that a process, with all its threads, uses while rank 0 is late for a barrier.
void measure_wait(double seconds) {
  const colligo::Group world = colligo::init();
  world.barrier();
  if (world.rank() == 0) std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
  const std::clock_t before = std::clock();
  world.barrier();
  report_largest(world, "core_share", static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC / seconds);
}

/// Resident bytes that no file backs. A shared page is split among the processes that have touched it.
double resident_bytes() {
  std::ifstream file("/proc/self/smaps_rollup");
  double kibibytes = 0;
  for (std::string word; file >> word;) {
    if ((word == "Pss_Anon:" || word == "Pss_Shmem:") && file >> word) kibibytes += std::stod(word);
  }
  if (kibibytes == 0) throw std::runtime_error("/proc/self/smaps_rollup has no Pss_Anon, which came with Linux 5.3");
  return 1024 * kibibytes;
}

/// How much a process grows from before init until it has made every kind of call.
void measure_memory(std::size_t bytes) {
  std::vector<float> input_memory(bytes / sizeof(float), 1);
  std::vector<float> output_memory = input_memory;
  const double before = resident_bytes();

  const colligo::Group world = colligo::init();
  const std::size_t block = input_memory.size() / world.size();
  const std::span input = std::span(input_memory).first(block * world.size());
  const std::span output = std::span(output_memory).first(input.size());
  for (int root = 0; root < world.size(); ++root) {
    world.broadcast(input, root);
    world.reduce(output, input, root);
    world.all_reduce_async(output, input).wait();
    world.gather(output, input.first(block), root);
    world.all_gather(output, input.first(block));
    world.scatter(output.first(block), input, root);
    world.reduce_scatter(output.first(block), input);
    world.all_to_all(output, input);
    const colligo::Work sent = world.send_async(input, (world.rank() + root) % world.size());
    world.recv(output, (world.rank() + world.size() - root) % world.size());
    sent.wait();
  }
  world.barrier();
  report_largest(world, "bytes_per_rank", resident_bytes() - before);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string what = argc == 3 ? argv[1] : "";
  if (what == "wait") {
    measure_wait(std::stod(argv[2]));
  } else if (what == "memory") {
    measure_memory(std::stoul(argv[2]));
  } else if (argc == 2 && argv[1] == std::string("start")) {
    colligo::init().barrier();
  } else {
    throw std::runtime_error("usage: footprint wait SECONDS | footprint memory BYTES | footprint start");
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
