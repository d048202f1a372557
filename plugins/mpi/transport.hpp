#pragma once

#include "mpi/context.hpp"
#include "transport/transport.hpp"

namespace colligo::plugin {

/// A transport over MPI point-to-point messages. Each endpoint receives on a tag of its own, on any private
/// communicator that all peers share.
class MpiTransport final : public transport::Transport {
 public:
  explicit MpiTransport(MpiContext& context);
  ~MpiTransport() override;

  std::string address() override;
  void connect(const std::vector<std::string>& addresses, int self) override;
  void send(int peer, std::span<const std::byte> message, transport::Request& request) override;
  void recv(int peer, std::span<std::byte> buffer, transport::Request& request) override;
  int probe() override;
  bool progress() override;
  int arm() override { return silent; }

 private:
  struct End {
    int rank;  // In MPI_COMM_WORLD.
    int tag;
  };

  template <class Byte>
  struct Transfer {
    std::span<Byte> bytes;
    transport::Request* request;
    std::optional<MpiContext::BounceBuffer> bounce{};  // Set once the transfer has started. They start in order.
  };

  using Send = Transfer<const std::byte>;
  using Recv = Transfer<std::byte>;

  struct Traffic {
    std::list<Send> sends;
    std::list<Recv> recvs;
  };

  template <class Byte>
  bool advance(int peer, std::list<Transfer<Byte>>& transfers);
  bool start(int peer, Send& send);
  bool start(int peer, Recv& recv);
  template <class Byte>
  void finish(Transfer<Byte>& transfer, MpiContext::BounceBuffer bounce);

  MpiContext& context_;
  int tag_ = 0;
  const MpiContext::Communicator* communicator_ = nullptr;
  std::vector<End> ends_;
  std::map<int, int> places_;       // Maps MPI_COMM_WORLD ranks to peer indices.
  std::map<int, Traffic> traffic_;  // By peer index, for the peers with pending transfers.
};

}  // namespace colligo::plugin
