// Translates Colligo's calls into those of a vendor's library: NCCL, RCCL or oneCCL.
#pragma once

#include <colligo/call.hpp>
#include <vector>

#include "device/driver.hpp"
#include "device/vendor.hpp"

namespace colligo::device {

/// Whether this rank's buffers need more than the vendor's plain collective: the blocks are uneven or not contiguous,
/// or the call is an all_to_all in place. The answer may differ between ranks, so they exchange it, and all treat the
/// call as irregular if any rank does.
bool is_irregular(const Call& call, int rank, int ranks);

/// Whether a vendor's library gives the result that Colligo promises for `call`, apart from the order of summation.
bool vendor_serves(const Call& call, bool irregular);

/// This rank's handle on a vendor's communicator, and the scratch memory that launches need.
struct Adapter {
  Vendor* vendor = nullptr;
  Driver* driver = nullptr;  ///< Null for host memory.
  Vendor::Comm comm = nullptr;
  int rank = 0;
  int size = 1;
  std::string earlier_error{};   ///< `Vendor::last_error` from before the launch.
  std::shared_ptr<void> keys{};  ///< Device scratch for min and max of floats, allocated on first use.
  /// Separate key scratch for each captured call, because graphs may run concurrently.
  std::vector<std::shared_ptr<void>> captured_keys{};

  /// Enqueues a call for which `vendor_serves` is true. The device must be current. On host memory, this blocks until
  /// the data has moved.
  void launch(const Call& call, bool irregular, const Device& stream);
  /// Enqueues one send or recv, with the device current.
  void launch_message(bool sending, void* data, std::size_t bytes, int peer, const Device& stream) const;

  void check(int status) const { vendor->check(status, comm, earlier_error); }
};

}  // namespace colligo::device
