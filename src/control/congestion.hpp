// The choice of TCP's congestion control, on a host whose default is BBR. Any other default is left alone, and a
// route's `congctl` prevails over both.
//
// BBR spaces a connection's packets by the rate that it has lately measured on it. Collectives send bursts to one peer
// after another, from which it measures a fraction of the link's rate, and its timers take processor time.
#pragma once

#include "util/descriptor.hpp"

namespace colligo::control {

bool runs_bbr(const Descriptor& socket);

/// Selects Reno, which every kernel has and any user may select. Call before connecting or listening, because the
/// kernel goes on spacing the packets of a connection that has once run BBR. Accepted sockets inherit the choice.
void replace_bbr(const Descriptor& socket);

/// Undoes `replace_bbr` on a connection whose round trip takes 5 ms or more, where Reno is slow to recover from a loss.
void restore_bbr_if_distant(const Descriptor& socket);

}  // namespace colligo::control
