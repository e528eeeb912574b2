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

// Decides when a thread that finds nothing to do should stop polling.
class Spinner {
 public:
  Spinner(Duration budget, bool crowded) : budget_(budget), crowded_(crowded) {}

  void reset() {
    polls_ = 0;
    spent_ = false;
  }

  bool keep_polling() {
    if (spent_) return false;
    ++polls_;
    if (crowded_) {
      sched_yield();
      spent_ = polls_ == kCrowdedYields;
    } else if (polls_ % kPollsPerYield == 0) {
      const Time before = Clock::now();
      if (polls_ == kPollsPerYield) since_ = before;
      sched_yield();
      // A long yield means a shared core, perhaps with the awaited rank. Waking from sleep finds a free one.
      spent_ = before - since_ > budget_ || Clock::now() - before > kLongYield;
    } else {
      relax();
    }
    return true;
  }

 private:
  static constexpr unsigned kPollsPerYield = 64;
  static constexpr unsigned kCrowdedYields = 32;
  static constexpr Duration kLongYield = std::chrono::microseconds(10);
  bool spent_ = false;
  const Duration budget_;
  const bool crowded_;
  unsigned polls_ = 0;
  Time since_;
};

}  // namespace shoal
