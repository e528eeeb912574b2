// Decides when a thread that finds nothing to do should stop polling and sleep.
#pragma once

#include <sched.h>

#include "base/clock.h"

namespace shoal {

// Leaves the core's resources to its other hardware thread, which may be the awaited rank.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("isb");
#endif
}

class Spinner {
 public:
  // `budget` is how long to poll; with zero, never. If ranks outnumber cores, the thread yields a few times
  // instead.
  Spinner(Duration budget, bool oversubscribed) : budget_(budget), oversubscribed_(oversubscribed) {}

  void reset() {
    polls_ = 0;
    must_sleep_ = false;
  }

  void stop() { must_sleep_ = true; }
  bool has_stopped() const { return must_sleep_; }

  bool keep_polling() {
    if (must_sleep_ || budget_ == Duration::zero()) return false;
    ++polls_;
    if (oversubscribed_) {
      sched_yield();
      must_sleep_ = polls_ >= kOversubscribedYields;
    } else if (polls_ % kPollsPerYield == 0) {
      const Time before = Clock::now();
      if (polls_ == kPollsPerYield) since_ = before;
      sched_yield();
      // A long yield means that the core is shared, perhaps with the awaited rank. Then it is better to
      // sleep, since the kernel may wake this thread on a free core.
      must_sleep_ = before - since_ > budget_ || Clock::now() - before > kLongYield;
    } else {
      relax();
    }
    return true;
  }

 private:
  static constexpr unsigned kPollsPerYield = 64;
  static constexpr unsigned kOversubscribedYields = 32;
  static constexpr Duration kLongYield = 10us;
  bool must_sleep_ = false;
  const Duration budget_;
  const bool oversubscribed_;
  unsigned polls_ = 0;
  Time since_;
};

}  // namespace shoal
