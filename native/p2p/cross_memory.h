// Copies straight between two processes of one host, by Linux's cross-memory attach.
#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <span>

#include "base/clock.h"

namespace shoal::p2p {

// A process id may be that of another namespace, or have passed to another program. So the agent keeps a
// random `mark` in its memory, which is looked for before a copy, unless it has only just been seen.
struct CrossMemory {
  static constexpr size_t kMaxParts = 1024;  // IOV_MAX

  // Each gives an errno, or 0. ESRCH means that the agent is not there.
  int probe() const;
  // The two lists have the same lengths.
  int copy(bool writing, std::span<const iovec> local, std::span<const iovec> remote) const;

  pid_t pid;
  uint64_t mark_address, mark;
  mutable Time seen{};  // used atomically
};

}  // namespace shoal::p2p
