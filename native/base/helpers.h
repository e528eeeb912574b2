// Helper threads, which share a long copy, reduction or socket transfer with the calling thread.
//
// The caller returns only when all the work has ended. So no helper touches a buffer between two calls, and
// cancelling or failing an operation needs no care for them.
#pragma once

#include <functional>

#include "base/bytes.h"

namespace shoal {

constexpr size_t kMaxThreads = 16;  // including the caller

// Calls `work(0)` to `work(count - 1)` on up to `count` threads. The work must neither throw nor block.
void run_with_helpers(size_t count, const std::function<void(size_t)>& work);

// Cuts `size` bytes into parts for up to `threads` threads, and calls `work(index, offset, size)` for each.
// The cuts are at cache lines, and so never inside an element.
void for_parts_in_parallel(size_t threads, size_t size, auto work) {
  constexpr size_t kMinPart = 64 * KiB;
  if (threads == 1 || size < 2 * kMinPart) return work(size_t{0}, size_t{0}, size);
  const size_t part = std::max(round_up(ceil_div(size, threads), 64), kMinPart);
  run_with_helpers(ceil_div(size, part),
                   [&](size_t index) { work(index, index * part, std::min(part, size - index * part)); });
}

}  // namespace shoal
