#include "mpi/pmi.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <charconv>
#include <colligo/error.hpp>
#include <sstream>

#include "util/settings.hpp"

namespace colligo::plugin {
namespace {

/// -1 if the variable holds no number.
int number_in(const char* variable) {
  const std::string text = settings::read(variable).value_or("");
  int number = -1;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

/// Reads a byte at a time, so that it takes nothing beyond the line.
std::string read_pmi_line(int socket, const Deadline& deadline) {
  constexpr std::size_t longest = 4096;
  constexpr int poll_milliseconds = 100;
  std::string line;
  while (line.size() < longest) {
    char letter = 0;
    const ssize_t count = recv(socket, &letter, 1, MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) break;
    if (count > 0 && letter == '\n') return line;
    if (count > 0) {
      line += letter;
      continue;
    }
    if (deadline.passed()) throw Timeout("the launcher did not answer in time: each of its processes must call init");
    pollfd readable{socket, POLLIN, 0};
    poll(&readable, 1, poll_milliseconds);
  }
  throw Error("the connection to the launcher's PMI has broken");
}

}  // namespace

std::optional<PmiClient> PmiClient::from_environment() {
  const int socket = number_in("PMI_FD");
  const bootstrap::MpiWorld world{number_in("PMI_RANK"), number_in("PMI_SIZE")};
  struct stat status {};
  if (world.rank < 0 || world.size <= world.rank || fstat(socket, &status) != 0 || !S_ISSOCK(status.st_mode)) {
    return std::nullopt;
  }
  return PmiClient(socket, world);
}

PmiClient::Reply PmiClient::ask(const std::string& command, const Deadline& deadline) const {
  const std::string request = fmt::format("cmd={}\n", command);
  if (send(socket_, request.data(), request.size(), MSG_NOSIGNAL) != std::ssize(request)) {
    throw Error("the connection to the launcher's PMI has broken");
  }
  const std::string line = read_pmi_line(socket_, deadline);
  Reply reply{{"rc", "0"}};
  std::istringstream words(line);
  for (std::string word; words >> word;) {
    if (const std::size_t equals = word.find('='); equals != std::string::npos) {
      reply[word.substr(0, equals)] = word.substr(equals + 1);
    }
  }
  if (reply["rc"] != "0") throw Error(fmt::format("the launcher's PMI answered {:?}", line));
  return reply;
}

std::string PmiClient::broadcast(const std::string& text, const Deadline& deadline) {
  if (space_.empty()) {
    ask("init pmi_version=1 pmi_subversion=1", deadline);
    space_ = ask("get_my_kvsname", deadline)["kvsname"];
  }
  // Values must be short, so the text goes in pieces. Each begins with "+" if another follows, and otherwise with ".".
  constexpr std::size_t piece = 200;
  const auto key = [&, round = ++broadcasts_](std::size_t at) {
    return fmt::format("kvsname={} key=colligo-{}-{}", space_, round, at);
  };
  for (std::size_t at = 0; world_.rank == 0 && at <= text.size(); at += piece) {
    ask(fmt::format("put {} value={}{}", key(at), at + piece <= text.size() ? '+' : '.', text.substr(at, piece)),
        deadline);
  }
  ask("barrier_in", deadline);
  std::string whole;
  for (std::string value = "+"; value.front() == '+'; whole += value.substr(1)) {
    value = ask("get " + key(whole.size()), deadline)["value"];
    if (value.empty()) throw Error("the launcher's PMI has lost rank 0's address");
  }
  return whole;
}

void PmiClient::finalize() try {
  if (!space_.empty()) ask("finalize", Deadline(std::chrono::seconds(10)));
} catch (const Error&) {
  // The launcher is gone, and with it whoever would care.
}

}  // namespace colligo::plugin
