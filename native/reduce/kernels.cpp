// Compiled once per SIMD level, with SHOAL_LEVEL naming its one outside symbol.
#include <type_traits>

#include "reduce/kernel.h"
#include "reduce/lanes.h"
#include "reduce/quantize.h"
#include "reduce/row_sum.h"

namespace shoal {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kPage = 4096;
// Hardware prefetchers stop at every page, so the loops prefetch for themselves: this far from another core.
constexpr size_t kAhead = 1024;

// For a source in memory. One early touch of each page gets its address translated in time.
[[gnu::always_inline]] inline void prefetch_from_memory(const std::byte* from, size_t offset) {
  __builtin_prefetch(from + offset + kPage, 0, 2);
  if (offset % kPage < kLine) __builtin_prefetch(from + offset + 4 * kPage, 0, 2);
}

template <class T, Reduction kHow>
Vector<T> combine(Vector<T> a, Vector<T> b) {
  if constexpr (std::is_integral_v<T> && (kHow == Reduction::sum || kHow == Reduction::product)) {
    using Wrapping = Vector<std::make_unsigned_t<T>>;
    return (Vector<T>)(kHow == Reduction::sum ? (Wrapping)a + (Wrapping)b : (Wrapping)a * (Wrapping)b);
  } else if constexpr (kHow == Reduction::sum) {
    return a + b;
  } else if constexpr (kHow == Reduction::product) {
    return a * b;
  } else if constexpr (kHow == Reduction::min) {
    return ((b < a) | (b != b)) ? b : a;
  } else if constexpr (kHow == Reduction::max) {
    return ((b > a) | (b != b)) ? b : a;
  } else if constexpr (kHow == Reduction::band) {
    return a & b;
  } else if constexpr (kHow == Reduction::bor) {
    return a | b;
  } else {
    return a ^ b;
  }
}

template <class T>
Vector<T> divide(Vector<T> value, int divisor) {
  if constexpr (std::is_floating_point_v<T>) {
    return value / static_cast<T>(divisor);
  } else {
    // The divisor may not fit T.
    using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
    for (size_t lane = 0; lane < kWidth / sizeof(T); ++lane) value[lane] = Wide{value[lane]} / Wide(divisor);
    return value;
  }
}

// Reduces the kWidth bytes that `source(0)` to `source(count - 1)` point to. The `witness` adds up all
// results, and so is NaN if any was.
template <class Format, Reduction kHow, class Source, class Witness>
[[gnu::always_inline]] inline void reduce_vector(std::byte* to, size_t count, int divisor, Source source,
                                                 Witness& witness) {
  using T = Format::Element;
  Vector<T> total[Format::kParts], next[Format::kParts];
  Format::load(source(0), total);
  for (size_t index = 1; index < count; ++index) {
    Format::load(source(index), next);
    for (int part = 0; part < Format::kParts; ++part) total[part] = combine<T, kHow>(total[part], next[part]);
  }
  for (Vector<T>& value : total) {
    if (kHow == Reduction::sum && divisor != 1) value = divide<T>(value, divisor);
  }
  if constexpr (std::is_floating_point_v<T>)
    witness += Format::kParts == 1 ? total[0] : total[0] + total[Format::kParts - 1];
  Format::store(to, total);
}

// Which NaN's payload survives depends on the CPU and on the compiler's order of operands.
template <class Format, class T = Format::Element>
void make_nans_canonical(std::byte* results, size_t size) {
  for (size_t at = 0; at < size; at += kWidth) {
    const size_t part = size - at < kWidth ? size - at : kWidth;
    std::byte padded[kWidth] = {};
    Vector<T> values[Format::kParts];
    __builtin_memcpy(padded, results + at, part);
    Format::load(padded, values);
    for (Vector<T>& value : values) value = value != value ? Vector<T>{} + T(__builtin_nan("")) : value;
    Format::store(padded, values);
    __builtin_memcpy(results + at, padded, part);
  }
}

void stream_copy(std::byte* to, const std::byte* from, size_t size) {
  const size_t misaligned = -reinterpret_cast<uintptr_t>(to) % kLine;
  size_t at = misaligned < size ? misaligned : size;
  if (at > 0) __builtin_memcpy(to, from, at);
  for (; at + kLine <= size; at += kLine) {
    prefetch_from_memory(from, at);
    for (size_t step = 0; step < kLine; step += kWidth) stream(to + at + step, read<Words>(from + at + step));
  }
  if (at < size) __builtin_memcpy(to + at, from + at, size - at);
  end_streaming();
}

enum class Carrying { nothing, plain, streaming };

template <class Format, Reduction kHow, Carrying kCarrying, class Source, class Witness>
[[gnu::always_inline]] inline void reduce_lines(const KernelJob& job, size_t count, int divisor,
                                                Source source, Witness& witness) {
  std::byte* const to = job.to;
  const Carry carry = job.carry;
  for (size_t line = 0, end = job.size / kLine * kLine; line < end; line += kLine) {
    for (size_t index = 0; index < count; ++index) {
      if constexpr (kCarrying == Carrying::nothing) __builtin_prefetch(source(index) + line + kPage, 0, 2);
      __builtin_prefetch(source(index) + line + kAhead);
    }
    if constexpr (kCarrying != Carrying::nothing) prefetch_from_memory(carry.from, line);
    if constexpr (kCarrying == Carrying::plain) __builtin_prefetch(carry.to + line + kAhead, 1);
#pragma GCC unroll 4
    for (size_t step = 0; step < kLine; step += kWidth) {
      const size_t at = line + step;
      if constexpr (kCarrying == Carrying::plain) write(carry.to + at, read<Words>(carry.from + at));
      if constexpr (kCarrying == Carrying::streaming) stream(carry.to + at, read<Words>(carry.from + at));
      reduce_vector<Format, kHow>(
          to + at, count, divisor, [=](size_t index) { return source(index) + at; }, witness);
    }
  }
}

template <class Format, Reduction kHow, class Source, class Witness>
[[gnu::always_inline]] inline void reduce_and_carry(const KernelJob& job, size_t count, int divisor,
                                                    Source source, Witness& witness) {
  const Carry& carry = job.carry;
  // Only sums are common enough to be worth three loops each, and not those of float8.
  constexpr bool kFuses = kHow == Reduction::sum && Format::kParts <= 2;
  size_t carried = 0;
  if (!kFuses || !carry.to) {
    reduce_lines<Format, kHow, Carrying::nothing>(job, count, divisor, source, witness);
  } else if constexpr (kFuses) {
    carried = job.size / kLine * kLine;
    carry.streaming ? reduce_lines<Format, kHow, Carrying::streaming>(job, count, divisor, source, witness)
                    : reduce_lines<Format, kHow, Carrying::plain>(job, count, divisor, source, witness);
  }
  if (!carry.to) return;
  if (carry.streaming) return stream_copy(carry.to + carried, carry.from + carried, job.size - carried);
  __builtin_memcpy(carry.to + carried, carry.from + carried, job.size - carried);
}

template <class Format, Reduction kHow>
void kernel(const KernelJob& job) {
  using T = Format::Element;
  Vector<T> witness{};
  if (kHow == Reduction::sum && job.source_count == 2 && job.divisor == 1) {
    const std::byte *first = job.sources[0], *second = job.sources[1];
    reduce_and_carry<Format, kHow>(
        job, 2, 1, [=](size_t index) { return index == 0 ? first : second; }, witness);
  } else {
    const std::byte* const* sources = job.sources;
    reduce_and_carry<Format, kHow>(
        job, job.source_count, job.divisor, [=](size_t index) { return sources[index]; }, witness);
  }
  // The last bytes take the same vector code, padded with zeros.
  for (size_t at = job.size / kLine * kLine; at < job.size; at += kWidth) {
    const size_t size = job.size - at < kWidth ? job.size - at : kWidth;
    std::byte padded[kWidth] = {}, result[kWidth];
    reduce_vector<Format, kHow>(
        result, job.source_count, job.divisor,
        [&](size_t index) {
          __builtin_memcpy(padded, job.sources[index] + at, size);
          return padded;
        },
        witness);
    __builtin_memcpy(job.to + at, result, size);
  }
  if constexpr (std::is_floating_point_v<T>) {
    for (size_t lane = 0; lane < kWidth / sizeof(T); ++lane) {
      if (witness[lane] != witness[lane]) return make_nans_canonical<Format>(job.to, job.size);
    }
  }
}

template <class Format>
Kernel find_complex(Reduction how) {
  return how == Reduction::sum || how == Reduction::avg ? kernel<Format, Reduction::sum> : nullptr;
}

template <class Format>
Kernel find_real(Reduction how) {
  if (how == Reduction::product) return kernel<Format, Reduction::product>;
  if (how == Reduction::min) return kernel<Format, Reduction::min>;
  if (how == Reduction::max) return kernel<Format, Reduction::max>;
  return find_complex<Format>(how);
}

template <class Format>
Kernel find_bitwise(Reduction how) {
  if (how == Reduction::band) return kernel<Format, Reduction::band>;
  if (how == Reduction::bor) return kernel<Format, Reduction::bor>;
  return how == Reduction::bxor ? kernel<Format, Reduction::bxor> : nullptr;
}

template <class T>
Kernel find_integer(Reduction how) {
  const Kernel bitwise = find_bitwise<Plain<uint8_t>>(how);
  return bitwise ? bitwise : find_real<Plain<T>>(how);
}

Kernel find_boolean(Reduction how) {
  if (how == Reduction::sum || how == Reduction::max) how = Reduction::bor;
  if (how == Reduction::product || how == Reduction::min) how = Reduction::band;
  return find_bitwise<Boolean>(how);
}

Kernel find(Dtype dtype, Reduction how) {
  // clang-format off
  switch (dtype) {
    case Dtype::boolean:    return find_boolean(how);
    case Dtype::int8:       return find_integer<int8_t>(how);
    case Dtype::uint8:      return find_integer<uint8_t>(how);
    case Dtype::int16:      return find_integer<int16_t>(how);
    case Dtype::uint16:     return find_integer<uint16_t>(how);
    case Dtype::int32:      return find_integer<int32_t>(how);
    case Dtype::uint32:     return find_integer<uint32_t>(how);
    case Dtype::int64:      return find_integer<int64_t>(how);
    case Dtype::uint64:     return find_integer<uint64_t>(how);
    case Dtype::float16:    return find_real<Float16>(how);
    case Dtype::bfloat16:   return find_real<Bfloat16>(how);
    case Dtype::float32:    return find_real<Plain<float>>(how);
    case Dtype::float64:    return find_real<Plain<double>>(how);
    case Dtype::complex32:  return find_complex<Float16>(how);
    case Dtype::complex64:  return find_complex<Plain<float>>(how);
    case Dtype::complex128: return find_complex<Plain<double>>(how);
    case Dtype::float8_e4m3fn: return find_real<Float8<3>>(how);
    case Dtype::float8_e5m2:   return find_real<Float8<2>>(how);
    default:                return nullptr;
  }
  // clang-format on
}

}  // namespace

constinit const SimdLevel SHOAL_LEVEL{kLevelName, find, stream_copy, sum_rows, quantize};

}  // namespace shoal
