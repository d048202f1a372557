#pragma once

#include <colligo/error.hpp>
#include <cstdint>
#include <exception>
#include <string>
#include <tuple>
#include <vector>

#include "util/fault_code.hpp"

namespace colligo::fault {

/// Why a group failed.
struct Failure {
  Fault fault;
  std::vector<int> culprits;
  std::string text;

  /// Converts from and to the public exception type that corresponds to `fault`.
  static Failure of(const Error& error);
  std::exception_ptr error() const;

  static auto fields(auto& self) { return std::tie(self.fault, self.culprits, self.text); }
};

}  // namespace colligo::fault
