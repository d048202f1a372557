#include "fault/heartbeat.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "transport/sleeper.hpp"
#include "util/process.hpp"
#include "util/serialize.hpp"

namespace colligo::net {
namespace {

using health::Fate;
using health::Notice;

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

void Heartbeat::post(int to, const health::Notice& notice) {
  const std::string bytes = pack(notice);
  letters_.watch(to);
  letters_.post(to, bytes.size(), [&](std::byte* room) { std::memcpy(room, bytes.data(), bytes.size()); });
}

void Heartbeat::flush() noexcept {
  for (const auto& letter : monitor_.take_letters()) post(letter.to, letter.notice);
}

/// Before any news of a host that is cut off. If the partition heals, the hosts beyond it must hear that they have
/// been given up before they hear the same of each other, which they would believe.
void Heartbeat::give_up_fading_links() {
  flush();
  std::set<int> fading = monitor_.neighbours();
  std::erase_if(fading,
                [this](int rank) { return channel().fate(rank) != Fate::cut_off && !channel().is_fading(rank); });
  for (const int rank : fading)
    post(rank, {.type = Notice::Type::loss, .rank = rank, .number = static_cast<int>(Fate::cut_off)});
  for (const int rank : fading) {
    const std::string& trouble = letters_.recv_trouble(rank);
    monitor_.lose(rank, {Fate::cut_off, trouble.empty() ? "is cut off: it has stopped answering" : trouble});
  }
}

void Heartbeat::listen() {
  // Heard only afterwards, since that may post letters.
  std::vector<std::pair<int, Notice>> heard;
  const auto keep = [&](int peer, std::span<const std::byte> letter) {
    const auto notice = unpack<Notice>({reinterpret_cast<const char*>(letter.data()), letter.size()});
    if (notice) heard.emplace_back(peer, *notice);
  };
  for (bool news = true; news;) {
    flush();
    news = letters_.progress(keep);
    for (const auto& entry : std::exchange(heard, {})) {
      const Notice& notice = entry.second;
      if (notice.type == Notice::Type::loss && notice.number == static_cast<int>(Fate::cut_off)) give_up_fading_links();
      const auto loss = monitor_.losses().find(entry.first);
      if (loss == monitor_.losses().end() || loss->second.fate != Fate::cut_off) monitor_.hear(entry.first, notice);
    }
    for (const int neighbour : std::set(monitor_.neighbours())) {
      const std::string& trouble = letters_.recv_trouble(neighbour);
      if (trouble.empty()) continue;
      if (channel().fate(neighbour) == Fate::cut_off) give_up_fading_links();
      monitor_.lose(neighbour, {channel().fate(neighbour), trouble});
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
