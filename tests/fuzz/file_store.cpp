// Any file as a store: it is refused and left alone, or it works.
#include <sys/mman.h>

#include <colligo/error.hpp>
#include <colligo/store.hpp>

#include "fuzz.hpp"

namespace colligo::fuzz {

void check(std::string_view input) {
  const std::string signature = take_byte(input) % 4 == 0 ? "" : "colligo store 1\n";
  const std::string content = signature + std::string(input);
  const Descriptor file(memfd_create("store", 0));
  require(write(file.get(), content.data(), content.size()) == std::ssize(content), "a file can be written");
  const std::string path = "/proc/self/fd/" + std::to_string(file.get());
  const Duration ample = std::chrono::hours(1);
  try {
    file_store(path)->set("key", "value", ample);
  } catch (const InvalidArgument&) {
    std::string after(content.size() + 1, '\0');
    after.resize(pread(file.get(), after.data(), after.size(), 0));
    return require(after == content, "a file that is refused is left as it was");
  }
  const auto store = file_store(path);
  require(store->wait("key", {}) && store->get("key", ample) == "value", "what was set can be read");
  store->add("", 1, ample);
}

}  // namespace colligo::fuzz
