// A mutex whose holder can see that other threads wait for it, and let them in between two pieces of work.
#pragma once

#include <sched.h>

#include <atomic>
#include <mutex>

namespace shoal {

class FairMutex {
 public:
  void lock() {
    if (mutex_.try_lock()) return;
    ++waiters_;
    mutex_.lock();
    --waiters_;
  }
  void unlock() { mutex_.unlock(); }

  void yield_to_waiters() {
    if (waiters_.load(std::memory_order_relaxed) == 0) return;
    mutex_.unlock();
    for (int tries = 0; tries < 1000 && waiters_ > 0; ++tries) sched_yield();
    lock();
  }

 private:
  std::mutex mutex_;
  std::atomic<int> waiters_ = 0;
};

}  // namespace shoal
