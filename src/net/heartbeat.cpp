#include "net/heartbeat.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/process.hpp"
#include "base/record.hpp"
#include "net/sleeper.hpp"

namespace colligo::net {
namespace {

constexpr std::uint64_t channel_key = 0;
constexpr std::size_t max_notice = 512 << 10;  // A verdict on the largest job.

}  // namespace

Heartbeat::Heartbeat(const std::shared_ptr<Switchboard>& switchboard, int rank, const std::vector<int>& hosts)
    : monitor_(rank, hosts),
      letters_(std::make_unique<TcpChannel>(switchboard, channel_key, rank, TcpChannel::Mode::watchful), max_notice) {
  std::vector<int> everyone(hosts.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  channel().connect(std::move(everyone));
  thread_ = start_thread("colligo-health", [this] { serve(); });
}

Heartbeat::~Heartbeat() {
  with([this](health::Monitor& monitor) {
    monitor.leave();
    stopping_ = true;
  });
  stop_.ring();
  thread_.join();
}

void Heartbeat::await_links(Duration limit) {
  const auto greeted = [this](int rank) {
    return letters_.dispatched(rank) > 0 || !letters_.send_trouble(rank).empty();
  };
  const auto linked = [&](const health::Monitor& monitor) {
    return std::ranges::all_of(monitor.neighbours(), greeted);
  };
  const Deadline deadline(limit);
  wait_until(
      served_, {}, [&] { return with(linked); }, [&] { return deadline.left(); });
}

void Heartbeat::flush() noexcept {
  for (const auto& letter : monitor_.take_letters()) {
    const std::string bytes = pack(letter.notice);
    letters_.watch(letter.to);
    letters_.post(letter.to, bytes.size(), [&](std::byte* to) { std::memcpy(to, bytes.data(), bytes.size()); });
  }
}

void Heartbeat::listen() {
  const auto hear = [this](int peer, std::span<const std::byte> letter) {
    const auto notice = unpack<health::Notice>({reinterpret_cast<const char*>(letter.data()), letter.size()});
    if (notice) monitor_.hear(peer, *notice);
  };
  for (bool news = true; news;) {
    flush();
    news = letters_.progress(hear);
    for (const int neighbour : std::set(monitor_.neighbours())) {
      const std::string& trouble = letters_.recv_trouble(neighbour);
      if (!trouble.empty()) monitor_.lose(neighbour, {channel().fate(neighbour), trouble});
    }
  }
}

void Heartbeat::serve() {
  for (Sleeper sleeper;;) {
    Duration limit = std::chrono::hours(1);
    {
      const Access access(*this);
      if (stopping_) return;
      try {
        listen();
      } catch (const std::exception&) {
        limit = tick;  // Out of memory or descriptors: calls still have their timeouts, and this may pass.
      }
    }
    served_.ring();
    sleeper.sleep(channel().arm(), limit, stop_.get());
  }
}

}  // namespace colligo::net
