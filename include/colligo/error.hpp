#pragma once

#include <colligo/common.hpp>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace colligo {

/// The base class of Colligo's errors. A plain `Error` is thrown when the system refuses a resource.
class COLLIGO_API Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, std::vector<int> culprits = {})
      : std::runtime_error(message), culprits_(std::move(culprits)) {}

  /// The ranks at fault, ascending, numbered as in the group that failed. Empty if no rank is.
  const std::vector<int>& culprits() const noexcept { return culprits_; }

 private:
  std::vector<int> culprits_;
};

/// An argument, option or setting is wrong. The group remains usable.
class COLLIGO_API InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// Ranks made different calls, or disagree at init about their ranks, the job's size or the version.
class COLLIGO_API Mismatch : public Error {
 public:
  using Error::Error;
};

/// A rank that the call needs has died or has left the group.
class COLLIGO_API PeerLost : public Error {
 public:
  using Error::Error;
};

/// A rank that the call needs is frozen, or its host is cut off. Unlike one that has died, it may yet wake.
class COLLIGO_API Unresponsive : public PeerLost {
 public:
  using PeerLost::PeerLost;
};

/// Some ranks are alive, but did not arrive before the deadline.
class COLLIGO_API Timeout : public Error {
 public:
  using Error::Error;
};

/// A rank aborted the group, was interrupted, shut the group down before the call could be made, or was left out by
/// `shrink`.
class COLLIGO_API Aborted : public Error {
 public:
  using Error::Error;
};

}  // namespace colligo
