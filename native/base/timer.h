#pragma once

#include <poll.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <span>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/error.h"

namespace shoal {

inline timespec as_timespec(Duration span) {
  const auto nanoseconds = std::chrono::nanoseconds(std::max(span, Duration(0))).count();
  return {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
}

inline int poll_for(std::span<pollfd> descriptors, Duration most) {
  const timespec limit = as_timespec(most);
  return ppoll(descriptors.data(), descriptors.size(), &limit, nullptr);
}

// A descriptor that is readable from a given time until it is cleared.
class Timer {
 public:
  Timer() : descriptor_([] { return timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK); }) {
    if (!descriptor_) throw_errno("create a timer");
  }

  int number() const { return descriptor_.number(); }

  // An earlier time that has been set stays.
  void ring_by(Time time) {
    if (time >= rings_) return;
    rings_ = time;
    set(std::max(time.time_since_epoch(), Duration(1)));
  }

  void clear() {
    rings_ = Time::max();
    set({});
  }

 private:
  void set(Duration since_epoch) {
    const itimerspec once{.it_value = as_timespec(since_epoch)};
    timerfd_settime(number(), TFD_TIMER_ABSTIME, &once, nullptr);
  }

  Descriptor descriptor_;
  Time rings_ = Time::max();
};

}  // namespace shoal
