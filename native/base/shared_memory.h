// Memory for the application's buffers that the other processes of a host can map, and so read without a
// copy.
//
// All of a process's blocks lie in one sparse memfd, its *arena*. No part of the arena is used for a second
// block, so another process's mapping of a block never goes stale.
#pragma once

#include <memory>

#include "base/bytes.h"
#include "base/clock.h"

namespace shoal {

// Where some bytes lie in a process's arena.
struct SharedAddress {
  uint64_t arena = 0;  // a random id, or 0 if the bytes are not shared
  int32_t pid = 0, descriptor = 0;
  uint64_t block_start = 0, block_size = 0;
  uint64_t offset = 0, size = 0;  // within the block
};

// Returns null if the kernel refuses.
std::shared_ptr<std::byte> allocate_shared_memory(size_t size);
// Freed blocks, and the mappings of other processes' blocks, stay until a call of this finds them long
// unused.
void release_unused_shared_memory(Time now);
SharedAddress shared_address_of(ConstBytes bytes);
// Maps the bytes for reading. It returns null if their process is out of reach, as in another pid namespace.
std::shared_ptr<const std::byte> map_shared_memory(const SharedAddress& address);

}  // namespace shoal
