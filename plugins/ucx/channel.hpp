#pragma once

#include <memory>
#include <vector>

#include "net/channel.hpp"
#include "ucx/worker.hpp"

namespace colligo::plugin {

/// A channel on UCX's tagged messages, where the tag is the sender's place. Payloads go straight to and from the
/// caller's buffers, by whichever protocol UCX prefers.
class UcxChannel final : public net::Channel {
 public:
  UcxChannel(const UcxFunctions& ucx, std::shared_ptr<Worker> worker) : ucx_(ucx), worker_(std::move(worker)) {}
  ~UcxChannel() override;

  std::string address() override;
  void connect(const std::vector<std::string>& addresses, int self) override;
  void send(int peer, std::span<const std::byte> message, net::Request& request) override;
  void recv(int peer, std::span<std::byte> buffer, net::Request& request) override;
  int probe() override;
  bool progress() override;
  int arm() override;

 private:
  struct Transfer {
    int peer;
    bool receiving;
    net::Request* request;
    void* handle = nullptr;
  };

  void track(Transfer transfer, ucs_status_ptr_t started);
  bool reap(const Transfer& transfer);
  bool reap_all();
  void conclude(net::Request& request, ucs_status_t status) const;
  bool is_receiving(int peer) const;

  const UcxFunctions& ucx_;
  std::shared_ptr<Worker> worker_;
  std::vector<std::string> addresses_;
  ucp_tag_t self_ = 0;
  std::vector<Transfer> transfers_;
};

}  // namespace colligo::plugin
