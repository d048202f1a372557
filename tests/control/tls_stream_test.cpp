// TLS streams over a pair of Unix sockets, which deliver at once, so that a test knows when nothing is on its way.
#include "control/tls_stream.hpp"

#include <openssl/ssl.h>

#include <random>
#include <thread>

#include "bootstrap/support.hpp"

namespace colligo::control {
namespace {

using Role = TlsStream::Role;
using Status = TlsStream::Status;

std::array<Descriptor, 2> socket_pair() {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), "open a socket");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

std::vector<std::byte> random_bytes(std::size_t length, std::mt19937& random) {
  std::vector<std::byte> bytes(length);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

struct TlsPair {
  explicit TlsPair(std::size_t records_per_key = TlsStream::default_records_per_key)
      : client(sockets[0].get(), Role::client, "secret", "context", records_per_key),
        server(sockets[1].get(), Role::server, "secret", "context", records_per_key) {
    EXPECT_EQ(client.handshake(), Status::pending);
    EXPECT_EQ(server.handshake(), Status::pending);
    EXPECT_EQ(client.handshake(), Status::done);
    EXPECT_EQ(client.send(byte, {}), 1);
    EXPECT_EQ(server.handshake(), Status::done);
    EXPECT_EQ(server.recv(byte), 1);
    client.enable_read_ahead();
    server.enable_read_ahead();
  }

  /// Takes what the client has sent off the server's socket.
  std::string intercept() const {
    std::string bytes(1 << 16, '\0');
    bytes.resize(checked(recv(sockets[1].get(), bytes.data(), bytes.size(), 0), "intercept"));
    return bytes;
  }

  std::array<Descriptor, 2> sockets = socket_pair();
  TlsStream client, server;
  std::array<std::byte, 1> byte{};
};

TEST(DeriveToken, GivesTheResultsOfRfc4231) {
  EXPECT_EQ(derive_token(std::string(20, '\x0b'), "Hi There"),
            "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7");
  EXPECT_EQ(derive_token("Jefe", "what do ya want for nothing?"),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
  EXPECT_EQ(derive_token({}, {}), "b613679a0814d9ec772f95d778c35fc5ff1697c493715653c6c712144292c5ad");
}

// The reader looks only when a poll or a full result tells it to, and the writer is not called after its last count.
TEST(TlsStream, DeliversAllThatItCountsToAReaderThatPolls) {
  std::mt19937 random(1);
  const auto any_length = [&](int bits) { return random() % (std::size_t{1} << random() % bits); };
  TlsPair pair(7);
  for (int round = 0; round < 300; ++round) {
    const int room = static_cast<int>(any_length(20));
    setsockopt(pair.sockets[0].get(), SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
    const std::vector<std::byte> message = random_bytes(1 + any_length(21), random);
    const std::size_t split = std::min(any_length(17), message.size());
    std::vector<std::byte> received;
    for (std::size_t sent = 0; sent < message.size();) {
      const ConstBytes head = window(ConstBytes(message).first(split), sent, split);
      const ssize_t count = pair.client.send(head, ConstBytes(message).subspan(std::max(sent, split)));
      ASSERT_TRUE(count > 0 || errno == EAGAIN);
      sent += std::max<ssize_t>(count, 0);
      for (bool full = false; full || await(pair.sockets[1], POLLIN, Deadline({}));) {
        std::vector<std::byte> piece(1 + any_length(19));
        const ssize_t length = pair.server.recv(piece);
        ASSERT_TRUE(length > 0 || errno == EAGAIN);
        received.insert(received.end(), piece.begin(), piece.begin() + std::max<ssize_t>(length, 0));
        full = length == std::ssize(piece);
      }
    }
    ASSERT_FALSE(pair.client.must_resend_same_bytes());
    ASSERT_TRUE(received == message) << round;
  }
}

TEST(TlsStream, SendsFullRecordsAndRenewsItsKey) {
  constexpr std::size_t record = 16384, overhead = 5 + 1 + 16, key_update = 5 + overhead;
  TlsPair pair(4);
  const std::vector<std::byte> bytes(2 * record);
  for (const std::size_t extra : {std::size_t{0}, key_update}) {
    ASSERT_EQ(pair.client.send(ConstBytes(bytes).first(320), ConstBytes(bytes).subspan(320)), 2 * record);
    EXPECT_EQ(pair.intercept().size(), 2 * (record + overhead) + extra);
  }
}

TEST(TlsStream, DeliversNothingThatWasAlteredOrRepeated) {
  for (const bool repeat : {false, true}) {
    TlsPair pair;
    pair.client.send(pair.byte, {});
    const std::string first = pair.intercept();
    pair.client.send(pair.byte, {});
    std::string second = pair.intercept();
    second[5] ^= 1;
    const std::string both = first + (repeat ? first : second);
    send(pair.sockets[0].get(), both.data(), both.size(), 0);
    std::array<std::byte, 10> room{};
    EXPECT_EQ(pair.server.recv(room), 1);
    EXPECT_TRUE(await(pair.sockets[1], POLLIN, Deadline({})));
    EXPECT_EQ(pair.server.recv(room), -1);
    EXPECT_EQ(errno, EBADMSG);
  }
}

TEST(TlsStream, ReportsEachEndWithoutASignal) {
  TlsPair pair;
  shutdown(pair.sockets[0].get(), SHUT_WR);
  EXPECT_EQ(pair.server.recv(pair.byte), 0);
  EXPECT_EQ(pair.server.send(pair.byte, {}), 1);
  EXPECT_EQ(pair.client.recv(pair.byte), 1);
  pair.sockets[0] = {};
  EXPECT_EQ(pair.server.send(pair.byte, {}), -1);
  EXPECT_EQ(errno, EPIPE);
}

TEST(TlsStream, RefusesAServerThatOffersACertificateInPlaceOfTheKey) {
  const auto own = [](auto* object, auto free) {
    return std::unique_ptr<std::remove_pointer_t<decltype(object)>, decltype(free)>(object, free);
  };
  const auto key = own(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"), EVP_PKEY_free);
  const auto certificate = own(X509_new(), X509_free);
  X509_gmtime_adj(X509_getm_notBefore(certificate.get()), -1000);
  X509_gmtime_adj(X509_getm_notAfter(certificate.get()), 1000);
  X509_set_pubkey(certificate.get(), key.get());
  ASSERT_GT(X509_sign(certificate.get(), key.get(), nullptr), 0);
  const auto context = own(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  const auto server = own(SSL_new(context.get()), SSL_free);
  ASSERT_EQ(SSL_use_cert_and_key(server.get(), certificate.get(), key.get(), nullptr, 1), 1);

  const auto sockets = socket_pair();
  SSL_set_fd(server.get(), sockets[1].get());
  TlsStream client(sockets[0].get(), Role::client, "secret", "context");
  ASSERT_EQ(client.handshake(), Status::pending);
  ASSERT_EQ(SSL_get_error(server.get(), SSL_accept(server.get())), SSL_ERROR_WANT_READ);
  EXPECT_EQ(client.handshake(), Status::invalid);
}

TEST(TlsStream, OutlivesTheCleanupOfOpenSslAtExit) {
  const bootstrap::Process process([] {
    TlsPair pair;
    OPENSSL_cleanup();
    std::jthread([&] {
      EXPECT_EQ(pair.server.send(pair.byte, {}), 1);
      EXPECT_EQ(pair.client.recv(pair.byte), 1);
    }).join();
    EXPECT_EQ(TlsStream(-1, Role::client, "secret", "context").handshake(), Status::unavailable);
  });
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // Their allocators may be locked at a fork.
TEST(TlsStream, WorksInAChildThatWasForkedAmidHandshakes) {
  const TlsPair first;
  const std::jthread busy([](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(50))) TlsPair();
  });
  for (int round = 0; round < 50; ++round) bootstrap::Process([] { TlsPair(); }).join();
}
#endif

}  // namespace
}  // namespace colligo::control
