// A list has two kinds of line. A full line holds a whole record. Every release starts it with version, rank and size,
// so that any two releases can report a version mismatch. A short line starts with "+", and holds only the fields in
// which processes of one host differ; the others are those of the line before.
#include "comm/peer_record.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <colligo/error.hpp>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <sstream>
#include <tuple>

#include "util/printable.hpp"
#include "util/process.hpp"

namespace colligo::comm {
namespace {

constexpr char short_line_mark = '+';

/// The fields that a short line leaves out.
auto host_fields(const PeerRecord& record) {
  return std::tie(record.machine, record.user, record.version, record.size, record.addresses, record.peer_info.host,
                  record.group, record.program, record.encrypt);
}

std::string write_process_fields(const PeerRecord& record) {
  return fmt::format("{} {} {} {:d} {}", record.nonce, record.peer_info.fd_exchange, record.peer_info.pid,
                     record.survivor, record.port);
}

void read_process_fields(std::istream& words, PeerRecord& record) {
  words >> record.nonce >> record.peer_info.fd_exchange >> record.peer_info.pid >> record.survivor >> record.port;
}

void check_place(const std::istream& words, const PeerRecord& record) {
  if (words && record.rank >= 0 && record.rank < record.size) return;
  throw Error("colligo: init: the store holds something else under Colligo's keys");
}

PeerRecord read_full_line(std::istream& words) {
  PeerRecord record;
  check_place(words >> record.version >> record.rank >> record.size, record);
  read_process_fields(words >> record.machine >> record.user, record);
  std::string addresses;
  std::getline(words.ignore(2), addresses, ']');
  words >> std::quoted(record.peer_info.host) >> std::quoted(record.group) >> std::quoted(record.program) >>
      record.encrypt;
  std::istringstream list(addresses);
  for (std::string address; std::getline(list, address, ',');) record.addresses.push_back(address);
  return record;
}

PeerRecord read_short_line(std::istream& words, PeerRecord record) {
  check_place(words.ignore() >> record.rank, record);
  read_process_fields(words, record);
  return record;
}

/// Removes the first line from `text`, and returns it.
std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

/// This process's user id, inside its user namespace and outside. Containers of different users may agree on the first.
std::string user_identity() {
  const std::uint64_t own = geteuid();
  std::ifstream map("/proc/self/uid_map");
  for (std::uint64_t inner = 0, outer = 0, count = 0; map >> inner >> outer >> count;) {
    if (own >= inner && own - inner < count) return fmt::format("{}/{}", own, outer + own - inner);
  }
  return fmt::format("{0}/{0}", own);
}

}  // namespace

PeerRecord PeerRecord::of_this_process(int rank, int size, const std::string& fd_exchange) {
  // Identify the machine by boot id and network namespace, because host names are unreliable. Exactly the processes
  // that share both can reach each other's abstract sockets.
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network {};
  stat("/proc/self/ns/net", &network);
  return {.version = std::string(colligo::version()),
          .rank = rank,
          .size = size,
          .machine = fmt::format("boot={},net={}", boot, network.st_ino),
          .user = user_identity(),
          .nonce = random_token(),
          .peer_info = {host_name(), getpid(), fd_exchange}};
}

std::string write_record(const PeerRecord& record) {
  std::ostringstream texts;
  texts << std::quoted(printable(record.peer_info.host)) << ' ' << std::quoted(record.group) << ' '
        << std::quoted(record.program) << ' ' << record.encrypt;
  return fmt::format("{} {} {} {} {} {} [{}] {}\n", record.version, record.rank, record.size, record.machine,
                     record.user, write_process_fields(record), fmt::join(record.addresses, ","), texts.str());
}

std::string compact_list(const std::string& list) {
  std::vector<PeerRecord> records = read_list(list);
  // Another release may know no short lines, and may have other fields.
  if (std::ranges::adjacent_find(records, std::not_equal_to(), &PeerRecord::version) != records.end()) return list;
  std::ranges::stable_sort(records, {}, host_fields);
  std::string compacted;
  for (const PeerRecord* before = nullptr; const PeerRecord& record : records) {
    compacted += before != nullptr && host_fields(*before) == host_fields(record)
                     ? fmt::format("{}{} {}\n", short_line_mark, record.rank, write_process_fields(record))
                     : write_record(record);
    before = &record;
  }
  return compacted;
}

std::vector<PeerRecord> read_list(std::string_view list) {
  std::vector<PeerRecord> records;
  while (!list.empty()) {
    const bool is_short = list.front() == short_line_mark && !records.empty();
    std::istringstream words{std::string(take_line(list))};
    records.push_back(is_short ? read_short_line(words, records.back()) : read_full_line(words));
  }
  if (!std::ranges::is_sorted(records, {}, &PeerRecord::rank)) std::ranges::stable_sort(records, {}, &PeerRecord::rank);
  return records;
}

std::vector<PeerRecord> read_host(std::string_view list, const PeerRecord& mine) {
  const std::string host = fmt::format(" {} {} ", mine.machine, mine.user);
  const auto* const found = static_cast<const char*>(memmem(list.data(), list.size(), host.data(), host.size()));
  if (found == nullptr) return {};
  list.remove_prefix(list.rfind('\n', found - list.data()) + 1);
  std::string lines;
  while (!list.empty()) {
    const std::string_view line = take_line(list);
    if (!line.starts_with(short_line_mark) && line.find(host) == std::string_view::npos) break;
    lines.append(line).push_back('\n');
  }
  return read_list(lines);
}

}  // namespace colligo::comm
