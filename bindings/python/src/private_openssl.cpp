// Keeps the wheel's own copy of OpenSSL from reading a configuration file.
//
// It would look in a folder of the machine that built it, or at OPENSSL_CONF, which is meant for the system's copy and
// may load that copy's modules. Of all calls that initialise OpenSSL, the first decides.
#include <openssl/crypto.h>

namespace {

[[gnu::constructor]] void initialise_openssl() {
  OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, nullptr);
}

}  // namespace
