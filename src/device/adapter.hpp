// Colligo's calls in the words of NCCL, RCCL and oneCCL.
#pragma once

#include <colligo/call.hpp>
#include <vector>

#include "device/driver.hpp"
#include "device/vendor.hpp"

namespace colligo::device {

/// Whether this rank's buffers rule out the vendor's one function for the call: blocks that are uneven or apart, or
/// an all_to_all in place. Ranks may differ in this, and all must act on whether any does.
bool is_irregular(const Call& call, int rank, int ranks);

/// Whether a vendor can give the result that Colligo promises for the call, but for the order of a sum.
bool vendor_serves(const Call& call, bool irregular);

/// One rank's end of a vendor's communicator.
struct Adapter {
  Vendor* vendor = nullptr;
  Driver* driver = nullptr;  ///< Null for host memory.
  Vendor::Comm comm = nullptr;
  int rank = 0;
  int size = 1;
  std::string earlier_error{};   ///< `Vendor::last_error` from before the launch.
  std::shared_ptr<void> keys{};  ///< Device memory for min and max of floats, allocated on first use.
  std::vector<std::shared_ptr<void>> captured_keys{};  ///< The same for each captured call, as graphs may run at once.

  /// Enqueues a call that the vendor serves, with the device current. On host memory it returns when the data has
  /// moved.
  void launch(const Call& call, bool irregular, const Device& stream);
  /// The same for one side of a message.
  void launch_message(bool sending, void* data, std::size_t bytes, int peer, const Device& stream) const;

  void check(int status) const { vendor->check(status, comm, earlier_error); }
};

}  // namespace colligo::device
