// Usage: desert leave|abort|die. Rank 1 does that once all have met; the others then fail, and exit with 3.
#include <colligo/colligo.hpp>
#include <csignal>
#include <string_view>

int main(int /*argc*/, char** argv) try {
  const std::string_view manner = argv[1];
  const colligo::Group world = colligo::init();
  world.barrier();
  if (world.rank() != 1) {
    world.barrier();
  } else if (manner == "abort") {
    world.abort();
  } else if (manner == "die") {
    std::raise(SIGKILL);
  }
} catch (const colligo::Error&) {
  return 3;
}
