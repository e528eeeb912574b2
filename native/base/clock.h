// The monotonic clock that all timeouts use.
#pragma once

#include <algorithm>
#include <chrono>

namespace shoal {

using namespace std::chrono_literals;

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

inline timespec as_timespec(Duration span) {
  const auto nanoseconds = std::chrono::nanoseconds(std::max(span, Duration(0))).count();
  return {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
}

}  // namespace shoal
