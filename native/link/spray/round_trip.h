#pragma once

#include <algorithm>
#include <utility>

#include "base/clock.h"

namespace shoal::spray {

using namespace std::chrono_literals;

// A smoothed time and its spread, as in RFC 6298.
struct RoundTrip {
  void add(Duration sample) {
    if (least == Duration::max()) smooth = sample, spread = sample / 2;
    least = std::min(least, sample);
    spread += (std::chrono::abs(sample - smooth) - spread) / 4;
    smooth += (sample - smooth) / 8;
  }

  Duration smooth = 10ms, spread = 5ms, least = Duration::max();
};

}  // namespace shoal::spray
