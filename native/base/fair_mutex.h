#pragma once

#include <sched.h>

#include <atomic>
#include <mutex>

namespace shoal {

// A mutex whose holder can see that others want it, and step aside between two pieces of work.
class FairMutex {
 public:
  void lock() {
    if (mutex_.try_lock()) return;
    ++contenders_;
    mutex_.lock();
    --contenders_;
  }
  void unlock() { mutex_.unlock(); }

  void let_others_in() {
    if (contenders_.load(std::memory_order_relaxed) == 0) return;
    mutex_.unlock();
    for (int tries = 0; tries < 1000 && contenders_ > 0; ++tries) sched_yield();
    lock();
  }

 private:
  std::mutex mutex_;
  std::atomic<int> contenders_ = 0;
};

}  // namespace shoal
