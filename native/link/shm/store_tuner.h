// Chooses between plain and streaming stores for the long payloads that are written into a ring.
#pragma once

#include <algorithm>
#include <array>

#include "base/bytes.h"
#include "base/clock.h"

namespace shoal {

// If the reader shares a cache with the writer, plain stores are faster. If not, each store must first fetch
// its cache line from the reader, and streaming (non-temporal) stores are two or three times as fast. A
// virtual machine hides which case applies, and threads move. So in each period of writes, the first kSamples
// are timed with the current kind of store, and the next kSamples with the other kind.
class StoreTuner {
 public:
  static constexpr size_t kMinTimedSize = 16 * KiB;

  // Whether to stream the write that starts now.
  bool begin(size_t size) {
    if (size < kMinTimedSize) return false;
    if (writes_ >= kTimed) return streaming_;
    start_ = Clock::now();
    return writes_ < kSamples ? streaming_ : !streaming_;
  }

  void end(size_t size) {
    if (size < kMinTimedSize) return;
    if (writes_ < kTimed) costs_[writes_] = static_cast<float>((Clock::now() - start_).count() + 1) / size;
    if (++writes_ == kTimed) decide();
    if (writes_ == (remeasures_soon_ ? kPeriod / 16 : kPeriod)) writes_ = 0;
  }

 private:
  static constexpr unsigned kSamples = 3, kTimed = 2 * kSamples, kPeriod = 383;

  void decide() {
    std::sort(costs_.begin(), costs_.begin() + kSamples);
    std::sort(costs_.begin() + kSamples, costs_.end());
    const float current = costs_[kSamples / 2], other = costs_[kSamples + kSamples / 2];
    const float ratio = std::clamp((streaming_ ? current / other : other / current), 0.4f, 1.2f);
    smoothed_ratio_ += 0.3f * (ratio - smoothed_ratio_);
    // Streaming must win clearly, since it also sends the reader to memory.
    const float threshold = streaming_ ? 0.85f : 0.78f;
    streaming_ = smoothed_ratio_ < threshold;
    remeasures_soon_ = streaming_ ? ratio > 0.95f : ratio < 0.7f;
  }

  float smoothed_ratio_ = 1;  // the cost of streaming over that of plain stores
  bool streaming_ = false;
  bool remeasures_soon_ = false;  // the last measurement clearly disagreed with the choice
  unsigned writes_ = 0;           // in this period
  Time start_;
  std::array<float, kTimed> costs_{};
};

}  // namespace shoal
