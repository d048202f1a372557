// The adapter's use of streams, events and the allocator, on two ranks with a simulated GPU each. usage: stream_order
// ROUTE
#include <dlfcn.h>

#include <c10/core/StreamGuard.h>

#include <colligo/torch.hpp>
#include <future>
#include <iostream>
#include <thread>

#include "simulated_cuda.hpp"

namespace {

using namespace std::chrono_literals;
using Tensors = std::vector<at::Tensor>;
using Handle = c10::intrusive_ptr<c10d::Work>;

constexpr int length = 5000;

struct Rank {
  c10d::Backend& backend;
  const SimulatedCuda& gpu;
  int rank = backend.getRank();

  c10::Stream new_stream() const { return gpu.getNewStream(gpu.getDevice(), 0); }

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
    std::string failure;
    try {
      work->wait(120s);
    } catch (const c10::DistBackendError& error) {
      failure = error.msg();
    }
    TORCH_CHECK(failure.find("aborted") != std::string::npos, "an aborted call reported: ", failure);
    TORCH_CHECK(work->isCompleted() && !work->isSuccess() && work->exception());
  }

  void capture_is_refused() const {
    const c10::StreamGuard guard(new_stream());
    Tensors tensors{gpu.empty(length)};
    void* graph = nullptr;
    std::string refusal;
    gpu.call(cuStreamBeginCapture_v2, gpu.handle(guard.current_stream()), 0);
    try {
      backend.allreduce(tensors);
    } catch (const c10::DistBackendError& error) {
      refusal = error.msg();
    }
    gpu.call(cuStreamEndCapture, gpu.handle(guard.current_stream()), &graph);
    TORCH_CHECK(refusal.find("graph capture") != std::string::npos, refusal);
  }
};

template <class Stream>
constexpr bool tells_capture = requires(Stream stream) {
  stream.is_capturing();
};

}  // namespace

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 2, "name a route");
  const auto backend = colligo::TorchBackend::create({.backend = colligo::backend_named(argv[1])});
  // The adapter takes what older torch lacks from this library, which a real device would have loaded.
  if (!tells_capture<c10::Stream>) dlopen("libc10_cuda.so", RTLD_LAZY);
  static const SimulatedCuda gpu(backend->getRank());
  const Rank rank{*backend, gpu};
  // That library asks the real CUDA runtime about capture, which does not take the simulated driver.
  if (tells_capture<c10::Stream>) rank.capture_is_refused();
  rank.blocking_calls_and_messages();
  rank.ways_of_waiting();
  rank.memory_is_held_back_only_if_nobody_waited();
  backend->barrier()->wait();
  if (argv[1] == std::string("nccl")) rank.a_call_that_is_aborted_on_the_device_fails();
  std::cout << "in order\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
