// What the ranks on other hosts may send during a collective: the signature exchange, and each network algorithm.
#include "coll/hier/hierarchy.hpp"
#include "fuzz.hpp"
#include "kernels/targets.hpp"
#include "util/shape.hpp"

// Stand-ins for the vector kernels, which are slow to compile. They touch the same bytes.
namespace colligo::kernels {

void reduce(Dtype dtype, const Reduction&, const Operands& operands) {
  fuzz::require(operands.bytes % size_of(dtype) == 0, "a reduction gets whole elements");
  for (std::size_t at = 0; at < operands.bytes; ++at) {
    unsigned sum = 0;
    for (const std::byte* source : operands.sources) sum += static_cast<unsigned>(source[at]);
    operands.out[at] = static_cast<std::byte>(sum);
  }
}

void convert(Dtype, Kernel Conversions::*direction, const Operands& operands) {
  const std::byte* const source = operands.sources[0];
  for (std::size_t at = 0; at < operands.bytes; ++at) {
    if (direction == &Conversions::widen) {
      operands.out[2 * at] = operands.out[2 * at + 1] = source[at];
    } else {
      operands.out[at] = source[2 * at] | source[2 * at + 1];
    }
  }
}

}  // namespace colligo::kernels

// The rank is alone on its host, so it never uses shared memory.
namespace colligo {
void coll::Collectives::run(const Call&) { std::abort(); }
void coll::ShmPrimitives::await() { std::abort(); }
std::exception_ptr fault::CommState::error() const { std::abort(); }
}  // namespace colligo

namespace colligo::fuzz {
namespace {

/// Completes every request at once. A message from a peer starts out plausible, and the input then alters it.
class Peers final : public transport::Transport {
 public:
  /// `stale` overwrites the start of a buffer, before its message does.
  Peers(std::string_view input, coll::Signature signature, std::size_t longest, std::byte stale)
      : input_(input), head_{signature.digest, -signature.count_checksum, longest, 0}, stale_(stale) {}

  std::string address() override { return {}; }
  void connect(const std::vector<std::string>&, int) override {}
  int probe() override { return -1; }
  bool progress() override { return false; }
  int arm() override { return unsettled; }

  void send(int, ConstBytes message, transport::Request& request) override {
    sent_.assign(reinterpret_cast<const char*>(message.data()), message.size());
    request.state = transport::Request::State::done;
  }

  void recv(int, Bytes buffer, transport::Request& request) override {
    const bool opens = buffer.size() >= coll::SignatureExchange::capacity;
    const unsigned choice = take_byte(input_);
    std::string message;
    if (choice % 4 == 0) message.resize(opens ? std::max(sent_.size(), sizeof head_) : buffer.size());
    if (choice % 4 == 1) message = sent_;
    if (choice % 4 == 2) message.resize(take_byte(input_));
    if (choice % 4 == 3) message.resize(buffer.size() - std::min<std::size_t>(take_byte(input_), buffer.size()));
    if (opens) {
      std::memcpy(message.data(), head_.data(), std::min(sizeof head_, message.size()));
      head_[1] = 0;  // One peer's count checksum cancels this rank's.
    }
    for (unsigned changes = choice / 4 % 8; changes > 0 && !message.empty(); --changes) {
      const std::size_t at = take_byte(input_) % message.size();
      message[at] = static_cast<char>(take_byte(input_));
    }
    message.resize(std::min(message.size(), buffer.size()));
    std::memset(buffer.data(), static_cast<int>(stale_), std::min<std::size_t>(buffer.size(), 4096));
    put(buffer.data(), std::as_bytes(std::span(message)));
    request = {transport::Request::State::done, message.size(), {}};
  }

 private:
  std::string_view input_;
  std::array<std::uint64_t, 4> head_;
  std::byte stale_;
  std::string sent_;
};

/// Returns the output of the call that `input` picks, unless the ranks disagree.
std::optional<std::vector<std::byte>> run(std::string_view input, std::byte stale) {
  constexpr std::array kinds{Kind::barrier,    Kind::broadcast, Kind::reduce,         Kind::all_reduce, Kind::gather,
                             Kind::all_gather, Kind::scatter,   Kind::reduce_scatter, Kind::all_to_all};
  Call call{.kind = kinds[take_byte(input) % kinds.size()]};
  const int ranks = 2 + static_cast<int>(take_byte(input) % 6);
  const int rank = static_cast<int>(take_byte(input)) % ranks;
  call.root = static_cast<int>(take_byte(input)) % ranks;
  const unsigned choice = take_byte(input);
  const Dtype dtype = choice % 2 == 0 ? Dtype::float32 : Dtype::float16;
  const std::size_t count = std::array{0, 1, 2, 3, 9, 17, 50, 200}[choice / 2 % 8];

  // Each buffer is a block of its own, so that the sanitizer sees any access beyond it.
  const auto bytes_for = [&](Side side) {
    return count * size_of(dtype) * (side == Side::blocks ? ranks : side == Side::single ? 1 : 0);
  };
  const bool holds_data = call.kind == Kind::broadcast && rank == call.root;
  const std::vector<std::byte> in(bytes_for(shape_of(call, rank).input), std::byte{1});
  std::vector<std::byte> out(bytes_for(shape_of(call, rank).output), holds_data ? std::byte{1} : stale);
  call.input = ConstBuffer(in.data(), in.size() / size_of(dtype), dtype);
  call.output = Buffer(out.data(), out.size() / size_of(dtype), dtype);

  shm::Tuning tuning = shm::Tuning::choose(1, {});
  tuning.longest_carried = 32;
  tuning.longest_joined = 128;
  tuning.longest_hopping = 16;
  tuning.rail_chunk = 128;
  std::vector<std::vector<int>> hosts(ranks);
  for (int host = 0; host < ranks; ++host) hosts[host] = {host};
  coll::NetPrimitives net(
      std::make_unique<Peers>(input, coll::sign(call, rank, ranks), longest_block(call, rank, ranks), stale), {});
  try {
    coll::Hierarchy({hosts, rank}, net, nullptr, tuning).run(call);
  } catch (const coll::Disagreement&) {
    return std::nullopt;
  }
  return out;
}

}  // namespace

void check(std::string_view input) {
  require(run(input, std::byte{0x22}) == run(input, std::byte{0xcc}), "a result holds only what some rank has sent");
}

}  // namespace colligo::fuzz
