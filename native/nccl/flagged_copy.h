// The copy into a receive buffer that a GPU polls, as it does under NCCL's LL and LL128 protocols.
//
// LL puts a flag in every 8-byte *word*, so a word must appear whole. LL128 makes the last word of every
// 128-byte *line* a flag, which must appear after the rest of its line. memcpy() promises neither.
#pragma once

#include <atomic>

#include "base/buffer.h"

namespace shoal::nccl {

inline void copy_flags_last(std::byte* to, ConstBytes from) {
  using Word [[gnu::aligned(1), gnu::may_alias]] = uint64_t;
  constexpr size_t kWordsPerLine = 128 / sizeof(Word), kFlag = kWordsPerLine - 1;
  const size_t count = from.size() / sizeof(Word);
  const Word* source = reinterpret_cast<const Word*>(from.data());
  volatile Word* target = reinterpret_cast<Word*>(to);
  for (size_t index = 0; index < count; ++index) {
    if (index % kWordsPerLine != kFlag) target[index] = source[index];
  }
  for (size_t at = count * sizeof(Word); at < from.size(); ++at) to[at] = from[at];
#ifdef __aarch64__
  asm volatile("dmb oshst" ::: "memory");  // C++'s fences order stores only for other CPUs.
#else
  std::atomic_thread_fence(std::memory_order_release);
#endif
  for (size_t index = kFlag; index < count; index += kWordsPerLine) target[index] = source[index];
}

}  // namespace shoal::nccl
