#pragma once

#include <colligo/common.hpp>
#include <cstddef>
#include <optional>

namespace colligo::coll {

/// Chooses a call's *window*: how many bytes a rank may be waiting for when it starts its next round of transfers.
///
/// Where every host sends to every other, a slow link is full only while the hosts keep in step. One that runs ahead
/// sends to a host that still receives from another, and the link of a third falls idle. A window of a few milliseconds
/// of traffic keeps them in step, and on a fast link it limits nothing. But it is too short where the latency is long
/// or the processors are busy. So calls are *paced* only while that has proved faster, and now and then one tries the
/// other way. Each rank decides for itself, which changes neither the messages nor the result.
class Pacer {
 public:
  /// For the next call. Empty if it is not to be paced.
  std::optional<std::size_t> window() const;

  /// Notes that this call has received `bytes` in `time`.
  void record(std::size_t bytes, Duration time);

 private:
  bool paces() const;

  // In bytes a second, or 0 before the first such call.
  double paced_rate_ = 0;
  double unpaced_rate_ = 0;
  unsigned calls_ = 0;
};

}  // namespace colligo::coll
