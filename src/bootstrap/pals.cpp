// The file is a header and several tables, as C structs in the host's layout. The header gives each table's place and
// the size of its rows, so that later versions can append fields. Versions 1 and 5 agree on all that is read here.
#include "bootstrap/pals.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <fstream>

#include "util/settings.hpp"

namespace colligo::bootstrap {
namespace {

struct PalsTable {
  std::uint64_t row_bytes;
  std::uint64_t offset;
  std::int32_t rows;
};

struct PalsHeader {
  std::int32_t version;
  std::uint64_t file_bytes;
  PalsTable network_profiles;
  PalsTable commands;
  PalsTable ranks;
  PalsTable nodes;
};

struct PalsRank {
  std::int32_t local_rank;
  std::int32_t command;
  std::int32_t node;
};

struct PalsNode {
  std::int32_t id;
  std::array<char, 64> name;
};

template <class Row>
std::optional<Row> read_row(std::istream& file, const PalsTable& table, int index) {
  if (index < 0 || index >= table.rows || table.row_bytes < sizeof(Row)) return std::nullopt;
  Row row{};
  file.seekg(static_cast<std::streamoff>(table.offset + index * table.row_bytes));
  return file.read(reinterpret_cast<char*>(&row), sizeof row) ? std::optional(row) : std::nullopt;
}

}  // namespace

std::optional<PalsApplication> pals_application() {
  std::ifstream file(settings::read("PALS_APINFO").value_or(""), std::ios::binary);
  const auto header = read_row<PalsHeader>(file, {sizeof(PalsHeader), 0, 1}, 0);
  if (!header || header->version < 1) return std::nullopt;
  const auto rank_0 = read_row<PalsRank>(file, header->ranks, 0);
  const auto node = rank_0 ? read_row<PalsNode>(file, header->nodes, rank_0->node) : std::nullopt;
  if (!node) return std::nullopt;
  const std::string name(node->name.begin(), std::ranges::find(node->name, '\0'));
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '.' || c == '_'; };
  if (name.empty() || !std::ranges::all_of(name, is_plain)) return std::nullopt;
  return PalsApplication{header->ranks.rows, header->nodes.rows, name};
}

}  // namespace colligo::bootstrap
