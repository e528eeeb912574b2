// Chooses between a single copy and the ring for the long messages from one peer.
#pragma once

#include <array>

#include "base/bytes.h"
#include "base/clock.h"

namespace shoal {

// The ring takes two copies, but the kernel's single copy must first pin every page. Which is faster depends
// on the page size, on the kernel, and on whether the two cores share a cache. So the receiver times its part
// of both. Now and then it sends a short *sample* of a message the other way, to keep that figure current.
class CopyTuner {
 public:
  explicit CopyTuner(bool is_forced) : is_forced_(is_forced) {}

  // Returns how many of the `size` bytes of the next message on `channel` should take the single copy.
  size_t begin(uint64_t channel, size_t size) {
    if (is_forced_) return size;
    current_ = &by_size_[size >= kMinUncachedSize];
    // The ring costs its writer about as much as its reader.
    const bool prefers_single = current_->single.value < kRingCostOverRead * current_->ring.value;
    const bool takes_sample = current_->bytes_until_sample <= size || current_->messages < kFirstSamples;
    current_->bytes_until_sample = takes_sample ? kSamplePeriod : current_->bytes_until_sample - size;
    ++current_->messages;
    const size_t sample =
        takes_sample ? std::min(size >= kMinUncachedSize ? 4 * kSample : kSample, size / 2) : 0;
    const size_t single = prefers_single ? size - sample : sample;
    timed_channel_ = channel;
    ring_bytes_to_time_ = std::min(size - single, 4 * kSample);
    ring_bytes_ = 0;
    ring_time_ = {};
    return single;
  }

  void on_read(size_t size, Duration time) {
    if (current_ && size >= kSample / 2) current_->single.add(size, time);
  }

  bool times_frames_of(uint64_t channel) const {
    return ring_bytes_ < ring_bytes_to_time_ && channel == timed_channel_;
  }
  void on_frame(size_t size, Duration time) {
    ring_time_ += time;
    if ((ring_bytes_ += size) >= ring_bytes_to_time_) current_->ring.add(ring_bytes_, ring_time_);
  }

 private:
  static constexpr size_t kMinUncachedSize = 4 * MiB;
  static constexpr size_t kSample = 256 * KiB, kSamplePeriod = 16 * MiB;
  static constexpr unsigned kFirstSamples = 3;
  static constexpr float kRingCostOverRead = 1.8f;

  // A moving average of the time per byte. It rises slowly, since a thread may be interrupted while timed.
  struct Cost {
    void add(size_t size, Duration time) {
      const float latest = static_cast<float>(time.count()) / size;
      value = value == 0 ? latest : (value + std::min(latest, 1.5f * value)) / 2;
    }
    float value = 0;
  };
  struct Costs {
    Cost single, ring;
    size_t bytes_until_sample = 0;
    uint64_t messages = 0;
  };

  const bool is_forced_;
  std::array<Costs, 2> by_size_;
  Costs* current_ = nullptr;
  uint64_t timed_channel_ = 0;
  size_t ring_bytes_to_time_ = 0, ring_bytes_ = 0;
  Duration ring_time_{};
};

}  // namespace shoal
