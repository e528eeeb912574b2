// One direction of a shared-memory connection: a ring of frames with one writer and one reader.
//
// Positions count bytes from the ring's creation. A frame starts on a cache line and never wraps. Its first
// word is written last, and the writer zeroes the next frame's first word before that. So the reader polls
// the same cache line that brings it the data. The `tail` is the oldest position that the reader still needs.
//
// The memory is an anonymous memfd, which takes nothing from /dev/shm and is freed with the last process.
#pragma once

#include <atomic>

#include "base/descriptor.h"
#include "link/shm/single_copy.h"

namespace shoal {

class Ring {
 public:
  static constexpr size_t kLine = 64;
  static constexpr size_t kMaxPayloadSize = 64 * KiB;
  // Room for the largest frame, the skipped end of the ring, and the next frame's first word.
  static constexpr size_t kHeadroom = 2 * (kMaxPayloadSize + kLine) + kLine;
  // This word, in place of a frame, tells the reader to continue at the start of the ring.
  static constexpr uint64_t kWrap = ~uint64_t{0};

  struct Shared {
    alignas(128) std::atomic<uint64_t> tail;
    alignas(128) std::atomic<bool> reader_asleep;
    alignas(128) std::atomic<bool> writer_asleep;
    alignas(128) SharedCopy copy;
  };

  static Descriptor create(size_t capacity);
  explicit Ring(const Descriptor& memory);
  Ring(const Ring&) = delete;
  ~Ring();

  size_t capacity() const { return capacity_; }
  Shared& shared() const { return *reinterpret_cast<Shared*>(mapping_); }
  size_t offset(uint64_t position) const { return position & (capacity_ - 1); }
  std::byte* at(uint64_t position) const { return mapping_ + kHeaderSize + offset(position); }
  std::atomic_ref<uint64_t> first_word(uint64_t position) const {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(at(position)));
  }

  // A short payload follows its header directly. A long one starts on a cache line, for the SIMD kernels.
  static size_t payload_offset(size_t size) { return size <= 256 ? sizeof(Frame) : kLine; }
  static size_t footprint(size_t size) { return round_up(payload_offset(size) + size, kLine); }

 private:
  static constexpr size_t kHeaderSize = 4 * KiB;
  static_assert(sizeof(Shared) <= kHeaderSize);
  std::byte* mapping_;
  size_t capacity_;
};

}  // namespace shoal
