// A smoothed round-trip time and its deviation, as in RFC 6298.
#pragma once

#include <algorithm>
#include <utility>

#include "base/clock.h"

namespace shoal::spray {

struct RoundTrip {
  void add(Duration sample) {
    if (min == Duration::max()) smooth = sample, deviation = sample / 2;
    min = std::min(min, latest = sample);
    deviation += (std::chrono::abs(sample - smooth) - deviation) / 4;
    smooth += (sample - smooth) / 8;
  }

  Duration smooth = 10ms, deviation = 5ms, min = Duration::max(), latest = smooth;
};

}  // namespace shoal::spray
