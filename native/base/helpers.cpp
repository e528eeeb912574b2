#include "base/helpers.h"

#include <sched.h>

#include <atomic>
#include <mutex>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/thread.h"

namespace shoal {
namespace {

// A long operation brings new work this soon, and waking a thread takes about as long as one part.
constexpr Duration kSpin = 200us;

class Pool {
 public:
  void run(size_t count, const std::function<void(size_t)>& work) {
    const std::unique_lock lock(in_use_, std::try_to_lock);
    if (!lock) {
      for (size_t index = 0; index < count; ++index) work(index);
      return;
    }
    for (; helpers_ + 1 < count; ++helpers_) start_thread("shoal-helper", [this] { serve(); }).detach();
    work_ = &work;
    unfinished_ = count;
    unclaimed_ = count;
    unclaimed_.notify_all();
    work_on_unclaimed();  // The caller also takes the parts of helpers that are late.
    while (unfinished_ > 0) sched_yield();
  }

 private:
  void work_on_unclaimed() {
    for (int left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      (*work_)(--left);
      --unfinished_;
    }
  }

  void serve() {
    for (;; work_on_unclaimed()) {
      for (const Time end = Clock::now() + kSpin; unclaimed_ == 0 && Clock::now() < end;) sched_yield();
      unclaimed_.wait(0);
    }
  }

  std::mutex in_use_;
  size_t helpers_ = 0;
  const std::function<void(size_t)>* work_ = nullptr;
  std::atomic<int> unclaimed_ = 0, unfinished_ = 0;
};

}  // namespace

void run_with_helpers(size_t count, const std::function<void(size_t)>& work) {
  one_per_process<Pool>().run(count, work);
}

}  // namespace shoal
