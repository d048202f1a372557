// The adapter's use of streams, events and the allocator, on two ranks with a simulated GPU each.
//
// usage: stream_order ROUTE LANGUAGE
// With the language "python" the adapter behaves as it does under that interpreter, which extends `synchronize`.
#include <dlfcn.h>

#include <c10/core/StreamGuard.h>

#include <colligo/torch.hpp>
#include <future>
#include <iostream>
#include <thread>

#include "../../../bindings/torch/synchronize.hpp"
#include "simulated_cuda.hpp"

namespace {

using namespace std::chrono_literals;
using Tensors = std::vector<at::Tensor>;
using Handle = c10::intrusive_ptr<c10d::Work>;

constexpr int length = 5000;

std::string failure_of(const std::function<void()>& step) {
  try {
    step();
    return "nothing";
  } catch (const c10::DistBackendError& error) {
    return error.msg();
  }
}

struct Rank {
  c10d::Backend& backend;
  const SimulatedCuda& gpu;
  bool vendor;
  bool in_python;
  int rank = backend.getRank();

  c10::Stream new_stream() const { return gpu.getNewStream(gpu.device(), 0); }

  /// Torch's `synchronize`. It waits for every stream, which here means those that the adapter has taken.
  void synchronize() const {
    const auto of_device = [this] { gpu.finish_pooled_streams(); };
    in_python ? colligo::adapter::synchronize(gpu.device().index(), of_device) : of_device();
  }

  /// Element i becomes i + `offset`, but only once `go` is set and some more time has passed.
  Tensors late(int offset, const std::shared_future<void>& go = {}) const {
    const at::Tensor tensor = gpu.empty(length);
    gpu.launch(tensor, [=](float* elements) {
      if (go.valid()) go.wait();
      std::this_thread::sleep_for(50ms);
      for (int i = 0; i < length; ++i) elements[i] = static_cast<float>(i + offset);
    });
    return {tensor};
  }

  /// Whether a kernel on the current stream finds `slope * i + offset`.
  std::future<bool> finds(const at::Tensor& tensor, int slope, int offset) const {
    const auto verdict = std::make_shared<std::promise<bool>>();
    gpu.launch(tensor, [=](const float* elements) {
      bool right = true;
      for (int i = 0; i < length; ++i) right = right && elements[i] == static_cast<float>(slope * i + offset);
      verdict->set_value(right);
    });
    return verdict->get_future();
  }

  /// Produces on one stream and consumes on another, with only `join` between them.
  void all_reduce(const char* way, const std::function<void(const Handle&, const std::function<void()>&)>& join) const {
    std::promise<void> go;
    c10::StreamGuard guard(new_stream());
    Tensors tensors = late(10 * rank, go.get_future());
    const Handle work = backend.allreduce(tensors);
    TORCH_CHECK(!work->isCompleted(), way);
    go.set_value();
    guard.reset_stream(new_stream());
    std::future<bool> right;
    join(work, [&] { right = finds(tensors[0], 2, 10); });
    TORCH_CHECK(right.get(), "the consumer did not follow the call after ", way);
  }

  void ways_of_waiting() const {
    all_reduce("wait", [](auto& work, auto& consume) { work->wait(), consume(); });
    all_reduce("a future", [](auto& work, auto& consume) { work->getFuture()->waitAndThrow(), consume(); });
    all_reduce("a callback", [](auto& work, auto& consume) {
      const auto callback = [&](c10::ivalue::Future&) { return consume(), c10::IValue(); };
      work->getFuture()->then(callback, c10::NoneType::get())->waitAndThrow();
    });
    all_reduce("polling", [](auto& work, auto& consume) {
      while (!work->isCompleted()) std::this_thread::sleep_for(1ms);
      consume();
    });
    all_reduce("a timed wait", [](auto& work, auto& consume) {
      TORCH_CHECK(work->wait(120s) && work->isCompleted());
      consume();
    });
    if (vendor || in_python) all_reduce("synchronize", [this](auto&, auto& consume) { synchronize(), consume(); });
    all_reduce("a barrier", [this](auto&, auto& consume) { backend.barrier()->wait(), consume(); });
  }

  void blocking_calls_and_messages() const {
    c10d::AllreduceOptions blocking;
    blocking.asyncOp = false;
    Tensors tensors = late(10 * rank);
    backend.allreduce(tensors, blocking);
    TORCH_CHECK(finds(tensors[0], 2, 10).get(), "a blocking call");

    tensors = late(7 + rank);
    (rank == 0 ? backend.send(tensors, 1, 0) : backend.recv(tensors, 0, 0))->wait();
    TORCH_CHECK(finds(tensors[0], 1, 7).get(), "a message");

    // A blocking call is on the caller's stream, and still comes after the group's earlier calls.
    c10::StreamGuard guard(new_stream());
    tensors = late(10 * rank);
    const Handle earlier = backend.allreduce(tensors);
    guard.reset_stream(new_stream());
    backend.allreduce(tensors, blocking);
    backend.barrier()->wait();
    guard.reset_stream(new_stream());
    TORCH_CHECK(finds(tensors[0], 4, 20).get(), "a blocking call between an asynchronous one and a barrier");
  }

  void synchronize_covers_messages() const {
    Tensors tensors = late(7 + rank);
    const Handle work = rank == 0 ? backend.send(tensors, 1, 0) : backend.recv(tensors, 0, 0);
    synchronize();
    TORCH_CHECK(finds(tensors[0], 1, 7).get(), "a message after synchronize");
  }

  /// Rank 0's callback is slow in one group and rank 1's in the other, so each would launch in another order.
  void groups_launch_in_program_order(c10d::Backend& other) const {
    const std::array groups{&backend, &other};
    std::array<Tensors, 6> tensors;
    std::ranges::generate(tensors, [this] { return late(10 * rank); });
    if (rank == 1) std::this_thread::sleep_for(100ms);  // Rank 0 makes all its calls before any is launched.
    std::vector<c10::intrusive_ptr<c10::ivalue::Future>> futures;
    for (int i = 0; i < 2; ++i) {
      const auto callback = [&, i](c10::ivalue::Future&) {
        if (i == rank) std::this_thread::sleep_for(200ms);
        groups[i]->allreduce(tensors[2 + i])->wait();
        return c10::IValue();
      };
      futures.push_back(groups[i]->allreduce(tensors[i])->getFuture()->then(callback, c10::NoneType::get()));
    }
    // A callback that is attached after a later call was made may wait for that call.
    const Handle first = backend.allreduce(tensors[4]);
    const auto later = other.allreduce(tensors[5])->getFuture();
    const auto wait_for_later = [&](c10::ivalue::Future&) { return later->wait(), c10::IValue(); };
    futures.push_back(first->getFuture()->then(wait_for_later, c10::NoneType::get()));
    for (const auto& future : futures) future->waitAndThrow();
    synchronize();
    for (const Tensors& each : tensors) TORCH_CHECK(finds(each[0], 2, 10).get(), "calls in two groups");
  }

  void synchronize_raises_a_failure_that_nobody_waited_for(c10d::Backend& other) const {
    Tensors tensors{gpu.empty(length + rank)};
    other.allreduce(tensors);
    const std::string failure = failure_of([this] { synchronize(); });
    TORCH_CHECK(failure.find("ranks disagree") != std::string::npos, "synchronize reported: ", failure);
    synchronize();
  }

  void memory_is_held_back_only_if_nobody_waited() const {
    backend.barrier()->wait();
    Tensors tensors = late(0);
    const int before = gpu.held_back;
    backend.allreduce(tensors)->wait();
    backend.barrier()->wait();
    TORCH_CHECK(gpu.held_back == before, "a call that was waited for still held memory back");
    backend.allreduce(tensors);
    while (gpu.held_back == before) std::this_thread::sleep_for(1ms);
  }

  /// On the vendor's route, where the host's part is over before the device's.
  void a_call_that_is_aborted_on_the_device_fails() const {
    std::promise<void> go;
    Tensors tensors = rank == 1 ? late(0, go.get_future()) : late(0);
    const Handle work = backend.allreduce(tensors);
    if (rank == 0) work->wait(), backend.abort();
    while (backend.getError() == c10d::ErrorType::SUCCESS) std::this_thread::sleep_for(1ms);
    go.set_value();
    const std::string failure = failure_of([&] { work->wait(120s); });
    TORCH_CHECK(failure.find("aborted") != std::string::npos, "an aborted call reported: ", failure);
    TORCH_CHECK(work->isCompleted() && !work->isSuccess() && work->exception());
  }

  void capture() const {
    const c10::StreamGuard guard(new_stream());
    void* const stream = gpu.handle(guard.current_stream());
    Tensors tensors = late(10 * rank);
    void* graph = nullptr;
    gpu.call(cuStreamBeginCapture_v2, stream, 0);
    const std::string refusal = failure_of([&] { backend.allreduce(tensors)->wait(); });
    gpu.call(cuStreamEndCapture, stream, &graph);
    TORCH_CHECK(refusal.find(vendor ? "nothing" : "graph capture") != std::string::npos, refusal);
    TORCH_CHECK(finds(tensors[0], 1, 10 * rank).get(), "the capture ran the call");
    for (int times = 1; vendor && times <= 4; times *= 2) {
      gpu.call(cuGraphLaunch, graph, stream);
      TORCH_CHECK(finds(tensors[0], 2 * times, 10 * times).get(), "a replay");
    }
  }
};

template <class Stream>
constexpr bool tells_capture = requires(Stream stream) {
  stream.is_capturing();
};

}  // namespace

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 3, "name a route and a language");
  const bool in_python = argv[2] == std::string("python");
  colligo::adapter::interpreter.extends_synchronize = in_python;
  const colligo::Backend route = colligo::backend_named(argv[1]);
  const auto backend = colligo::TorchBackend::create({.backend = route});
  const auto other = colligo::TorchBackend::create({.backend = route});
  // The adapter takes what older torch lacks from this library, which a real device would have loaded.
  if (!tells_capture<c10::Stream>) dlopen("libc10_cuda.so", RTLD_LAZY);
  static const SimulatedCuda gpu(backend->getRank());
  gpu.setDevice(gpu.device());
  const Rank rank{*backend, gpu, route == colligo::Backend::nccl, in_python};
  rank.blocking_calls_and_messages();
  rank.ways_of_waiting();
  rank.memory_is_held_back_only_if_nobody_waited();
  if (rank.vendor) rank.groups_launch_in_program_order(*other);
  if (in_python) rank.synchronize_covers_messages();
  if (in_python) rank.synchronize_raises_a_failure_that_nobody_waited_for(*other);
  // That library asks the real CUDA runtime about capture, which does not take the simulated driver.
  if (tells_capture<c10::Stream>) rank.capture();
  backend->barrier()->wait();
  if (rank.vendor) rank.a_call_that_is_aborted_on_the_device_fails();
  TORCH_CHECK(simulated_contexts() == 1U << rank.rank, "a context was opened on another rank's device");
  std::cout << "in order\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
