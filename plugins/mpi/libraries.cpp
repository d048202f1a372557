#include "mpi/libraries.hpp"

#include <fmt/core.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <vector>

#include "mpi/abis.hpp"
#include "util/settings.hpp"

namespace colligo::plugin {
namespace {

namespace fs = std::filesystem;

struct Name {
  const char* file;
  MpiFamily family;
};

constexpr std::array<Name, 4> names{{{"libmpi.so.40", MpiFamily::open_mpi},
                                     {"libmpi.so.12", MpiFamily::mpich},
                                     {"libmpich.so.12", MpiFamily::mpich},
                                     {"libmpi_cray.so.12", MpiFamily::mpich}}};

bool is_set(const char* variable) { return settings::read(variable).has_value(); }

bool suits_launcher(MpiFamily family) {
  if (is_set("OMPI_COMM_WORLD_RANK")) return family == MpiFamily::open_mpi;
  if (is_set("MPI_LOCALNRANKS") || !is_set("PMIX_RANK")) return family == MpiFamily::mpich;
  return family != MpiFamily::unknown;  // Either can be built for PMIx.
}

MpiFamily family_of(const Library& library, const fs::path& path) {
  // Both families can also be built with the standard interface of MPI 5, which differs from their own.
  if (path.filename().string().starts_with("libmpi_abi")) return MpiFamily::unknown;
  if (library.find("ompi_mpi_comm_world") != nullptr) return MpiFamily::open_mpi;
  const auto mentions = [text = describe(library)](const char* word) { return text.find(word) != std::string::npos; };
  return std::ranges::any_of(std::array{"MPICH", "Intel", "MVAPICH"}, mentions) ? MpiFamily::mpich : MpiFamily::unknown;
}

/// Colligo's own MPI library runs on top of Colligo, so it can neither carry Colligo's data nor start its jobs.
bool is_colligo(const Library& library) { return library.find("colligo_mpi_library") != nullptr; }

/// The libraries already loaded in this process that have MPI's functions. Matches any name that starts with "libmpi",
/// because sites and wheels rename them, as in libmpi_gnu_123.so.12.
std::vector<std::pair<Library, fs::path>> libraries_in_process() {
  std::vector<fs::path> paths;
  const auto note = [](dl_phdr_info* object, std::size_t, void* list) {
    static_cast<std::vector<fs::path>*>(list)->emplace_back(object->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(note, &paths);
  std::vector<std::pair<Library, fs::path>> found;
  for (const fs::path& path : paths) {
    if (!path.filename().string().starts_with("libmpi")) continue;
    const Library library{path.c_str()};
    if (library.find("MPI_Initialized") != nullptr) found.emplace_back(library, path);
  }
  return found;
}

std::vector<MpiLibrary> loaded_libraries() {
  if (process_uses_colligo()) return {};
  std::vector<MpiLibrary> found;
  for (const auto& [library, path] : libraries_in_process()) found.push_back({library, family_of(library, path)});
  return found;
}

/// The install prefix of the launcher daemon among this process's ancestors. Its libraries are preferred, because
/// several installed MPI versions often have the same library name.
std::optional<fs::path> launchers_prefix() {
  constexpr std::array daemons{"orterun", "orted", "prte", "prted", "hydra_pmi_proxy"};
  for (int pid = getppid(); pid > 1;) {
    std::error_code unreadable;
    const fs::path program = fs::read_symlink(fmt::format("/proc/{}/exe", pid), unreadable);
    if (std::ranges::count(daemons, program.filename().string()) > 0) return program.parent_path().parent_path();
    std::ifstream status(fmt::format("/proc/{}/status", pid));
    pid = 0;
    for (std::string word; status >> word;) {
      if (word == "PPid:") status >> pid;
    }
  }
  return std::nullopt;
}

/// The files that the loader can find, best first.
std::vector<std::pair<std::string, MpiFamily>> installed_libraries() {
  if (process_uses_colligo()) return {};
  std::vector<std::pair<std::string, MpiFamily>> files;
  if (const auto prefix = launchers_prefix()) {
    for (const Name& name : names) files.emplace_back(*prefix / "lib" / name.file, name.family);
  }
  for (const Name& name : names) files.emplace_back(name.file, name.family);
  std::erase_if(files, [](const auto& file) { return Library::why_absent(file.first.c_str()).has_value(); });
  return files;
}

}  // namespace

std::string describe(const Library& library) {
  std::array<char, mpi_longest_text> text{};
  int length = 0;
  const auto ask = reinterpret_cast<int (*)(char*, int*)>(library.find("MPI_Get_library_version"));
  if (ask != nullptr) ask(text.data(), &length);
  return text.data();
}

bool process_uses_colligo() {
  return std::ranges::any_of(libraries_in_process(), [](const auto& entry) { return is_colligo(entry.first); });
}

bool some_mpi_is_installed() { return !installed_libraries().empty() || !loaded_libraries().empty(); }

std::optional<MpiLibrary> running_mpi() {
  for (const MpiLibrary& library : loaded_libraries()) {
    int (*ask)(int*) = nullptr;
    library.code.bind(ask, "MPI_Initialized");
    int initialised = 0;
    ask(&initialised);
    if (initialised == 0) continue;
    if (library.family != MpiFamily::unknown) return library;
    throw InvalidArgument("the program's MPI has neither Open MPI's binary interface nor MPICH's");
  }
  return std::nullopt;
}

bool started_by_mpi_launcher() {
  // `colligo run` and torchrun may themselves be started as an MPI rank. All their children then inherit that one
  // rank's variables, and are not MPI ranks.
  const bool is_one_of_several = (is_set(settings::store) || is_set("TORCHELASTIC_RUN_ID")) &&
                                 settings::read("LOCAL_WORLD_SIZE").value_or("1") != "1";
  return !is_one_of_several &&
         std::ranges::any_of(std::array{"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID"}, is_set);
}

std::optional<MpiLibrary> launchers_mpi() {
  for (const MpiLibrary& library : loaded_libraries()) {
    if (suits_launcher(library.family)) return library;
  }
  std::string trouble;
  for (const auto& [file, family] : installed_libraries()) {
    try {
      if (suits_launcher(family)) return MpiLibrary{{file.c_str()}, family};
    } catch (const Error& error) {
      if (trouble.empty()) trouble = fmt::format("{} cannot be loaded: {}", file, error.what());
    }
  }
  if (!trouble.empty()) throw InvalidArgument(trouble);
  return std::nullopt;
}

}  // namespace colligo::plugin
