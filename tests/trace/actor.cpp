// Usage: actor SCRIPT... Rank r acts out the r-th script, or the last; with NAME set, the group has that name.
// A script is steps with spaces between, and a step is a word with numbers after colons:
//   sum:COUNT[:TIMES]  barrier  send:TO[:TAG]  recv:FROM[:TAG]  post:FROM[:TAG] (a recv that nobody waits for)
//   any:FROM           (a recv with any tag)
//   sub:RANK:RANK...   world    init           (each goes on in that group)    back (in the one before)    kill
//   gate               prints "RANK PID", and waits until there is a file named "go"
#include <unistd.h>

#include <colligo/colligo.hpp>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <list>
#include <sstream>
#include <thread>

namespace {

void sum(const colligo::Group& group, int count) {
  std::vector<int> values(count, group.rank() + 1);
  group.all_reduce(values);
  if (values != std::vector(count, group.size() * (group.size() + 1) / 2)) throw std::runtime_error("wrong sum");
}

}  // namespace

int main(int argc, char** argv) try {
  const char* name = std::getenv("NAME");
  const colligo::Options options{.name = name != nullptr ? name : "world"};
  std::vector<int> message(3);
  std::list<std::vector<int>> posted;
  std::vector<colligo::Group> groups{colligo::init(options)};
  const colligo::Group world = groups.front();
  std::istringstream script(argv[std::min(world.rank() + 1, argc - 1)]);
  for (std::string step; script >> step;) {
    std::istringstream parts(step);
    std::string word;
    std::getline(parts, word, ':');
    std::vector<int> numbers;
    for (std::string number; std::getline(parts, number, ':');) numbers.push_back(std::stoi(number));
    const auto second = [&](int otherwise) { return numbers.size() > 1 ? numbers[1] : otherwise; };

    const colligo::Group group = groups.back();
    if (word == "sum") {
      for (int time = 0; time < second(1); ++time) sum(group, numbers.at(0));
    }
    if (word == "barrier") group.barrier();
    if (word == "send") group.send(message, numbers.at(0), {.tag = second(0)});
    if (word == "recv") group.recv(message, numbers.at(0), {.tag = second(0)});
    if (word == "any") group.recv(message, numbers.at(0), {.tag = colligo::any_tag});
    if (word == "post") group.recv_async(posted.emplace_back(3), numbers.at(0), {.tag = second(0)});
    if (word == "sub") groups.push_back(world.subgroup(numbers));
    if (word == "world") groups.push_back(world);
    if (word == "back") groups.pop_back();
    if (word == "init") groups.push_back(colligo::init(options));
    if (word == "kill") std::raise(SIGKILL);
    if (word == "gate") {
      std::cout << std::to_string(world.rank()) + " " + std::to_string(getpid()) + "\n" << std::flush;
      while (!std::filesystem::exists("go")) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
