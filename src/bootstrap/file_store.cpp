// A store in one file: a signature, then a log of records, each with a key and its new value. Writers append under a
// file lock, which the kernel releases if they die. A partial record from a dead writer is ignored, and the next writer
// overwrites it.
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <cerrno>
#include <colligo/error.hpp>
#include <colligo/store.hpp>
#include <cstring>
#include <mutex>
#include <system_error>
#include <unordered_map>

#include "bootstrap/backoff.hpp"
#include "bootstrap/entries.hpp"
#include "util/descriptor.hpp"
#include "util/settings.hpp"

namespace colligo {
namespace bootstrap {
namespace {

constexpr std::string_view format_name = "colligo store ";
constexpr std::string_view signature = "colligo store 1\n";

struct RecordHeader {
  std::uint32_t key_bytes;
  std::uint32_t value_bytes;
};

class FileStore final : public Store {
 public:
  explicit FileStore(const std::string& path)
      : path_(path), file_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0600)) {
    if (!file_) refuse(std::generic_category().message(errno));
    if (!S_ISREG(status().st_mode)) refuse("it is not a regular file");
    const Lock lock(*this, F_WRLCK, settings::default_timeout());
    if (status().st_size == 0) append(signature);
    const std::string start = read(0, signature.size());
    if (start != signature) {
      refuse(start.starts_with(format_name) ? "its format has another version" : "it holds something else");
    }
    end_ = signature.size();
  }

  void set(const std::string& key, const std::string& value, Duration timeout) override {
    check_request(fork_guard_, key, value);
    const Lock lock(*this, F_WRLCK, timeout);
    catch_up();
    put(key, value);
  }

  std::int64_t add(const std::string& key, std::int64_t amount, Duration timeout) override {
    check_request(fork_guard_, key);
    const Lock lock(*this, F_WRLCK, timeout);
    catch_up();
    const auto entry = data_.find(key);
    const std::int64_t sum = counter_plus(key, entry == data_.end() ? "0" : entry->second, amount);
    put(key, std::to_string(sum));
    return sum;
  }

  std::string get(const std::string& key, Duration timeout) override {
    if (!wait(key, timeout)) throw_key_not_set(key, timeout);
    const std::lock_guard lock(mutex_);
    return data_.at(key);
  }

  bool wait(const std::string& key, Duration timeout) override {
    check_request(fork_guard_, key);
    const Deadline deadline(timeout);
    for (const Backoff backoff;; backoff.pause(deadline)) {
      try {
        const Lock lock(*this, F_RDLCK, deadline.left());
        catch_up();
        if (data_.contains(key)) return true;
      } catch (const Timeout&) {
        return false;
      }
      if (deadline.passed()) return false;
    }
  }

 private:
  /// Locks `mutex_` against this process's other threads, and the file against its other users. `type` is F_RDLCK
  /// (shared) or F_WRLCK (exclusive).
  class Lock {
   public:
    Lock(FileStore& store, short type, Duration timeout) : store_(store), threads_(store.mutex_, std::defer_lock) {
      const Deadline deadline = access_deadline(timeout);
      for (const Backoff backoff;; backoff.pause(deadline)) {
        threads_.lock();
        if (change(type)) return;
        if (errno != EAGAIN && errno != EACCES) throw_errno("lock " + store.path_);
        threads_.unlock();
        if (deadline.passed()) {
          throw Timeout(fmt::format("another process kept {} locked for {:g} s", store.path_, seconds(timeout)));
        }
      }
    }
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() { change(F_UNLCK); }

   private:
    bool change(short type) const {
      struct flock whole {};
      whole.l_type = type;
      return fcntl(store_.file_.get(), F_OFD_SETLK, &whole) == 0;
    }

    FileStore& store_;
    std::unique_lock<std::mutex> threads_;
  };

  [[noreturn]] void refuse(std::string_view reason) const {
    throw InvalidArgument(fmt::format("cannot use {:?} as a store: {}", path_, reason));
  }

  struct stat status() const {
    struct stat result {};
    checked(fstat(file_.get(), &result), "examine the store's file");
    return result;
  }

  std::string read(std::size_t offset, std::size_t count) const {
    std::string bytes(count, '\0');
    bytes.resize(checked(pread(file_.get(), bytes.data(), count, static_cast<off_t>(offset)), "read the store's file"));
    return bytes;
  }

  void append(std::string_view bytes) {
    checked(ftruncate(file_.get(), static_cast<off_t>(end_)), "write " + path_);
    for (std::size_t done = 0; done < bytes.size();) {
      done += checked(pwrite(file_.get(), &bytes[done], bytes.size() - done, static_cast<off_t>(end_ + done)),
                      "write " + path_);
    }
    end_ += bytes.size();
  }

  void put(const std::string& key, const std::string& value) {
    const RecordHeader header{static_cast<std::uint32_t>(key.size()), static_cast<std::uint32_t>(value.size())};
    append(std::string(reinterpret_cast<const char*>(&header), sizeof header) + key + value);
    data_[key] = value;
  }

  /// Reads the records that others have added.
  void catch_up() {
    const auto size = static_cast<std::size_t>(status().st_size);
    if (size < end_) refuse("it was cut short while in use");
    for (RecordHeader header{}; end_ + sizeof header <= size;) {
      read(end_, sizeof header).copy(reinterpret_cast<char*>(&header), sizeof header);
      if (header.key_bytes > max_key_bytes || header.value_bytes > max_value_bytes) refuse("it is damaged");
      const std::size_t length = header.key_bytes + header.value_bytes;
      const std::string record = read(end_ + sizeof header, length);
      if (record.size() < length) return;
      data_[record.substr(0, header.key_bytes)] = record.substr(header.key_bytes);
      end_ += sizeof header + length;
    }
  }

  ForkGuard fork_guard_;
  std::string path_;
  Descriptor file_;
  std::mutex mutex_;     // Guards all below.
  std::size_t end_ = 0;  // The file offset just past the last record that is in `data_`.
  std::unordered_map<std::string, std::string> data_;
};

}  // namespace
}  // namespace bootstrap

std::shared_ptr<Store> file_store(const std::string& path) { return std::make_shared<bootstrap::FileStore>(path); }

}  // namespace colligo
