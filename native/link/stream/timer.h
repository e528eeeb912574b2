// A timer that calls its handler from a Poller, and so also wakes a thread that sleeps on that Poller.
#pragma once

#include <sys/timerfd.h>

#include "base/clock.h"
#include "link/stream/poller.h"

namespace shoal {

class Timer {
 public:
  Timer(Poller& poller, std::function<void()> handler)
      : watch_(poller, descriptor_.number(), EPOLLIN, [this, handler] {
          expiry_ = Time::max();
          set(0s);  // This disarms the timer.
          handler();
        }) {}

  // If the timer is already set to an earlier time, that time stays.
  void expire_by(Time time) {
    if (time >= expiry_) return;
    expiry_ = time;
    set(std::max(time.time_since_epoch(), Duration(1)));  // 0 would disarm it
  }

 private:
  void set(Duration since_epoch) {
    const itimerspec once{.it_value = as_timespec(since_epoch)};
    timerfd_settime(descriptor_.number(), TFD_TIMER_ABSTIME, &once, nullptr);
  }

  Descriptor descriptor_{"create a timer",
                         [] { return timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK); }};
  Poller::Watch watch_;
  Time expiry_ = Time::max();
};

}  // namespace shoal
