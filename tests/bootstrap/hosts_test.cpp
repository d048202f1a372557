#include "bootstrap/hosts.hpp"

#include <fmt/core.h>

#include "bootstrap/support.hpp"

namespace colligo::bootstrap {
namespace {

std::string read_back(std::string_view text) {
  std::string hosts;
  for (const auto& [name, slots, entry, max_slots] : parse_hosts(text, "list"))
    hosts += fmt::format("{}*{}@{} ", name, slots, entry);
  return hosts;
}

TEST(Hosts, ReadAlikeHoweverTheyAreTyped) {
  for (const char* text : {"a:2\nb", "a slots=2\r\nb\r\n", "a slots=2\rb\r", "\357\273\277a:2\nb\n", "a 2\nb 1\n",
                           " a:2 , b, ", "a,2\nb,\n", "a, slots=2, max_slots=3\nb", "a,2,b,1", "a max_slots=2\nb",
                           "# mine, all mine\n\n  a\tSlots = 2  max_slots=8 # fast\n \t\nb#slow\n\n"}) {
    EXPECT_EQ(read_back(text), "a*2@0 b*1@1 ") << text;
  }
}

TEST(Hosts, CountRepeatsAndKeepTheirOrder) {
  EXPECT_EQ(read_back("b\nb\na\nB slots=3\nme@c.example\n"), "b*5@0 a*1@2 me@c.example*1@4 ");
}

TEST(Hosts, TakeAddresses) {
  EXPECT_EQ(read_back("10.0.0.1:2,fd00::1,[fd00::2]:3,[fd00::3]"), "10.0.0.1*2@0 fd00::1*1@1 fd00::2*3@2 fd00::3*1@3 ");
}

TEST(Hosts, ExpandSlurmsLists) {
  EXPECT_EQ(read_back("n[08-10,7],login"), "n08*1@0 n09*1@1 n10*1@2 n7*1@3 login*1@4 ");
  EXPECT_EQ(read_back("r[9-10]n[0-1]-ib:2"), "r9n0-ib*2@0 r9n1-ib*2@1 r10n0-ib*2@2 r10n1-ib*2@3 ");
  EXPECT_EQ(parse_hosts("nid[000001-010624]", "list").back().name, "nid010624");
}

TEST(Hosts, NameWhatIsWrong) {
  for (const auto& [text, complaint] :
       std::initializer_list<std::pair<std::string, std::string>>{{"# none\n\n", "list names no host"},
                                                                  {"a\nb c\n", "list, line 2: \"b c\": expected HOST"},
                                                                  {"a slots=0", "above 0"},
                                                                  {"a slots=", "above 0"},
                                                                  {"a:two", "above 0"},
                                                                  {"a:2 slots=3", "expected HOST"},
                                                                  {"a slots=8 max_slots=2", "exceeds max_slots"},
                                                                  {"a max_slots=many", "above 0"},
                                                                  {"a,4.0", "whole number"},
                                                                  {"sep=,\na,4", "line 1"},
                                                                  {"a,b,4", "ambiguous"},
                                                                  {"node01,02", "ambiguous"},
                                                                  {"a\n4\n", "needs a host"},
                                                                  {"host,slots\na,4", "line 1"},
                                                                  {":2", "not a host's name"},
                                                                  {"-v", "not a host's name"},
                                                                  {"a;b", "not a host's name"},
                                                                  {"n[1-", "not a host's name"},
                                                                  {"n[3-1]", "a range"},
                                                                  {"n[]", "a range"},
                                                                  {"n[0-4000000000]:9999", "more than"},
                                                                  {std::string("a\0\n\0", 4), "not UTF-8"}}) {
    expect_error<InvalidArgument>(complaint, [&list = text] { parse_hosts(list, "list"); });
  }
  expect_error<InvalidArgument>("No such file", [] { read_hosts("/no/such/file"); });
  expect_error<InvalidArgument>("directory", [] { read_hosts(testing::TempDir()); });
}

}  // namespace
}  // namespace colligo::bootstrap
