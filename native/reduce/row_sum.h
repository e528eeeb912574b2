// The kernel of sum_rows(). Like lanes.h, it is for kernels.cpp alone.
#pragma once

#include <type_traits>

#include "reduce/kernel.h"
#include "reduce/lanes.h"

namespace shoal {
namespace {

constexpr size_t kRowLine = 64;
constexpr size_t kVectorsInLine = kRowLine / kWidth;

// Where a vector's part lies in the two lines that a line widens to. It is the same at every SIMD level.
template <class Format>
constexpr size_t wide_offset(size_t vector, size_t part) {
  return std::is_same_v<Format, Bfloat16> ? part * kRowLine + vector * kWidth
                                          : (vector * Format::kParts + part) * kWidth;
}

// Only `size` bytes of the line at `at` are there, except in wide rows, which are padded.
template <class Format, bool kWhole>
[[gnu::always_inline]] inline void sum_line(const RowSum& job, size_t at, size_t size, bool streaming) {
  Floats total[kVectorsInLine][Format::kParts] = {};
  for (const Term* term = job.terms; term != job.terms + job.term_count; ++term) {
    const std::byte* from = term->row + (term->is_wide ? Format::kParts * at : at);
    __builtin_prefetch(from + 1024);
    std::byte padded[kRowLine] = {};
    if (!kWhole && !term->is_wide) from = static_cast<std::byte*>(__builtin_memcpy(padded, from, size));
#pragma GCC unroll 4
    for (size_t vector = 0; vector < kVectorsInLine; ++vector) {
      Floats values[Format::kParts];
      if (term->is_wide) {
        for (int part = 0; part < Format::kParts; ++part)
          values[part] = read<Floats>(from + wide_offset<Format>(vector, part));
      } else {
        Format::load(from + vector * kWidth, values);
      }
      for (int part = 0; part < Format::kParts; ++part) total[vector][part] += values[part] * term->weight;
    }
  }
  std::byte line[kRowLine];
#pragma GCC unroll 4
  for (size_t vector = 0; vector < kVectorsInLine; ++vector) {
    if (job.is_wide) {
      for (int part = 0; part < Format::kParts; ++part)
        write(job.to + Format::kParts * at + wide_offset<Format>(vector, part), total[vector][part]);
      continue;
    }
    for (Floats& value : total[vector]) value = value != value ? Floats{} + __builtin_nanf("") : value;
    Format::store(line + vector * kWidth, total[vector]);
    if (!kWhole) continue;
    std::byte* const to = job.to + at + vector * kWidth;
    const Words result = read<Words>(line + vector * kWidth);
    streaming ? stream(to, result) : write(to, result);
  }
  if (!kWhole && !job.is_wide) __builtin_memcpy(job.to + at, line, size);
}

template <class Format>
void sum_rows_of(const RowSum job) {
  const bool streaming = job.streaming && reinterpret_cast<uintptr_t>(job.to) % kRowLine == 0;
  size_t at = 0;
  for (; at + kRowLine <= job.size; at += kRowLine) sum_line<Format, true>(job, at, kRowLine, streaming);
  if (at < job.size) sum_line<Format, false>(job, at, job.size - at, false);
  if (streaming) end_streaming();
}

void sum_rows(const RowSum& job) {
  if (job.dtype == Dtype::bfloat16) return sum_rows_of<Bfloat16>(job);
  job.dtype == Dtype::float16 ? sum_rows_of<Float16>(job) : sum_rows_of<Plain<float>>(job);
}

}  // namespace
}  // namespace shoal
