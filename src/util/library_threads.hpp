// Header-only, because plugins compile their own `start_thread`.
#pragma once

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace colligo {

/// `gettid`, which glibc has only from 2.30.
inline pid_t kernel_thread_id() { return static_cast<pid_t>(syscall(SYS_gettid)); }

/// Marks the calling thread as one of the library's while it exists. A thread's name would not do, because threads that
/// a callback starts inherit it.
class LibraryThreadMark {
 public:
  LibraryThreadMark() {
    const std::lock_guard lock(marks().mutex);
    marks().threads.insert(kernel_thread_id());
  }
  ~LibraryThreadMark() {
    const std::lock_guard lock(marks().mutex);
    marks().threads.erase(kernel_thread_id());
  }
  LibraryThreadMark(const LibraryThreadMark&) = delete;

  static bool is_on(pid_t thread) {
    const std::lock_guard lock(marks().mutex);
    return marks().threads.contains(thread);
  }

 private:
  struct Marks {
    std::mutex mutex;  // Held across a fork, so that the child finds it free.
    std::set<pid_t> threads;
  };

  static Marks& marks() {
    static Marks* const all = [] {
      const auto clear = [] {
        marks().threads.clear();
        marks().mutex.unlock();
      };
      pthread_atfork([] { marks().mutex.lock(); }, [] { marks().mutex.unlock(); }, clear);
      return new Marks;  // Never destroyed: threads may end while the process exits.
    }();
    return *all;
  }
};

}  // namespace colligo
