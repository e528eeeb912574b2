// The kernel of quantize(). Like formats.h, it is for kernels.cpp alone.
#pragma once

#include <type_traits>

#include "reduce/formats.h"
#include "reduce/kernel.h"

namespace shoal {
namespace {

// Returns the block's scale. It takes the same steps as ep/_fp8.py, so that both give the same bits.
template <class Format>
[[gnu::always_inline]] inline float quantize_block(std::byte* to, const std::byte* from, bool power_of_two) {
  constexpr size_t kLanes = kWidth / sizeof(float), kInVector = kLanes * Format::kParts;
  constexpr float kLargest = 448, kMinRange = 1e-4f;
  using Signed = Vector<int32_t>;
  Floats values[kScaledBlock / kInVector][Format::kParts];
  // Magnitudes are compared as integers, so that NaN counts as the largest.
  Signed ranges = (Signed)(Floats{} + kMinRange);
  for (size_t vector = 0; vector < kScaledBlock / kInVector; ++vector) {
    Format::load(from + vector * kWidth, values[vector]);
    for (const Floats& value : values[vector]) {
      const Signed magnitude = (Signed)value & 0x7fffffff;
      ranges = magnitude > ranges ? magnitude : ranges;
    }
  }
  int32_t widest = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) widest = ranges[lane] > widest ? ranges[lane] : widest;
  const float range = __builtin_bit_cast(float, widest);
  float scale = range / kLargest, factor = 1 / range * kLargest;
  if (power_of_two) {
    scale = __builtin_bit_cast(float, (__builtin_bit_cast(uint32_t, scale) + 0x7fffff) & 0x7f800000);
    factor = 1 / scale;
  }
  auto narrow = [&](Floats value) { return Float8<3>::narrow(value * factor); };
  using Halves = Vector<uint16_t, kWidth / 2>;
  for (const auto& parts : values) {
    if constexpr (std::is_same_v<Format, Bfloat16>) {
      write(to, __builtin_convertvector(narrow(parts[0]) | narrow(parts[1]) << 8, Halves));
    } else {
      for (int part = 0; part < Format::kParts; ++part) {
        const Halves codes = __builtin_convertvector(narrow(parts[part]), Halves);
        write(to + part * kLanes, __builtin_convertvector(codes, Vector<uint8_t, kLanes>));
      }
    }
    to += kInVector;
  }
  return scale;
}

template <class Format>
void quantize_of(Quantization job) {
  constexpr size_t kElement = sizeof(float) / Format::kParts;
  for (size_t row = 0; row < job.rows; ++row) {
    for (size_t left = job.channels, count; left > 0; left -= count) {
      count = left < kScaledBlock ? left : kScaledBlock;
      std::byte padded[kScaledBlock * kElement], codes[kScaledBlock];
      const bool is_short = count < kScaledBlock;
      if (is_short) {
        __builtin_memset(padded, 0, sizeof padded);
        __builtin_memcpy(padded, job.from, count * kElement);
      }
      for (size_t line = 0; line < sizeof padded; line += 64)
        __builtin_prefetch(job.from + line + 4096, 0, 2);
      *job.scales++ =
          quantize_block<Format>(is_short ? codes : job.to, is_short ? padded : job.from, job.power_of_two);
      if (is_short) __builtin_memcpy(job.to, codes, count);
      job.from += count * kElement;
      job.to += count;
    }
  }
}

void quantize(const Quantization& job) {
  if (job.dtype == Dtype::bfloat16) return quantize_of<Bfloat16>(job);
  job.dtype == Dtype::float16 ? quantize_of<Float16>(job) : quantize_of<Plain<float>>(job);
}

}  // namespace
}  // namespace shoal
