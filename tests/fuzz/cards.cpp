// A rendezvous in a store that holds anything at all in place of the other ranks' peer records.
#include "comm/rendezvous.hpp"
#include "fuzz.hpp"

namespace colligo::fuzz {
namespace {

/// This process is the second to come, and another has closed the round.
class RiggedStore final : public Store {
 public:
  explicit RiggedStore(std::string_view others) : others_(others) {}

  void set(const std::string& key, const std::string& value, Duration /*timeout*/) override {
    if (key.find("/card/") != std::string::npos) own_ = value;
  }
  std::string get(const std::string& key, Duration /*timeout*/) override {
    return key.ends_with("/cards") ? own_ + others_ : others_;
  }
  std::int64_t add(const std::string& /*key*/, std::int64_t amount, Duration /*timeout*/) override {
    return 2 * amount;
  }
  bool wait(const std::string& /*key*/, Duration /*timeout*/) override { return true; }

 private:
  std::string own_;
  std::string others_;
};

}  // namespace

void check(std::string_view input) {
  const unsigned choice = take_byte(input);
  const int size = static_cast<int>(1 + choice % 3);
  const comm::PeerRecord mine{
      .version = "1", .size = size, .machine = "m", .user = "u", .nonce = "n", .peer_info = {"host", 1, "door"}};
  RiggedStore store((choice / 3 % 2 == 0 ? "1 " : "") + std::string(input));
  const std::vector<comm::PeerRecord> records = comm::rendezvous(store, mine, {.timeout = std::chrono::hours(1)});
  require(std::ssize(records) == size, "a rendezvous gives one record for each rank");
  for (int rank = 0; rank < size; ++rank)
    require(records[rank].rank == rank, "records are in the order of their ranks");
}

}  // namespace colligo::fuzz
