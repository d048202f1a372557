// Queues many calls of each kind on a new backend, and only then looks at their results. usage: queued_calls COUNT
#include <colligo/torch.hpp>
#include <functional>
#include <iostream>
#include <string>
#include <vector>

namespace {

using Tensors = std::vector<at::Tensor>;
using Lists = std::vector<Tensors>;
using Handle = c10::intrusive_ptr<c10d::Work>;
using Values = std::vector<std::vector<float>>;

/// A call in flight, and what its result must be.
struct Queued {
  Handle work;
  Values expected;
  int source = -1;
};

/// Makes the call with number `call`. Every call, rank, block and element has a value of its own.
struct Maker {
  c10d::Backend& backend;
  int call;
  int rank = backend.getRank();
  int size = backend.getSize();
  int root = call % size;

  std::vector<float> of(int owner, int block = 0) const {
    const auto first = static_cast<float>(100 * call + 20 * owner + 2 * block);
    return {first, first + 1};
  }

  std::vector<float> sum(int block = 0) const {
    std::vector<float> total(2);
    for (int owner = 0; owner < size; ++owner) {
      for (const int i : {0, 1}) total[i] += of(owner, block)[i];
    }
    return total;
  }

  Values for_each_rank(const std::function<std::vector<float>(int)>& block) const {
    Values blocks;
    for (int other = 0; other < size; ++other) blocks.push_back(block(other));
    return blocks;
  }

  Values everyones() const {
    return for_each_rank([this](int owner) { return of(owner); });
  }

  Values my_blocks() const {
    return for_each_rank([this](int block) { return of(rank, block); });
  }

  static Values joined(const Values& blocks) {
    std::vector<float> whole;
    for (const auto& block : blocks) whole.insert(whole.end(), block.begin(), block.end());
    return {whole};
  }

  static Tensors tensors(const Values& blocks) {
    Tensors list;
    for (const auto& block : blocks) list.push_back(at::tensor(block));
    return list;
  }

  static Tensors blanks(const Values& blocks) {
    Tensors list;
    for (const auto& block : blocks) list.push_back(at::full({std::ssize(block)}, -1.0F));
    return list;
  }

  Queued allreduce() const {
    Tensors data = tensors({of(rank)});
    return {backend.allreduce(data), {sum()}};
  }

  Queued broadcast() const {
    Tensors data = tensors({of(rank)});
    return {backend.broadcast(data, rooted<c10d::BroadcastOptions>()), {of(root)}};
  }

  Queued reduce() const {
    Tensors data = tensors({of(rank)});
    return {backend.reduce(data, rooted<c10d::ReduceOptions>()), {rank == root ? sum() : of(rank)}};
  }

  Queued allgather() const {
    Lists outputs{blanks(everyones())};
    Tensors input = tensors({of(rank)});
    return {backend.allgather(outputs, input), everyones()};
  }

  Queued allgather_base() const {
    Tensors output = blanks(joined(everyones()));
    Tensors input = tensors({of(rank)});
    return {backend._allgather_base(output[0], input[0]), joined(everyones())};
  }

  Queued reduce_scatter() const {
    Tensors output = blanks({sum()});
    Lists inputs{tensors(my_blocks())};
    return {backend.reduce_scatter(output, inputs), {sum(rank)}};
  }

  Queued reduce_scatter_base() const {
    Tensors output = blanks({sum()});
    Tensors input = tensors(joined(my_blocks()));
    return {backend._reduce_scatter_base(output[0], input[0]), {sum(rank)}};
  }

  Queued gather() const {
    Lists outputs = rank == root ? Lists{blanks(everyones())} : Lists{};
    Tensors input = tensors({of(rank)});
    return {backend.gather(outputs, input, rooted<c10d::GatherOptions>()), rank == root ? everyones() : Values{}};
  }

  Queued scatter() const {
    Tensors output = blanks({sum()});
    Lists inputs = rank == root ? Lists{tensors(my_blocks())} : Lists{};
    return {backend.scatter(output, inputs, rooted<c10d::ScatterOptions>()), {of(root, rank)}};
  }

  Queued send_and_recv() const { return message(false); }
  Queued send_and_recv_any_source() const { return message(true); }

  /// The last rank sends to rank 0; those between have nothing to do.
  Queued message(bool any_source) const {
    const int sender = size - 1;
    Tensors data = tensors({of(rank)});
    if (rank == sender) return {backend.send(data, 0, call % 3), {}};
    if (rank != 0) return {};
    return {any_source ? backend.recvAnysource(data, call % 3) : backend.recv(data, sender, call % 3),
            {of(sender)},
            sender};
  }

  template <class Options>
  Options rooted() const {
    Options options;
    options.rootRank = root;
    return options;
  }
};

void check(const Queued& queued, const c10::intrusive_ptr<c10::ivalue::Future>& future) {
  if (future) {
    future->waitAndThrow();
  } else {
    TORCH_CHECK(queued.work->wait() && queued.work->isCompleted() && queued.work->isSuccess());
  }
  Values values;
  for (const at::Tensor& tensor : future ? future->value().toTensorVector() : queued.work->result()) {
    values.emplace_back(tensor.data_ptr<float>(), tensor.data_ptr<float>() + tensor.numel());
  }
  TORCH_CHECK(values == queued.expected, "wrong result");
  TORCH_CHECK(queued.source < 0 || queued.work->sourceRank() == queued.source, "wrong source");
}

void exercise(const char* name, Queued (Maker::*make)() const, int count, bool through_futures) {
  const auto backend = colligo::TorchBackend::create();
  TORCH_CHECK(backend->getBackendName() == "colligo");
  std::vector<Queued> calls;
  std::vector<c10::intrusive_ptr<c10::ivalue::Future>> futures;
  for (int call = 0; call < count; ++call) {
    Queued queued = (Maker{*backend, call}.*make)();
    if (!queued.work) continue;
    futures.push_back(through_futures ? queued.work->getFuture() : nullptr);
    calls.push_back(std::move(queued));
  }
  for (std::size_t call = 0; call < calls.size(); ++call) check(calls[call], futures[call]);
  if (backend->getRank() == 0)
    std::cout << calls.size() << ' ' << name << (through_futures ? " by future\n" : " by wait\n");
}

}  // namespace

int main(int argc, char** argv) try {
  const int count = argc == 2 ? std::stoi(argv[1]) : 1;
  for (const bool through_futures : {false, true}) {
    exercise("allreduce", &Maker::allreduce, count, through_futures);
    exercise("broadcast", &Maker::broadcast, count, through_futures);
    exercise("reduce", &Maker::reduce, count, through_futures);
    exercise("allgather", &Maker::allgather, count, through_futures);
    exercise("_allgather_base", &Maker::allgather_base, count, through_futures);
    exercise("reduce_scatter", &Maker::reduce_scatter, count, through_futures);
    exercise("_reduce_scatter_base", &Maker::reduce_scatter_base, count, through_futures);
    exercise("gather", &Maker::gather, count, through_futures);
    exercise("scatter", &Maker::scatter, count, through_futures);
    exercise("recv", &Maker::send_and_recv, count, through_futures);
    exercise("recvAnysource", &Maker::send_and_recv_any_source, count, through_futures);
  }

  // A backend that is still busy when the program ends.
  static const auto last = colligo::TorchBackend::create();
  for (int call = 0; call < count; ++call) Maker{*last, call}.allreduce();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
