#pragma once

#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "transport/transport.hpp"
#include "ucx/worker.hpp"

namespace colligo::plugin {

/// A transport on UCX's tagged messages, where the tag is the sender's peer index. Payloads go straight to and from the
/// caller's buffers, by whichever protocol UCX prefers.
class UcxTransport final : public transport::Transport {
 public:
  /// `copies_all` means that UCX is configured to copy even long messages. It then completes a send while the tail is
  /// still in its own buffers, so a long send is followed by a flush.
  UcxTransport(const UcxFunctions& ucx, std::shared_ptr<Worker> worker, bool copies_all)
      : ucx_(ucx), worker_(std::move(worker)), copies_all_(copies_all) {}
  ~UcxTransport() override;

  std::string address() override;
  void connect(const std::vector<std::string>& addresses, int self) override;
  void send(int peer, std::span<const std::byte> message, transport::Request& request) override;
  void recv(int peer, std::span<std::byte> buffer, transport::Request& request) override;
  int probe() override;
  bool progress() override;
  int arm() override;

 private:
  enum class Step : std::uint8_t { recv, send, send_then_flush, flush };

  struct Transfer {
    int peer;
    Step step;
    transport::Request* request;
    ucs_status_ptr_t handle;  // The UCX request, or its status if it completed at once.
    std::optional<Deadline> flush_deadline{};
  };

  void track(Transfer transfer);
  bool reap(Transfer& transfer);
  bool reap_all();
  void conclude(transport::Request& request, ucs_status_t status) const;
  bool is_receiving(int peer) const;

  const UcxFunctions& ucx_;
  std::shared_ptr<Worker> worker_;
  bool copies_all_;
  std::vector<std::string> addresses_;
  ucp_tag_t self_ = 0;
  std::list<Transfer> transfers_;
};

}  // namespace colligo::plugin
