#include "util/spelling.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "util/rank_format.hpp"
#include "util/settings.hpp"

namespace colligo::settings {
namespace {

/// CMake and module systems set these for any package.
constexpr std::array conventional{"COLLIGO_ROOT", "COLLIGO_DIR", "COLLIGO_HOME", "COLLIGO_VERSION"};

/// The edit distance from `from` to `to`, with insertions and deletions only. A name with an extra or a missing word is
/// therefore nearer than one with a different word.
std::size_t distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      diagonal = std::exchange(row[i], letter == to[i - 1] ? diagonal : std::min(row[i - 1], row[i]) + 1);
    }
  }
  return row.back();
}

}  // namespace

std::string Misspelling::complaint() const {
  return fmt::format("{:?} is not a setting, and is ignored; the nearest is {}", name, nearest);
}

std::vector<Misspelling> misspellings() {
  constexpr std::size_t longest = 200;
  std::vector<Misspelling> found;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string name(clip(text.substr(0, text.find('=')), longest));
    std::string upper = name;
    for (char& letter : upper) letter = letter >= 'a' && letter <= 'z' ? static_cast<char>(letter - 'a' + 'A') : letter;
    if (!upper.starts_with("COLLIGO_") || text.find('=') >= text.size() - 1) continue;
    if (std::ranges::count(all, name) > 0 || std::ranges::count(conventional, upper) > 0) continue;
    found.push_back({name, std::ranges::min(all, {}, [&](const char* known) { return distance(upper, known); })});
  }
  return found;
}

}  // namespace colligo::settings
