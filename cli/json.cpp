// The only file that includes the JSON library, which is slow to compile.
#include "json.hpp"

#include <nlohmann/json.hpp>

namespace colligo::cli {

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

}  // namespace colligo::cli
