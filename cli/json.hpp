#pragma once

#include <string>
#include <string_view>

namespace colligo::cli {

/// `text` as a JSON string, with its quotes. Bytes that are not UTF-8 become the replacement character.
std::string json_string(std::string_view text);

}  // namespace colligo::cli
