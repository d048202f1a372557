// For tests that drive a `p2p::Protocol` or `p2p::Matcher` themselves, with no engine or group around it.
#pragma once

#include <colligo/error.hpp>

#include "p2p/protocol.hpp"

namespace colligo::test {

struct IdleRequest final : p2p::Request {
  using Request::Request;
  Next complete() override { return Next::nothing; }
};

struct PlainContext final : p2p::Context {
  using Context::Context;
  std::exception_ptr refusal(const p2p::Request&, const std::string& why) override {
    return std::make_exception_ptr(Error(why));
  }
  std::exception_ptr abort(const std::string& why) override { return error = std::make_exception_ptr(Error(why)); }

  std::exception_ptr error;  ///< Set once the protocol has aborted the context.
};

}  // namespace colligo::test
