#include "control/tls_stream.hpp"

#include <fmt/format.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/sha.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <mutex>
#include <utility>

namespace colligo::control {
namespace {

constexpr std::size_t record_bytes = SSL3_RT_MAX_PLAIN_LENGTH;
/// How much goes through one system call: enough to hide its cost, and little enough to stay in the L2 cache.
constexpr std::size_t batch_bytes = 8 * record_bytes;

constexpr std::string_view key_identity = "colligo";
constexpr std::array<unsigned char, 2> aes_128_gcm_id{0x13, 0x01};

const unsigned char* unsigned_bytes(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

}  // namespace

/// What OpenSSL calls: a BIO over a stream's buffers, and the source of its pre-shared key.
struct TlsCallbacks {
  static int read(BIO* bio, char* data, int size) {
    TlsStream& stream = *static_cast<TlsStream*>(BIO_get_data(bio));
    // Even the end of the input is reported as "retry", so that the other direction stays usable.
    stream.starved_ = stream.unread_.empty() && !stream.fill(size);
    BIO_clear_retry_flags(bio);
    if (stream.starved_) return BIO_set_retry_read(bio), -1;
    const ConstBytes taken = window(stream.unread_, 0, size);
    put(reinterpret_cast<std::byte*>(data), taken);
    stream.unread_ = stream.unread_.subspan(taken.size());
    return static_cast<int>(taken.size());
  }

  static int write(BIO* bio, const char* data, int size) try {
    std::vector<std::byte>& output = static_cast<TlsStream*>(BIO_get_data(bio))->output_;
    const auto* const bytes = reinterpret_cast<const std::byte*>(data);
    output.insert(output.end(), bytes, bytes + size);
    return size;
  } catch (const std::bad_alloc&) {
    return -1;
  }

  static long control(BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  }

  static int find_key(SSL* ssl, const unsigned char* /*identity*/, std::size_t /*length*/, SSL_SESSION** result) {
    const std::string& key = static_cast<TlsStream*>(BIO_get_data(SSL_get_rbio(ssl)))->key_;
    SSL_SESSION* const session = SSL_SESSION_new();
    if (session == nullptr) return 0;
    SSL_SESSION_set1_master_key(session, unsigned_bytes(key), key.size());
    SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, aes_128_gcm_id.data()));
    SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION);
    *result = session;
    return 1;
  }

  static int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity, std::size_t* length,
                       SSL_SESSION** result) {
    *identity = unsigned_bytes(key_identity);
    *length = key_identity.size();
    return find_key(ssl, *identity, *length, result);
  }
};

namespace {

/// The process's use of OpenSSL.
///
/// `mutex` is held around each call that may take one of OpenSSL's own locks, which is all but those that encrypt and
/// decrypt. A fork takes it, so that the child inherits none of them locked.
///
/// If the program has used OpenSSL first, OpenSSL frees its global state at exit, while our threads may still run. No
/// handshake is possible after that. Open connections go on working, because their ciphers belong to `library`.
struct OpenSsl {
  static OpenSsl& instance() {
    static OpenSsl* const openssl = [] {
      const auto unlock = [] { instance().mutex.unlock(); };
      pthread_atfork([] { instance().mutex.lock(); }, unlock, unlock);
      return new OpenSsl;  // Never destroyed: threads may use it while the process exits.
    }();
    return *openssl;
  }

  /// Initialises the library if need be, and returns whether it can be used. Call under `mutex`.
  bool start() {
    if (std::exchange(started, true)) return usable;
    if (OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr) != 1) return false;
    OPENSSL_atexit([] {
      const std::lock_guard lock(instance().mutex);
      instance().usable = false;
    });
    library = OSSL_LIB_CTX_new();
    context = SSL_CTX_new_ex(library, nullptr, TLS_method());
    bio_method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "colligo");
    if (context == nullptr || bio_method == nullptr) return false;
    BIO_meth_set_read(bio_method, TlsCallbacks::read);
    BIO_meth_set_write(bio_method, TlsCallbacks::write);
    BIO_meth_set_ctrl(bio_method, TlsCallbacks::control);
    SSL_CTX_set_psk_use_session_callback(context, TlsCallbacks::offer_key);
    SSL_CTX_set_psk_find_session_callback(context, TlsCallbacks::find_key);
    SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    // No session is resumed, and a ticket would be unread input on a socket that only sends.
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_num_tickets(context, 0);
    usable = SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
             SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) == 1 &&
             SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1 &&
             SSL_CTX_set1_groups_list(context, "X25519") == 1;
    return usable;
  }

  /// Returns an empty string on failure. Call under `mutex`.
  std::string hmac(std::string_view key, std::string_view message) {
    std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
    if (key.empty()) key = "";  // OpenSSL refuses a null pointer.
    if (!start() ||
        EVP_Q_mac(library, "HMAC", nullptr, "SHA256", nullptr, key.data(), key.size(), unsigned_bytes(message),
                  message.size(), digest.data(), digest.size(), nullptr) == nullptr)
      return {};
    return {digest.begin(), digest.end()};
  }

  std::mutex mutex;
  bool started = false;
  bool usable = false;
  OSSL_LIB_CTX* library = nullptr;
  SSL_CTX* context = nullptr;
  BIO_METHOD* bio_method = nullptr;
};

}  // namespace

std::string derive_token(std::string_view secret, std::string_view purpose) {
  OpenSsl& openssl = OpenSsl::instance();
  const std::lock_guard lock(openssl.mutex);
  const std::string digest = openssl.hmac(secret, purpose);
  if (digest.empty()) throw Error("cannot derive a token: OpenSSL does not work in this process");
  return fmt::format("{:02x}", fmt::join(std::span(unsigned_bytes(digest), digest.size()), ""));
}

TlsStream::TlsStream(int socket, Role role, std::string_view secret, std::string_view context,
                     std::size_t records_per_key)
    : socket_(socket), records_per_key_(records_per_key) {
  OpenSsl& openssl = OpenSsl::instance();
  const std::lock_guard lock(openssl.mutex);
  key_ = openssl.hmac(secret, context);
  if (key_.empty()) return;
  BIO* const bio = BIO_new(openssl.bio_method);
  ssl_ = bio != nullptr ? SSL_new(openssl.context) : nullptr;
  if (ssl_ == nullptr) {
    BIO_free(bio);
    return;
  }
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_, bio, bio);
  if (role == Role::server) {
    SSL_set_accept_state(ssl_);
  } else {
    SSL_set_connect_state(ssl_);
    // A server may ignore the key and present a certificate. No authority is trusted, so every one is refused.
    SSL_set_verify(ssl_, SSL_VERIFY_PEER, nullptr);
  }
}

TlsStream::~TlsStream() {
  OpenSsl& openssl = OpenSsl::instance();
  const std::lock_guard lock(openssl.mutex);
  if (openssl.usable) SSL_free(ssl_);
}

void TlsStream::send_client_hello() {
  drained_ = true;
  handshake();
  drained_ = false;
}

TlsStream::Status TlsStream::handshake() {
  OpenSsl& openssl = OpenSsl::instance();
  std::unique_lock lock(openssl.mutex);
  if (ssl_ == nullptr || !openssl.usable) return Status::unavailable;
  starved_ = false;
  if (SSL_do_handshake(ssl_) == 1) return SSL_session_reused(ssl_) == 1 ? Status::done : Status::invalid;
  ERR_clear_error();
  const bool alerted = (SSL_get_shutdown(ssl_) & SSL_RECEIVED_SHUTDOWN) != 0;
  lock.unlock();
  flush();  // These messages are far shorter than any socket buffer. A failure also shows at the next read.
  if (!starved_) return alerted ? Status::rejected : Status::invalid;
  if (!recv_error_) return Status::pending;
  errno = *recv_error_;
  return Status::closed;
}

bool TlsStream::has_accepted_key() const { return ssl_ != nullptr && SSL_session_reused(ssl_) == 1; }

ssize_t TlsStream::send(ConstBytes head, ConstBytes body) {
  const std::size_t total = head.size() + body.size();
  std::size_t sent = 0;
  for (bool has_room = true; has_room && sent < total && send_error_ == 0;) {
    if (encrypted_unsent_ == 0)
      encrypted_unsent_ = encrypt_batch(window(head, sent, total), body.last(std::min(body.size(), total - sent)));
    has_room = flush();
    // Holds back a byte for each byte of ciphertext that the kernel has not taken. So the count never reaches the end
    // of a batch before all of it is in the kernel, and the caller comes back for the rest.
    const std::size_t held =
        send_error_ != 0 ? encrypted_unsent_ : std::min(encrypted_unsent_, output_.size() - flushed_);
    sent += std::exchange(encrypted_unsent_, held) - held;
  }
  errno = send_error_ != 0 ? send_error_ : EAGAIN;
  return sent > 0 || total == 0 ? static_cast<ssize_t>(sent) : -1;
}

/// Encrypts the start of `head` and `body` into `output_`, in full records, and returns how many bytes that covers.
/// A remainder of less than a record joins the batch, since it would otherwise need its own system call and packet.
std::size_t TlsStream::encrypt_batch(ConstBytes head, ConstBytes body) {
  const std::size_t total = head.size() + body.size();
  const std::size_t length = total < batch_bytes + record_bytes ? total : batch_bytes;
  for (std::size_t at = 0; at < length; at += record_bytes) {
    const ConstBytes first = window(head, at, record_bytes);
    const ConstBytes second = window(body, std::max(at, head.size()) - head.size(), record_bytes - first.size());
    if (first.empty() || second.empty()) {
      encrypt_record(first.empty() ? second : first);
    } else {
      std::array<std::byte, record_bytes> joined;
      put(joined.data(), first);
      put(joined.data() + first.size(), second);
      encrypt_record({joined.data(), first.size() + second.size()});
    }
  }
  return length;
}

void TlsStream::encrypt_record(ConstBytes plaintext) {
  if (++records_ % records_per_key_ == 0) SSL_key_update(ssl_, SSL_KEY_UPDATE_NOT_REQUESTED);
  if (SSL_write(ssl_, plaintext.data(), static_cast<int>(plaintext.size())) > 0) return;
  ERR_clear_error();
  send_error_ = ENOMEM;  // The BIO fails in no other way.
}

/// Writes `output_` with one system call. Returns whether the kernel took all of it.
bool TlsStream::flush() {
  if (flushed_ < output_.size() && send_error_ == 0) {
    const ssize_t count = ::send(socket_, &output_[flushed_], output_.size() - flushed_, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count < 0 && errno != EAGAIN) send_error_ = errno;
    flushed_ += std::max<ssize_t>(count, 0);
  }
  if (flushed_ < output_.size()) return false;
  output_.clear();
  flushed_ = 0;
  return true;
}

ssize_t TlsStream::recv(Bytes into) {
  std::size_t received = 0;
  for (std::size_t count = 0; received < into.size() && !recv_error_; received += count) {
    // Only EAGAIN from the kernel may lead to EAGAIN here, or an edge-triggered caller could miss the end of file.
    if (received == 0) drained_ = false;
    // Skip `SSL_read_ex` when there is no input: it would take as long as a system call to find that out.
    if (reads_ahead_ && unread_.empty() && SSL_pending(ssl_) == 0 && !fill(0)) break;
    starved_ = false;
    if (SSL_read_ex(ssl_, &into[received], into.size() - received, &count) == 1) continue;
    count = 0;
    if (!starved_) {
      ERR_clear_error();
      recv_error_ = send_error_ = EBADMSG;
      shutdown(socket_, SHUT_RDWR);  // Tells the peer, and makes a poll report the socket.
    } else if (received > 0 || !drained_) {
      break;
    }
  }
  errno = recv_error_.value_or(EAGAIN);
  return received > 0 || recv_error_ == 0 ? static_cast<ssize_t>(received) : -1;
}

/// Refills `unread_` with one system call, for OpenSSL, which lacks `wanted` bytes. Returns whether any have come.
bool TlsStream::fill(std::size_t wanted) try {
  if (drained_ || recv_error_) return false;
  if (!reads_ahead_ && wanted > budget_) return recv_error_ = EMSGSIZE, false;
  const Bytes room = input_.take(reads_ahead_ ? read_size_ : wanted);
  const ssize_t count = ::recv(socket_, room.data(), room.size(), MSG_DONTWAIT);
  if (count == 0 || (count < 0 && errno != EAGAIN)) recv_error_ = count == 0 ? 0 : errno;
  if (count <= 0) return false;
  unread_ = room.first(count);
  if (!reads_ahead_) {
    budget_ -= count;
  } else if (unread_.size() == room.size()) {
    // The buffer grows only where there is traffic to fill it, until it holds a batch with its overhead.
    read_size_ = std::min(4 * read_size_, batch_bytes + record_bytes);
  } else {
    drained_ = true;
  }
  return true;
} catch (const std::bad_alloc&) {
  recv_error_ = ENOMEM;
  return false;
}

}  // namespace colligo::control
