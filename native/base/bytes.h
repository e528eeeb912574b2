// Spans of bytes, sizes, and a hash function.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

namespace shoal {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

constexpr size_t KiB = 1024;
constexpr size_t MiB = 1024 * KiB;

// Returns up to `size` bytes from `offset` on, or an empty span if `offset` is past the end.
inline Bytes clip(Bytes whole, size_t offset, size_t size) {
  if (offset >= whole.size()) return {};
  return whole.subspan(offset, std::min(size, whole.size() - offset));
}

template <class T>
auto bytes_of(T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  return std::span(reinterpret_cast<Byte*>(&value), sizeof(T));
}

inline std::string_view as_chars(ConstBytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

constexpr size_t ceil_div(size_t value, size_t unit) { return (value + unit - 1) / unit; }
constexpr size_t round_up(size_t value, size_t unit) { return ceil_div(value, unit) * unit; }

// Folds `value` into a running hash, with splitmix64's finaliser.
constexpr uint64_t mix(uint64_t hash, uint64_t value) {
  uint64_t x = hash * 0x9e3779b97f4a7c15 + value + 1;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace shoal
