// Copies straight between two processes of one host, by Linux's cross-memory attach.
#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <span>

#include "base/clock.h"

namespace shoal {

// A process id may belong to another namespace, or have been reused by another program. So each process keeps
// a random `mark` in its memory. A peer reads it before a copy, unless it has only just done so.
struct CrossMemory {
  static constexpr size_t kMaxParts = 1024;  // IOV_MAX

  // probe() and copy() return an errno, or 0. ESRCH means that the process is not there.
  int probe() const;
  // The two lists have the same total size.
  int copy(bool is_write, std::span<const iovec> local, std::span<const iovec> remote) const;

  pid_t pid;
  uint64_t mark_address, mark;
  mutable Time seen{};  // when the mark was last read; used atomically
};

}  // namespace shoal
