// Serialisation for control messages. Collectives and point-to-point calls do not use it on their data path.
#pragma once

#include <colligo/common.hpp>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "util/bytes.hpp"

namespace colligo {
namespace serialize {

/// A struct is serialisable if it lists its members:
/// `static auto fields(auto& self) { return std::tie(self.a, self.b); }`. A function `fields` in the struct's namespace
/// serves too. Pairs, tuples and arrays are their own lists.
template <class T>
auto fields(T& value) -> decltype(T::fields(value)) {
  return T::fields(value);
}
template <class T, std::size_t = std::tuple_size<T>::value>
T& fields(T& value) {
  return value;
}

template <class T>
concept Listed = requires(T& value) {
  fields(value);
};

template <class T>
concept Number = std::is_integral_v<T> || std::is_enum_v<T>;

struct Writer {
  /// Writes a zigzag varint: seven bits in each byte, the lowest first, with the sign in the lowest bit.
  template <Number T>
  void operator()(T value) {
    const auto number = static_cast<std::int64_t>(value);
    std::uint64_t bits = static_cast<std::uint64_t>(number) << 1 ^ static_cast<std::uint64_t>(number >> 63);
    for (; bits >= 0x80; bits >>= 7) bytes += static_cast<char>(bits | 0x80);
    bytes += static_cast<char>(bits);
  }
  void operator()(Duration value) { (*this)(value.count()); }
  void operator()(const std::string& text) {
    (*this)(text.size());
    bytes += text;
  }
  template <class T>
  void operator()(const std::vector<T>& list) {
    (*this)(list.size());
    for (const T& item : list) (*this)(item);
  }
  template <class Key, class T>
  void operator()(const std::map<Key, T>& map) {
    (*this)(std::vector<std::pair<Key, T>>(map.begin(), map.end()));
  }
  template <class T>
  void operator()(const std::optional<T>& maybe) {
    (*this)(maybe.has_value());
    if (maybe) (*this)(*maybe);
  }
  template <Listed T>
  void operator()(const T& value) {
    std::apply([this](const auto&... field) { ((*this)(field), ...); }, fields(value));
  }

  std::string bytes;
};

/// Decodes what `Writer` wrote. It allocates only for data actually read, so a corrupt length cannot exhaust memory.
struct Reader {
  template <Number T>
  void operator()(T& value) {
    std::uint64_t bits = 0;
    for (int shift = 0, byte = 0x80; byte >= 0x80; shift += 7) {
      check_wire(!rest.empty() && shift < 64);
      byte = static_cast<unsigned char>(rest.front());
      rest.remove_prefix(1);
      bits |= static_cast<std::uint64_t>(byte & 0x7f) << shift;
    }
    value = static_cast<T>(bits >> 1 ^ -(bits & 1));
  }
  void operator()(Duration& value) { value = Duration(next<Duration::rep>()); }
  void operator()(std::string& text) {
    const auto length = next<std::size_t>();
    check_wire(length <= rest.size());
    text = rest.substr(0, length);
    rest.remove_prefix(length);
  }
  template <class T>
  void operator()(std::vector<T>& list) {
    for (auto count = next<std::size_t>(); count > 0; --count) list.push_back(next<T>());
  }
  template <class Key, class T>
  void operator()(std::map<Key, T>& map) {
    for (auto count = next<std::size_t>(); count > 0; --count) map.insert(next<std::pair<Key, T>>());
  }
  template <class T>
  void operator()(std::optional<T>& maybe) {
    if (next<bool>()) maybe = next<T>();
  }
  template <Listed T>
  void operator()(T& value) {
    std::apply([this](auto&... field) { ((*this)(field), ...); }, fields(value));
  }

  template <class T>
  T next() {
    T value{};
    (*this)(value);
    return value;
  }

  std::string_view rest;
};

}  // namespace serialize

template <class T>
std::string pack(const T& value) {
  serialize::Writer writer;
  writer(value);
  return std::move(writer.bytes);
}

/// Decodes the result of `pack`. Returns nullopt if `bytes` is malformed or has bytes left over.
template <class T>
std::optional<T> unpack(std::string_view bytes) {
  try {
    serialize::Reader reader{bytes};
    T value = reader.next<T>();
    if (reader.rest.empty()) return value;
  } catch (const Error&) {
  }
  return std::nullopt;
}

}  // namespace colligo
