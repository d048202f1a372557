// For tests that step a `p2p::Protocol` themselves, with no engine or group around it.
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
  std::exception_ptr refusal(const p2p::Request&, const std::string& why) override { return abort(why); }
  std::exception_ptr abort(const std::string& why) override { return std::make_exception_ptr(Error(why)); }
};

}  // namespace colligo::test
