#include "base/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <map>
#include <mutex>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/error.h"
#include "base/secret.h"

namespace shoal {
namespace {

// FSDP allocates for every call, and a new block's page faults take longer than the call. So free blocks and
// the mappings of other processes' blocks are kept, until they have not been used for this long.
constexpr Duration kKeepTime = 10s;
constexpr size_t kMaxFreeBlocks = 16;
constexpr size_t kGranularity = 64 * KiB;  // a multiple of every page size

std::string arena_name(uint64_t id) { return concat("shoal-arena-", id); }

class Arena {
 public:
  std::shared_ptr<std::byte> allocate(size_t size) {
    // The kernel would not refuse such a file, but kill the process once it fills the pages.
    if (size / sysconf(_SC_PAGESIZE) > static_cast<size_t>(sysconf(_SC_PHYS_PAGES))) return nullptr;
    std::lock_guard lock(mutex_);
    std::byte* data = reuse(size);
    if (!data) data = grow(round_up(size, kGranularity));
    if (!data) return nullptr;
    return {data, [this](std::byte* block) { release(block); }};
  }

  SharedAddress address_of(ConstBytes bytes) {
    std::lock_guard lock(mutex_);
    auto found = blocks_.upper_bound(bytes.data());
    if (found == blocks_.begin()) return {};
    const auto& [data, block] = *--found;
    const size_t offset = bytes.data() - data;
    if (offset + bytes.size() > block.size) return {};
    return {id_, getpid(), file_.number(), block.start, block.size, offset, bytes.size()};
  }

  std::shared_ptr<const std::byte> map(const SharedAddress& address) {
    std::lock_guard lock(mutex_);
    Mapping& mapping = mappings_[{address.arena, address.block_start}];
    if (!mapping.data) mapping = {map_block(address), address.block_size};
    mapping.used = Clock::now();
    if (!mapping.data || address.offset > mapping.size || address.size > mapping.size - address.offset)
      return nullptr;
    return {mapping.data, mapping.data.get() + address.offset};
  }

  void release_unused(Time now) {
    std::lock_guard lock(mutex_);
    while (!free_.empty() && now - free_.front().since > kKeepTime) drop_oldest_free();
    std::erase_if(mappings_, [&](const auto& entry) { return now - entry.second.used > kKeepTime; });
  }

 private:
  struct Block {
    uint64_t start, size;
  };
  struct Free {
    std::byte* data;
    Time since;
  };
  struct Mapping {
    std::shared_ptr<const std::byte> data;
    size_t size = 0;
    Time used;
  };

  // Takes the smallest free block that fits, unless it is more than twice as large as needed.
  std::byte* reuse(size_t size) {
    const auto excess = [&](const Free& free) {
      return blocks_[free.data].size - size;
    };  // huge if too small
    const auto best = std::ranges::min_element(free_, {}, excess);
    if (best == free_.end() || excess(*best) > size) return nullptr;
    std::byte* const data = best->data;
    free_.erase(best);
    return data;
  }

  std::byte* grow(size_t size) {
    if (!file_) file_ = Descriptor([&] { return memfd_create(arena_name(id_).c_str(), MFD_CLOEXEC); });
    if (!file_ || ftruncate(file_.number(), end_ + size) != 0) return nullptr;
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_.number(), end_);
    if (data == MAP_FAILED) return nullptr;
    madvise(data, size, MADV_HUGEPAGE);
    blocks_[static_cast<std::byte*>(data)] = {std::exchange(end_, end_ + size), size};
    return static_cast<std::byte*>(data);
  }

  void release(std::byte* data) {
    if (guard_.is_inherited()) return;  // The memory is the parent's.
    std::lock_guard lock(mutex_);
    free_.push_back({data, Clock::now()});
    if (free_.size() > kMaxFreeBlocks) drop_oldest_free();
  }

  void drop_oldest_free() {
    const Block block = blocks_.extract(free_.front().data).mapped();
    munmap(free_.front().data, block.size);
    fallocate(file_.number(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, block.start, block.size);
    free_.erase(free_.begin());
  }

  static std::shared_ptr<const std::byte> map_block(const SharedAddress& address) {
    // The process id may mean another process here, so the file's name is checked before it is opened.
    const std::string path = concat("/proc/", address.pid, "/fd/", address.descriptor);
    std::error_code ignored;
    if (std::filesystem::read_symlink(path, ignored) != "/memfd:" + arena_name(address.arena) + " (deleted)")
      return nullptr;
    const Descriptor file([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC); });
    const size_t size = address.block_size;
    struct stat status;
    if (!file || fstat(file.number(), &status) != 0 ||
        address.block_start + size > static_cast<size_t>(status.st_size))
      return nullptr;
    void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.number(), address.block_start);
    if (data == MAP_FAILED) return nullptr;
    return {static_cast<std::byte*>(data), [size](std::byte* mapped) { munmap(mapped, size); }};
  }

  const ForkGuard guard_;
  const uint64_t id_ = random_secret()[0] | 1;
  std::mutex mutex_;
  Descriptor file_;
  uint64_t end_ = 0;
  std::map<const std::byte*, Block> blocks_;
  std::vector<Free> free_;                                     // the oldest first
  std::map<std::pair<uint64_t, uint64_t>, Mapping> mappings_;  // by arena and start
};

}  // namespace

std::shared_ptr<std::byte> allocate_shared_memory(size_t size) {
  return one_per_process<Arena>().allocate(size);
}

void release_unused_shared_memory(Time now) { one_per_process<Arena>().release_unused(now); }

SharedAddress shared_address_of(ConstBytes bytes) { return one_per_process<Arena>().address_of(bytes); }

std::shared_ptr<const std::byte> map_shared_memory(const SharedAddress& address) {
  return one_per_process<Arena>().map(address);
}

}  // namespace shoal
