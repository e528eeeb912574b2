// A watchdog that raises a signal unless it is postponed in time. It counts ticks instead of reading a clock,
// so that a process which was stopped and continued does not look stuck.
#pragma once

#include <atomic>
#include <chrono>

#include "base/thread.h"

namespace shoal {

class Alarm {
 public:
  // The signal goes to the calling thread, which must not end while the alarm is set.
  static void start(int signal) {
    start_thread("shoal-alarm", [signal, target = pthread_self()] {
      while (true) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1000 / kTicksPerSecond));
        int left = ticks_left_;
        if (left > 0 && ticks_left_.compare_exchange_strong(left, left - 1) && left == 1) {
          pthread_kill(target, signal);
        }
      }
    }).detach();
  }

  // Sets the alarm to `seconds` from now. A value of 0 disables it.
  static void put_off(int seconds) { ticks_left_ = seconds * kTicksPerSecond; }

 private:
  static constexpr int kTicksPerSecond = 4;
  static inline std::atomic<int> ticks_left_ = 0;
};

}  // namespace shoal
