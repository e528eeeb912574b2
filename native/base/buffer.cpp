#include "base/buffer.h"

#include <array>
#include <bit>
#include <new>

namespace shoal {
namespace {

constexpr std::align_val_t kAlignment{64};
#if defined(__SANITIZE_ADDRESS__)
constexpr size_t kLargestKept = 0;  // Recycling would hide use after free.
#else
constexpr size_t kLargestKept = 4 * MiB;
#endif
constexpr size_t kMaxKept = 16 * MiB;

struct Spare {
  Spare* next;
};

struct Shelves {
  std::array<Spare*, 23> by_power{};
  size_t kept = 0;
  bool in_use = false;
  bool closed = false;
};
thread_local Shelves shelves;

// Apart from Shelves so that those stay valid for destructors that run later in the thread's exit.
struct Sweeper {
  ~Sweeper() {
    shelves.closed = true;
    for (Spare*& shelf : shelves.by_power) {
      while (Spare* spare = shelf) {
        shelf = spare->next;
        ::operator delete(spare, kAlignment);
      }
    }
  }
};

int power_for(size_t size) { return std::bit_width(std::max<size_t>(size, 64) - 1); }

}  // namespace

void* take_block(size_t size) {
  if (size > kLargestKept) return ::operator new(size, kAlignment);
  const int power = power_for(size);
  Shelves& mine = shelves;
  Spare* spare = mine.by_power[power];
  if (!spare) return ::operator new(size_t{1} << power, kAlignment);
  mine.by_power[power] = spare->next;
  mine.kept -= size_t{1} << power;
  return spare;
}

void give_block(void* block, size_t size) noexcept {
  Shelves& mine = shelves;
  if (size > kLargestKept || mine.kept >= kMaxKept || mine.closed) {
    return ::operator delete(block, kAlignment);
  }
  if (!mine.in_use) {
    thread_local Sweeper sweeper;
    mine.in_use = true;
  }
  const int power = power_for(size);
  mine.by_power[power] = new (block) Spare{mine.by_power[power]};
  mine.kept += size_t{1} << power;
}

}  // namespace shoal
