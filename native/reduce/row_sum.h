// The kernel of sum_rows(). Like formats.h, it is for kernels.cpp alone.
#pragma once

#include <type_traits>

#include "reduce/formats.h"
#include "reduce/kernel.h"

namespace shoal {
namespace {

constexpr size_t kRowLine = 64;
constexpr size_t kVectorsInLine = kRowLine / kWidth;

// The offset in a wide row (see Term) of one part of a widened vector. All SIMD levels get the same layout.
template <class Format>
constexpr size_t wide_offset(size_t vector, size_t part) {
  if (!std::is_same_v<Format, Bfloat16>) return (vector * Format::kParts + part) * kWidth;
  return (vector / kVectorsInLine * 2 + part) * kRowLine + vector % kVectorsInLine * kWidth;
}

template <class Format, size_t kVectors>
struct Totals {
  Floats values[kVectors][Format::kParts] = {};

  template <bool kIsWide, bool kIsWeighted>
  [[gnu::always_inline]] void add(const std::byte* from, float weight) {
#pragma GCC unroll 4
    for (size_t vector = 0; vector < kVectors; ++vector) {
      if (vector % kVectorsInLine == 0) {
        // Prefetch into L2, which allows more outstanding misses than L1.
        for (int part = 0; part < (kIsWide ? Format::kParts : 1); ++part)
          __builtin_prefetch(from + 2048 + (part * kVectors + vector) * kWidth, 0, 2);
      }
      Floats term[Format::kParts];
      if (!kIsWide) Format::load(from + vector * kWidth, term);
      for (int part = 0; part < Format::kParts; ++part) {
        if (kIsWide) term[part] = read<Floats>(from + wide_offset<Format>(vector, part));
        values[vector][part] += kIsWeighted ? term[part] * weight : term[part];
      }
    }
  }

  [[gnu::always_inline]] void store_wide(std::byte* to) const {
#pragma GCC unroll 4
    for (size_t vector = 0; vector < kVectors; ++vector) {
      for (int part = 0; part < Format::kParts; ++part)
        write(to + wide_offset<Format>(vector, part), values[vector][part]);
    }
  }

  [[gnu::always_inline]] void store(std::byte* to, bool streaming) {
#pragma GCC unroll 4
    for (size_t vector = 0; vector < kVectors; ++vector) {
      for (Floats& value : values[vector]) value = value != value ? Floats{} + __builtin_nanf("") : value;
      std::byte rounded[kWidth];
      Format::store(rounded, values[vector]);
      streaming ? stream(to + vector * kWidth, read<Words>(rounded))
                : write(to + vector * kWidth, read<Words>(rounded));
    }
  }
};

template <class Format>
void sum_rows_of(const RowSum job) {
  constexpr size_t kVectors = 4, kStep = kVectors * kWidth;
  const bool streaming = job.streaming && reinterpret_cast<uintptr_t>(job.to) % kRowLine == 0;
  const Term* const end = job.terms + job.term_count;
  size_t at = 0;
  for (; at + kStep <= job.size; at += kStep) {
    Totals<Format, kVectors> totals;
    for (const Term* term = job.terms; term != end; ++term) {
      if (term->is_wide) {
        totals.template add<true, true>(term->row + Format::kParts * at, term->weight);
      } else if (term->weight == 1) {
        totals.template add<false, false>(term->row + at, 1);
      } else {
        totals.template add<false, true>(term->row + at, term->weight);
      }
    }
    job.is_wide ? totals.store_wide(job.to + Format::kParts * at) : totals.store(job.to + at, streaming);
  }
  if (streaming) end_streaming();
  // The last lines take the same code, padded with zeros.
  for (; at < job.size; at += kRowLine) {
    const size_t size = job.size - at < kRowLine ? job.size - at : kRowLine;
    Totals<Format, kVectorsInLine> totals;
    std::byte padded[kRowLine] = {};
    for (const Term* term = job.terms; term != end; ++term) {
      if (term->is_wide) {
        totals.template add<true, true>(term->row + Format::kParts * at, term->weight);
      } else {
        __builtin_memcpy(padded, term->row + at, size);
        totals.template add<false, true>(padded, term->weight);
      }
    }
    job.is_wide ? totals.store_wide(job.to + Format::kParts * at) : totals.store(padded, false);
    if (!job.is_wide) __builtin_memcpy(job.to + at, padded, size);
  }
}

void sum_rows(const RowSum& job) {
  if (job.dtype == Dtype::bfloat16) return sum_rows_of<Bfloat16>(job);
  job.dtype == Dtype::float16 ? sum_rows_of<Float16>(job) : sum_rows_of<Plain<float>>(job);
}

}  // namespace
}  // namespace shoal
