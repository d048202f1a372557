#pragma once

#include <string>
#include <string_view>

namespace colligo {

inline constexpr std::size_t hmac_bytes = 32;

/// HMAC-SHA-256, as in RFC 2104 and FIPS 180-4. It is written for short messages.
std::string hmac(std::string_view key, std::string_view message);

/// Derives a hexadecimal token for `purpose` from `secret`. The token reveals nothing about `secret`.
std::string derive_token(std::string_view secret, std::string_view purpose);

/// Compares in constant time: the duration does not depend on where the strings differ.
bool same_secret(std::string_view offered, std::string_view secret);

}  // namespace colligo
