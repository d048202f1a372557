// Replaces TCP's congestion control with Reno on a host whose default is BBR. Any other default is left alone. A
// route's `congctl` overrides this choice, but `congctl reno` needs `lock` to survive `restore_bbr_if_distant`.
//
// BBR paces a connection at the rate that it has recently measured there. A collective sends a burst to one peer after
// another, so BBR measures only a fraction of the link's rate on each connection. Its pacing timers also cost CPU time.
#pragma once

#include "util/descriptor.hpp"

namespace colligo::control {

bool runs_bbr(const Descriptor& socket);

/// Selects Reno if the socket runs BBR. Every kernel has Reno, and any user may select it. Call before connecting or
/// listening, because the kernel keeps pacing a connection that has ever run BBR. Accepted sockets inherit the choice.
void replace_bbr(const Descriptor& socket);

/// Undoes `replace_bbr` on a connection whose round trip takes 5 ms or more, where Reno is slow to recover from a loss.
void restore_bbr_if_distant(const Descriptor& socket);

}  // namespace colligo::control
