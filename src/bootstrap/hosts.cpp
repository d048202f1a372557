#include "bootstrap/hosts.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <colligo/error.hpp>
#include <fstream>
#include <map>
#include <sstream>
#include <system_error>

#include "bootstrap/addresses.hpp"
#include "bootstrap/entries.hpp"
#include "control/endpoint.hpp"
#include "util/printable.hpp"
#include "util/process.hpp"
#include "util/rank_format.hpp"

namespace colligo::bootstrap {
namespace {

constexpr std::size_t max_total_slots = 1 << 20;  // Over all hosts. It bounds the work that a host list can cause.
constexpr std::size_t max_file_bytes = 64 << 20;
constexpr auto none = std::string_view::npos;

std::string lower_case(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return lower;
}

/// Splits at `separator`, but not inside brackets.
std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  bool inside = false;
  for (std::size_t start = 0, at = 0; at <= text.size(); ++at) {
    if (at == text.size() || (text[at] == separator && !inside)) {
      parts.push_back(text.substr(start, at - start));
      start = at + 1;
    } else if (text[at] == '[' || text[at] == ']') {
      inside = text[at] == '[';
    }
  }
  return parts;
}

int slot_count(std::string_view text) {
  const int count = parse_integer<int>(text).value_or(0);
  if (count < 1) throw InvalidArgument("slots must be a whole number above 0");
  return count;
}

/// Whether `text` is a number, such as "4" or "4.0". The resolver would take those for IPv4 addresses.
bool is_number(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789.") == none && std::ranges::count(text, '.') <= 1;
}

std::istringstream words_of(std::string_view entry) {
  std::string text(entry);
  std::ranges::replace(text, '=', ' ');
  return std::istringstream(text);
}

std::string first_word(std::string_view entry) {
  std::string word;
  words_of(entry) >> word;
  return lower_case(word);
}

bool is_max_slots(std::string_view word) { return word == "max_slots" || word == "max-slots"; }

/// Splits a line at the commas between hosts. A field that is a count stays with the host before it, as in "a,4".
std::vector<std::string_view> entries_in(std::string_view line) {
  std::vector<std::string_view> entries;
  for (const std::string_view field : split(line, ',')) {
    const std::string word = first_word(field);
    if (!entries.empty() && (is_number(word) || word == "slots" || is_max_slots(word))) {
      entries.back() = {entries.back().begin(), field.end()};
    } else if (!word.empty()) {
      entries.push_back(field);
    }
  }
  return entries;
}

class HostList {
 public:
  /// `follows_uncounted` means that the host before, on the same line, has no count. Returns whether this one has.
  bool add_entry(std::string_view entry, bool follows_uncounted) {
    std::string fields;
    for (const std::string_view field : split(entry, ',')) {
      // "a,b,4" may mean four for each host, and "node01,02" two hosts.
      if (const std::string word = first_word(field);
          !fields.empty() && is_number(word) && (follows_uncounted || word[0] == '0')) {
        throw InvalidArgument("the number after the comma is ambiguous: write HOST:N, or a range such as node[01,02]");
      }
      fields.append(field) += ' ';
    }
    std::istringstream words = words_of(fields);
    std::string first;
    words >> first;
    const auto [name, count] = split_port(first);
    if (is_number(name)) throw InvalidArgument("a count needs a host before it");
    std::optional<int> slots;
    std::optional<int> limit;
    if (count) slots = slot_count(*count);
    for (std::string word; words >> word;) {
      word = lower_case(word);
      if (!limit && is_max_slots(word)) {
        limit = slot_count(words >> word ? word : "");
      } else if (!slots && word == "slots") {
        slots = slot_count(words >> word ? word : "");
      } else if (!slots && std::isdigit(static_cast<unsigned char>(word[0])) != 0) {
        slots = slot_count(word);
      } else {
        throw InvalidArgument("expected HOST, HOST:N or HOST slots=N");
      }
    }
    if (!slots && !limit && entry.find('=') != none) throw InvalidArgument("expected HOST, HOST:N or HOST slots=N");
    if (limit && slots > limit) throw InvalidArgument("slots exceeds max_slots");
    expand(name, {.name = {}, .slots = slots.value_or(limit.value_or(1)), .max_slots = limit});
    return slots || limit;
  }

  std::vector<ListedHost> hosts;

 private:
  void expand(const std::string& pattern, const ListedHost& counts) {
    if (std::ranges::count(pattern, '[') > 8) throw InvalidArgument("it has too many ranges");
    const auto open = pattern.find('[');
    const auto close = pattern.find(']', open);
    if (close == none) return add(pattern, counts);
    for (const std::string_view range : split(std::string_view(pattern).substr(open + 1, close - open - 1), ',')) {
      const std::string_view low = range.substr(0, range.find('-'));
      const auto first = parse_integer<std::uint32_t>(low);
      const auto last = parse_integer<std::uint32_t>(range.substr(range.find('-') + 1));
      if (!first || !last || *first > *last) throw InvalidArgument("a range must read like [01-16,20]");
      for (std::uint64_t number = *first; number <= *last; ++number) {
        expand(fmt::format("{}{:0{}}{}", pattern.substr(0, open), number, low.size(), pattern.substr(close + 1)),
               counts);
      }
    }
  }

  void add(const std::string& name, const ListedHost& counts) {
    // Names are put on command lines, so rejects any that could be read as an option or as shell syntax.
    const auto fits = [](unsigned char letter) {
      return std::isalnum(letter) != 0 || std::string_view("._-:%@").find(static_cast<char>(letter)) != none;
    };
    if (name.empty() || name.size() > 255 || name.starts_with('-') || !std::ranges::all_of(name, fits)) {
      throw InvalidArgument("that is not a host's name, which has only letters, digits, '.', '-' and '_'");
    }
    if ((slots_ += counts.slots) > max_total_slots)
      throw InvalidArgument(fmt::format("there are more than {} slots", max_total_slots));
    const auto [place, is_new] = places_.emplace(lower_case(name), hosts.size());
    if (is_new) hosts.push_back({name, 0, entries_, 0});
    ListedHost& host = hosts[place->second];
    host.slots += counts.slots;
    if (host.max_slots && counts.max_slots) {
      host.max_slots = static_cast<int>(
          std::min<std::size_t>(std::size_t{0} + *host.max_slots + *counts.max_slots, max_total_slots));
    } else {
      host.max_slots.reset();
    }
    ++entries_;
  }

  std::map<std::string, std::size_t> places_;
  std::size_t slots_ = 0;
  int entries_ = 0;
};

}  // namespace

std::vector<ListedHost> parse_hosts(std::string_view text, std::string_view source) {
  if (text.find('\0') != none) throw InvalidArgument(fmt::format("{} is not UTF-8 text", source));
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  const char newline = text.find('\n') == none ? '\r' : '\n';
  HostList list;
  std::istringstream lines{std::string(text)};
  int number = 1;
  for (std::string line; std::getline(lines, line, newline); ++number) {
    line.erase(std::min(line.find('#'), line.find_last_not_of('\r') + 1));
    bool counted = true;
    for (const std::string_view entry : entries_in(line)) {
      try {
        counted = list.add_entry(entry, !counted);
      } catch (const InvalidArgument& error) {
        const std::string place = text.find(newline) == none ? "" : fmt::format(", line {}", number);
        throw InvalidArgument(fmt::format("{}{}: \"{}\": {}", source, place, printable(clip(entry, 80)), error.what()));
      }
    }
  }
  if (list.hosts.empty()) throw InvalidArgument(fmt::format("{} names no host", source));
  return std::move(list.hosts);
}

std::vector<ListedHost> read_hosts(const std::string& path) {
  std::ifstream file(path);
  std::string text;
  for (char letter = 0; file.get(letter); text += letter) {
    if (text.size() == max_file_bytes) throw InvalidArgument(fmt::format("{} is too long for a host file", path));
  }
  if (!file.eof()) {
    throw InvalidArgument(
        fmt::format("cannot read the host file {}: {}", path, std::generic_category().message(errno)));
  }
  return parse_hosts(text, path);
}

std::pair<std::string, std::optional<std::string>> split_port(std::string text) {
  std::optional<std::string> port;
  // An IPv6 address has several colons, so a port is recognised after one only if the address is in brackets.
  if (const auto colon = text.rfind(':'); colon != none && (colon == text.find(':') || text[colon - 1] == ']')) {
    port = text.substr(colon + 1);
    text.resize(colon);
  }
  const bool bracketed = text.starts_with('[') && text.ends_with(']') && text.find(':') != none;
  return {bracketed ? text.substr(1, text.size() - 2) : text, port};
}

bool same_host_name(std::string_view first, std::string_view second) {
  const std::string one = lower_case(first) + '.';
  const std::string other = lower_case(second) + '.';
  return one.starts_with(other) || other.starts_with(one);
}

bool resolves_to_this_host(std::string_view name, bool if_unknown) {
  const std::string own = host_name();
  if (!same_host_name(name, own)) return false;
  if (name.size() <= own.size()) return true;
  std::vector<control::Endpoint> endpoints;
  try {
    endpoints = control::Endpoint::resolve(std::string(name), 0);
  } catch (const InvalidArgument&) {
    return if_unknown;
  }
  return std::ranges::any_of(endpoints, [](const control::Endpoint& endpoint) {
    return names_loopback(endpoint.host()) || is_local_address(endpoint.host());
  });
}

bool names_loopback(std::string_view name) {
  const std::string lower = lower_case(name);
  if (lower.starts_with("127.")) return lower.find_first_not_of("0123456789.") == none;
  return std::ranges::count(std::array{"localhost", "localhost.", "localhost.localdomain", "0.0.0.0", "::1", "[::1]"},
                            lower) > 0;
}

}  // namespace colligo::bootstrap
