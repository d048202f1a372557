#pragma once

#include <colligo/group.hpp>
#include <span>

namespace colligo::cli {

/// Colligo's public API as the library of a `Loop`.
struct LoopLibrary {
  using Request = Work;

  int rank() const { return group.rank(); }
  int size() const { return group.size(); }
  void send(std::span<const float> data, int peer) const { group.send(data, peer); }
  void recv(std::span<float> data, int peer) const { group.recv(data, peer); }
  Work send_async(std::span<const float> data, int peer) const { return group.send_async(data, peer); }
  Work recv_async(std::span<float> data, int peer) const { return group.recv_async(data, peer); }
  Work max_async(std::span<float> data) const { return group.all_reduce_async(data, Op::max); }
  static void wait(const Work& work) { work.wait(); }

  double slowest(double value) const {
    group.all_reduce(std::span(&value, 1), Op::max);
    return value;
  }

  Group group;
};

}  // namespace colligo::cli
