#include "base/buffer.h"

#include <array>
#include <bit>
#include <new>

namespace shoal {
namespace {

constexpr std::align_val_t kAlignment{64};
#if defined(__SANITIZE_ADDRESS__)
constexpr size_t kMaxCachedBlock = 0;  // Recycling would hide use after free.
#else
constexpr size_t kMaxCachedBlock = 4 * MiB;
#endif
constexpr size_t kMaxCachedBytes = 16 * MiB;

struct FreeBlock {
  FreeBlock* next;
};

struct FreeLists {
  std::array<FreeBlock*, 23> by_power{};  // list i has blocks of 2^i bytes
  size_t cached_bytes = 0;
  bool has_cleanup = false;
  bool closed = false;
};
thread_local FreeLists free_lists;

// Empties the lists when their thread exits. FreeLists has no destructor, because later destructors use it.
struct Cleanup {
  ~Cleanup() {
    free_lists.closed = true;
    for (FreeBlock*& list : free_lists.by_power) {
      while (FreeBlock* block = list) {
        list = block->next;
        ::operator delete(block, kAlignment);
      }
    }
  }
};

int power_for(size_t size) { return std::bit_width(std::max<size_t>(size, 64) - 1); }

}  // namespace

void* take_block(size_t size) {
  if (size > kMaxCachedBlock) return ::operator new(size, kAlignment);
  const int power = power_for(size);
  FreeLists& lists = free_lists;
  FreeBlock* block = lists.by_power[power];
  if (!block) return ::operator new(size_t{1} << power, kAlignment);
  lists.by_power[power] = block->next;
  lists.cached_bytes -= size_t{1} << power;
  return block;
}

void give_block(void* block, size_t size) noexcept {
  FreeLists& lists = free_lists;
  if (size > kMaxCachedBlock || lists.cached_bytes >= kMaxCachedBytes || lists.closed) {
    return ::operator delete(block, kAlignment);
  }
  if (!lists.has_cleanup) {
    thread_local Cleanup cleanup;
    lists.has_cleanup = true;
  }
  const int power = power_for(size);
  lists.by_power[power] = new (block) FreeBlock{lists.by_power[power]};
  lists.cached_bytes += size_t{1} << power;
}

}  // namespace shoal
