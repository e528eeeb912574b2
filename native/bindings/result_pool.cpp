// A pool of host memory for the results of shoal.ep, because faulting in fresh pages takes longer than the
// exchange itself. A block is reused only after the last tensor that uses it is freed. The GIL guards the
// pool.
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "bindings/module.h"

namespace shoal {
namespace {

constexpr size_t kMaxFreeBlocks = 8, kHugePage = 2 * MiB;

class Block {
 public:
  // The next batch may be a little larger, and pages that are never touched cost nothing.
  Block(size_t size, bool is_sparse) : capacity(size + size / 4) {
    if (mapping_ == MAP_FAILED) throw_errno("allocate a result");
    // A huge page that the result fills only in part would waste memory.
    madvise(mapping_, length_, MADV_NOHUGEPAGE);
    if (!is_sparse) madvise(data(), size / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  Block(const Block&) = delete;
  ~Block() { munmap(mapping_, length_); }

  void* data() const {
    return reinterpret_cast<void*>(round_up(reinterpret_cast<size_t>(mapping_), kHugePage));
  }

  const size_t capacity;

 private:
  const size_t length_ = capacity + kHugePage;
  void* const mapping_ = mmap(nullptr, length_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
};

using FreeBlocks = std::vector<std::unique_ptr<Block>>;  // the most recently freed first

struct Lease {
  ~Lease() {
    const std::shared_ptr<FreeBlocks> free = home.lock();
    if (!free) return;
    if (free->size() == kMaxFreeBlocks) free->pop_back();
    free->insert(free->begin(), std::move(block));
  }

  std::unique_ptr<Block> block;
  std::weak_ptr<FreeBlocks> home;
};

class ResultPool {
 public:
  // Returns an uninitialized tensor for torch.from_dlpack().
  nb::ndarray<> empty(const std::vector<size_t>& shape, int dtype, bool is_sparse) {
    size_t size = info(Dtype(dtype)).size;
    for (size_t length : shape) size *= length;
    auto* lease = new Lease{take(size, is_sparse), free_};
    const nb::capsule owner(lease, [](void* held) noexcept { delete static_cast<Lease*>(held); });
    return {lease->block->data(),          shape.size(),          shape.data(), owner, nullptr,
            dlpack_dtype_of(Dtype(dtype)), nb::device::cpu::value};
  }

 private:
  std::unique_ptr<Block> take(size_t size, bool is_sparse) {
    // A block that is too small wraps around to a huge excess.
    const auto excess = [&](const auto& block) { return block->capacity - size; };
    const auto best = std::ranges::min_element(*free_, {}, excess);
    if (best == free_->end() || excess(*best) > size) return std::make_unique<Block>(size, is_sparse);
    std::unique_ptr<Block> block = std::move(*best);
    free_->erase(best);
    return block;
  }

  const std::shared_ptr<FreeBlocks> free_ = std::make_shared<FreeBlocks>();
};

}  // namespace

void bind_result_pool(nb::module_& module) {
  nb::class_<ResultPool>(module, "ResultPool").def(nb::init<>()).def("empty", &ResultPool::empty);
}

}  // namespace shoal
