#pragma once

#include "comm/completion.hpp"
#include "comm/progress_engine.hpp"

namespace colligo::comm {

/// A group's sends and receives: its context in the job's `ProgressEngine`. Thread-safe.
class Messages : public Executor {
 public:
  /// `close` must follow.
  static std::shared_ptr<Messages> open(std::shared_ptr<ProgressEngine> engine,
                                        const std::shared_ptr<fault::CommState>& comm_state,
                                        std::shared_ptr<Callbacks> callbacks);

  /// The members all-gather these, and pass them to `connect` before their first request.
  std::uint32_t context_id() const { return context_.id(); }
  void connect(std::vector<std::uint32_t> ids) { messages_.connect(context_, std::move(ids)); }

  /// These two return when the transfers have ended, and throw the first error. Their buffers are only borrowed, so an
  /// interrupt aborts the group. So does a recv that is refused beside a send.
  Received run(p2p::Transfer&& transfer);
  Received run(p2p::Transfer&& send, p2p::Transfer&& recv);

  /// Returns null if the transfer has succeeded already. All three throw InvalidArgument if a call in flight is using
  /// the buffer.
  std::shared_ptr<Completion> start(p2p::Transfer&& transfer, std::shared_ptr<const void>&& owner);

  std::optional<Received> try_probe(const p2p::Transfer& probe) { return messages_.try_probe(context_, probe); }

  bool wait_and_run(Completion& completion, std::optional<Deadline> deadline) override;
  void poll() override;
  void cancel(Completion& completion) override;
  void run_in_background() override { engine_->run_in_background(); }

  /// Fails unmatched receives and later requests with `error`, finishes the rest, and leaves the group.
  void close(const std::exception_ptr& error);

 private:
  Messages(std::shared_ptr<ProgressEngine> engine, const std::shared_ptr<fault::CommState>& comm_state,
           std::shared_ptr<Callbacks> callbacks)
      : Executor(comm_state, std::move(callbacks)),
        engine_(std::move(engine)),
        messages_(engine_->messages()),
        context_(messages_, *comm_state) {}

  template <class Post, class Done>
  void run_blocking(Post post, Done done);
  void check_buffer_is_free(const p2p::Transfer& transfer) const;
  [[noreturn, gnu::cold, gnu::noinline]] void refuse_overlap(const p2p::Transfer& transfer) const;
  [[gnu::cold, gnu::noinline]] void end_all_requests(std::string_view reason);

  std::shared_ptr<ProgressEngine> engine_;
  p2p::MessageEngine& messages_;
  ProgressEngine::Context context_;
  std::weak_ptr<Executor> self_;  // Converting `weak_from_this()` would cost each request two more atomic instructions.
  std::atomic_flag closed_;       // Guards no data.
};

}  // namespace colligo::comm
