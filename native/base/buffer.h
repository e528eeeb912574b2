// Memory from per-thread free lists, for what is allocated on every call.
#pragma once

#include <memory>

#include "base/bytes.h"

namespace shoal {

// The free lists are faster than malloc for small blocks, and avoid its page faults for large blocks. Any
// thread may give a block back.
void* take_block(size_t size);
void give_block(void* block, size_t size) noexcept;

// A base class for objects that are made and destroyed on every call.
struct Recycled {
  static void* operator new(size_t size) { return take_block(size); }
  static void operator delete(void* block, size_t size) { give_block(block, size); }
};

template <class T>
struct RecyclingAllocator {
  using value_type = T;
  RecyclingAllocator() = default;
  template <class U>
  RecyclingAllocator(const RecyclingAllocator<U>&) {}
  T* allocate(size_t count) { return static_cast<T*>(take_block(count * sizeof(T))); }
  void deallocate(T* block, size_t count) { give_block(block, count * sizeof(T)); }
  bool operator==(const RecyclingAllocator&) const = default;
};

template <class T>
std::shared_ptr<T> make_recycled(auto&&... arguments) {
  return std::allocate_shared<T>(RecyclingAllocator<T>(), std::forward<decltype(arguments)>(arguments)...);
}

// A fixed number of default-initialised items in a recycled block.
template <class T>
class Array {
 public:
  Array() = default;
  explicit Array(size_t size) : size_(size) {
    if (size == 0) return;
    items_ = static_cast<T*>(take_block(size * sizeof(T)));
    std::uninitialized_default_construct_n(items_, size);
  }
  Array(Array&& other) noexcept { swap(other); }
  Array& operator=(Array&& other) noexcept {
    Array(std::move(other)).swap(*this);
    return *this;
  }
  ~Array() {
    if (!items_) return;
    std::destroy_n(items_, size_);
    give_block(items_, size_ * sizeof(T));
  }

  T* data() const { return items_; }
  size_t size() const { return size_; }
  T& operator[](size_t index) const { return items_[index]; }
  T* begin() const { return items_; }
  T* end() const { return items_ + size_; }
  std::span<T> span() const { return {items_, size_}; }

 private:
  void swap(Array& other) noexcept {
    std::swap(items_, other.items_);
    std::swap(size_, other.size_);
  }

  T* items_ = nullptr;
  size_t size_ = 0;
};

// An Array for a coroutine's locals. It holds a few items itself, which spares short calls an allocation.
template <class T, size_t kInline>
class SmallArray {
 public:
  explicit SmallArray(size_t size) : size_(size) {
    items_ = static_cast<T*>(size <= kInline ? storage_ : take_block(size * sizeof(T)));
    std::uninitialized_default_construct_n(items_, size);
  }
  SmallArray(const SmallArray&) = delete;
  ~SmallArray() {
    std::destroy_n(items_, size_);
    if (size_ > kInline) give_block(items_, size_ * sizeof(T));
  }

  T* data() const { return items_; }
  T& operator[](size_t index) const { return items_[index]; }
  T* begin() const { return items_; }
  T* end() const { return items_ + size_; }
  std::span<T> span() const { return {items_, size_}; }

 private:
  alignas(T) std::byte storage_[kInline * sizeof(T)];
  T* items_;
  const size_t size_;
};

using Buffer = Array<std::byte>;

inline Buffer copy_of(ConstBytes bytes) {
  Buffer copy(bytes.size());
  std::ranges::copy(bytes, copy.data());
  return copy;
}

}  // namespace shoal
