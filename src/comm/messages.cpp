#include "comm/messages.hpp"

#include "comm/waiter.hpp"
#include "util/block_cache.hpp"

namespace colligo::comm {
namespace {

Access access_of(const p2p::Transfer& transfer) {
  return {transfer.lenient ? Buffer() : transfer.buffer, !transfer.sending(), nullptr};
}

/// The request of a blocking call, on its caller's stack.
class BlockingRequest final : public p2p::Request {
 public:
  using Request::Request;

  bool done() const { return done_.load(std::memory_order_acquire); }  // Pairs with the store in `complete`.

  Received result() const {
    raise_if(error);
    return received();
  }

 private:
  Next complete() override {
    done_.store(true, std::memory_order_release);
    return Next::nothing;
  }

  std::atomic<bool> done_ = false;
};

/// The request of an asynchronous call, in one block with the completion that its `Work` refers to. The `Work` may be
/// dropped before the request ends, so whichever of the two lets go last destroys it.
class AsyncRequest final : public p2p::Request {
 public:
  AsyncRequest(p2p::Transfer&& transfer, const std::weak_ptr<Executor>& executor, std::shared_ptr<const void>&& owner)
      : Request(std::move(transfer)), completion(executor, std::move(owner)), claim(access_of(*this)) {
    completion.set_request(*this);
  }

  static void* operator new(std::size_t bytes) { return allocate_block(bytes); }
  static void operator delete(void* block) { free_block(block, sizeof(AsyncRequest)); }

  [[gnu::flatten]] void let_go() {
    if (completion.let_go()) delete this;
  }

  Completion completion;
  BufferClaim claim;

 private:
  [[gnu::flatten]] Next complete() override {
    claim.release();
    if (!error && completion.try_publish_and_let_go(received())) return Next::nothing;
    completion.publish(std::move(error), received());
    return Next::release;
  }

  Interest interest() const override { return completion.interest(); }

  void start_callbacks() override { owner_ = completion.start_callbacks(); }

  void release() override {
    owner_.reset();
    let_go();
  }

  std::shared_ptr<const void> owner_;
};

}  // namespace

std::shared_ptr<Messages> Messages::open(std::shared_ptr<ProgressEngine> engine,
                                         const std::shared_ptr<fault::CommState>& comm_state,
                                         std::shared_ptr<Callbacks> callbacks) {
  std::shared_ptr<Messages> messages(new Messages(std::move(engine), comm_state, std::move(callbacks)));
  messages->self_ = messages;
  messages->engine_->open(messages->context_);
  return messages;
}

/// Aborts the group. On return the engine has let go of every request, such as those on this thread's stack.
void Messages::end_all_requests(std::string_view reason) {
  comm_state().abort(std::string(reason));
  messages_.end_requests(context_);
}

void Messages::refuse_overlap(const p2p::Transfer& transfer) const {
  throw InvalidArgument(comm_state().headline(transfer.subject(comm_state().rank()), BufferClaim::refusal));
}

inline void Messages::check_buffer_is_free(const p2p::Transfer& transfer) const {
  if (BufferClaim::any() && !BufferClaim::is_free(access_of(transfer))) refuse_overlap(transfer);
}

template <class Post, class Done>
void Messages::run_blocking(Post post, Done done) {
  try {
    post();
    if (engine_->spin(comm_state(), done)) return;
    Waiter waiter(*this, std::nullopt);
    engine_->wait(comm_state().spin_policy(), done, [&] { return waiter.time_left(); });
  } catch (...) {
    end_all_requests("interrupted");
    throw;
  }
}

Received Messages::run(p2p::Transfer&& transfer) {
  check_buffer_is_free(transfer);
  if (transfer.sending() && messages_.try_send(context_, transfer, true)) return {};
  BlockingRequest request(std::move(transfer));
  run_blocking([&] { messages_.post(context_, request, true); }, [&] { return request.done(); });
  return request.result();
}

Received Messages::run(p2p::Transfer&& send, p2p::Transfer&& recv) {
  check_buffer_is_free(send);
  check_buffer_is_free(recv);
  std::optional<BlockingRequest> sending;
  BlockingRequest receiving(std::move(recv));
  const auto post = [&] {
    if (!messages_.try_send(context_, send, true)) messages_.post(context_, sending.emplace(std::move(send)), true);
    messages_.post(context_, receiving, true);
  };
  run_blocking(post, [&] { return receiving.done() && (receiving.error || !sending || sending->done()); });
  // If the peer's recv has been refused too, neither send would ever end.
  if (receiving.error) end_all_requests(text_of(receiving.error));
  const Received received = receiving.result();
  if (sending) sending->result();
  return received;
}

std::shared_ptr<Completion> Messages::start(p2p::Transfer&& transfer, std::shared_ptr<const void>&& owner) {
  if (transfer.sending()) {
    check_buffer_is_free(transfer);
    if (messages_.try_send(context_, transfer, false)) return nullptr;
  }
  const bool on_device = transfer.device != nullptr;
  auto* const request = new AsyncRequest(std::move(transfer), self_, std::move(owner));
  if (!request->claim.acquire()) refuse_overlap(*std::unique_ptr<AsyncRequest>(request));
  std::shared_ptr<Completion> completion(
      &request->completion, [request](Completion*) { request->let_go(); }, BlockAllocator<Completion>());
  messages_.post(context_, *request, false);
  if (!completion->done()) on_device ? run_in_background() : engine_->activate_thread();
  return completion;
}

bool Messages::wait_and_run(Completion& completion, std::optional<Deadline> deadline) {
  const auto done = [&] { return completion.done(); };
  if (!deadline && engine_->spin(comm_state(), done)) return true;
  Waiter waiter(*this, deadline, completion);
  return engine_->wait(spin_policy(deadline), done, [&] { return waiter.time_left(); });
}

void Messages::poll() {
  if (messages_.try_progress()) run_in_background();
}

void Messages::cancel(Completion& completion) {
  if (completion.request() == nullptr) return;
  const Cancelled error(comm_state().headline({}, "the message has been cancelled"));
  messages_.cancel(*completion.request(), std::make_exception_ptr(error));
}

void Messages::close(const std::exception_ptr& error) {
  const auto finish = [this](bool receives_only) {
    Waiter waiter(*this, std::nullopt);
    engine_->wait(
        comm_state().spin_policy(), [&] { return !messages_.has_pending(context_, receives_only); },
        [&] { return waiter.poll(), time_left_to_close(); });
  };
  messages_.cancel(context_, error);
  finish(true);
  // Tell peers that this rank receives no more. Otherwise two ranks that shut down would wait for each other's recvs.
  comm_state().advance(shm::Stage::closing);
  finish(false);
  comm_state().advance(shm::Stage::left);
  if (!closed_.test_and_set(std::memory_order_relaxed)) engine_->close(context_);
}

}  // namespace colligo::comm
