#include "net/heartbeat.hpp"

#include <cstring>
#include <numeric>

#include "base/process.hpp"
#include "base/wait.hpp"
#include "net/sleeper.hpp"

namespace colligo::net {
namespace {

constexpr std::uint64_t channel_key = 0;
constexpr std::size_t max_notice = 64 << 10;

/// A notice on the wire; its text follows.
using Head = std::array<std::int64_t, 6>;

Head head_of(const health::Notice& notice) {
  return {
      static_cast<std::int64_t>(notice.type), notice.rank,  notice.inquirer, static_cast<std::int64_t>(notice.serial),
      static_cast<std::int64_t>(notice.key),  notice.number};
}

health::Notice notice_in(std::span<const std::byte> letter) {
  Head head{};
  if (letter.size() < sizeof head) return {};
  std::memcpy(head.data(), letter.data(), sizeof head);
  return {static_cast<health::Notice::Type>(head[0]),
          static_cast<int>(head[1]),
          static_cast<int>(head[2]),
          static_cast<std::uint64_t>(head[3]),
          static_cast<std::uint64_t>(head[4]),
          head[5],
          {reinterpret_cast<const char*>(letter.data()) + sizeof head, letter.size() - sizeof head}};
}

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

void Heartbeat::flush() noexcept {
  for (const auto& letter : monitor_.take_letters()) {
    const Head head = head_of(letter.notice);
    const std::string_view text = std::string_view(letter.notice.text).substr(0, max_notice - sizeof head);
    letters_.watch(letter.to);
    letters_.post(letter.to, sizeof head + text.size(), [&](std::byte* to) {
      std::memcpy(to, head.data(), sizeof head);
      text.copy(reinterpret_cast<char*>(to) + sizeof head, text.size());
    });
  }
}

void Heartbeat::listen() {
  const auto hear = [this](int peer, std::span<const std::byte> letter) { monitor_.hear(peer, notice_in(letter)); };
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
    sleeper.sleep(channel().arm(), limit, stop_.get());
  }
}

}  // namespace colligo::net
