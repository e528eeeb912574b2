// How each dtype is loaded into a vector to compute on, and stored again. Only kernels.cpp includes this.
// Everything has internal linkage, so that the linker cannot mix up the code of different SIMD levels.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

namespace shoal {
namespace {

#if defined(__AVX512F__)
constexpr size_t kWidth = 64;
constexpr char kLevelName[] = "avx512";
#elif defined(__AVX2__)
constexpr size_t kWidth = 32;
constexpr char kLevelName[] = "avx2";
#elif defined(__x86_64__)
constexpr size_t kWidth = 16;
constexpr char kLevelName[] = "sse2";
#else
constexpr size_t kWidth = 16;
constexpr char kLevelName[] = "neon";
#endif

template <class T, size_t Width = kWidth>
using Vector [[gnu::vector_size(Width)]] = T;
using Floats = Vector<float>;
using Words = Vector<uint32_t>;

template <class V>
V read(const std::byte* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
void write(std::byte* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// A non-temporal store to an aligned address. Other cores may see it late, until end_streaming().
inline void stream(std::byte* to, Words value) {
#if defined(__AVX512F__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), (__m512i)value);
#elif defined(__AVX2__)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), (__m256i)value);
#elif defined(__x86_64__)
  _mm_stream_si128(reinterpret_cast<__m128i*>(to), (__m128i)value);
#else
  write(to, value);  // Arm cores notice a run of whole lines themselves.
#endif
}

inline void end_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// A format turns kWidth bytes into kParts vectors of Element, and back.
template <class T>
struct Plain {
  using Element = T;
  static constexpr int kParts = 1;
  static void load(const std::byte* from, Vector<T>* values) { values[0] = read<Vector<T>>(from); }
  static void store(std::byte* to, const Vector<T>* values) { write(to, values[0]); }
};

// Any byte but 0 is true.
struct Boolean : Plain<uint8_t> {
  static void load(const std::byte* from, Vector<uint8_t>* values) {
    values[0] = (Vector<uint8_t>)(read<Vector<uint8_t>>(from) != 0) & 1;
  }
};

// Even and odd elements are widened into separate vectors, which needs no shuffle.
struct Bfloat16 {
  using Element = float;
  static constexpr int kParts = 2;
  static void load(const std::byte* from, Floats* values) {
    const Words pairs = read<Words>(from);
    values[0] = (Floats)(pairs << 16);
    values[1] = (Floats)(pairs & 0xffff0000);
  }
  // To nearest, ties to even. A NaN here has 16 low zero bits, like its sources, and stays a NaN.
  static Words round(Floats value) { return (Words)value + 0x7fff + (((Words)value >> 16) & 1); }
  static void store(std::byte* to, const Floats* values) {
    using Halves = Vector<uint16_t>;
    const Halves is_odd = (Halves)(Words{} + 0xffff0000);
    write(to, is_odd != 0 ? (Halves)round(values[1]) : (Halves)(round(values[0]) >> 16));
  }
};

struct Float16 {
  using Element = float;
  using Halves = Vector<uint16_t, kWidth / 2>;
  static constexpr int kParts = 2;
  static void load(const std::byte* from, Floats* values) {
    values[0] = widen(read<Halves>(from));
    values[1] = widen(read<Halves>(from + kWidth / 2));
  }
  static void store(std::byte* to, const Floats* values) {
    write(to, narrow(values[0]));
    write(to + kWidth / 2, narrow(values[1]));
  }

#if defined(__AVX512F__)
  static Floats widen(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves); }
  static Halves narrow(Floats value) {
    return (Halves)_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT);
  }
#elif defined(__AVX2__)
  static Floats widen(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
  static Halves narrow(Floats value) { return (Halves)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
  static Floats widen(Halves halves) { return (Floats)vcvt_f32_f16((float16x4_t)halves); }
  static Halves narrow(Floats value) { return (Halves)vcvt_f16_f32((float32x4_t)value); }
#else
  static Floats widen(Halves halves) {
    const Words bits = __builtin_convertvector(halves, Words);
    const Words magnitude = (bits & 0x7fff) << 13;
    // The product moves the exponent's bias from 15 to 127, and normalises denormals.
    const Words finite = (Words)((Floats)magnitude * 0x1p112f);
    return (Floats)((bits & 0x8000) << 16 | (magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite));
  }
  static Halves narrow(Floats value) {
    const Words magnitude = (Words)value & 0x7fffffff;
    // At 0.5, a float32's last bit equals the smallest float16 denormal, so adding 0.5 does the rounding.
    const Words tiny = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;
    const Words normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    Words bits = magnitude < 0x38800000 ? tiny : normal;
    bits = magnitude >= 0x47800000 ? Words{} + 0x7c00 : bits;
    bits = magnitude > 0x7f800000 ? Words{} + 0x7e00 : bits;
    return __builtin_convertvector(bits | (((Words)value >> 16) & 0x8000), Halves);
  }
#endif
};

// Each byte of a word is widened into a separate vector. E4M3 has no infinity, so it saturates.
template <uint32_t kFractionBits>
struct Float8 {
  using Element = float;
  static constexpr int kParts = 4;
  static constexpr bool kHasInfinity = kFractionBits == 2;
  static constexpr uint32_t kShift = 23 - kFractionBits, kBias = kHasInfinity ? 15 : 7;
  static constexpr uint32_t kTop = kHasInfinity ? 0x7c : 0x7e, kNan = 0x7f;

  static Floats power_of_two(int exponent) { return (Floats)(Words{} + (uint32_t(127 + exponent) << 23)); }
  static Floats widen(Words bits) {
    const Words magnitude = bits & 0x7f;
    // The product moves the exponent's bias to 127, and normalises denormals.
    Words wide = (Words)((Floats)(magnitude << kShift) * power_of_two(127 - kBias));
    if (kHasInfinity) wide = magnitude == kTop ? Words{} + 0x7f800000 : wide;
    return (Floats)((bits & 0x80) << 24 | (magnitude > kTop ? Words{} + 0x7fc00000 : wide));
  }
  static Words narrow(Floats value) {
    const Words magnitude = (Words)value & 0x7fffffff;
    // At this number, a float32's last bit equals the smallest denormal, so adding it does the rounding.
    const Floats beside = power_of_two(kShift + 1 - kBias);
    const Words tiny = (Words)((Floats)magnitude + beside) - (Words)beside;
    const Words rounding = (1u << (kShift - 1)) - 1 + ((magnitude >> kShift) & 1);
    const Words normal = (magnitude - ((127 - kBias) << 23) + rounding) >> kShift;
    const Words bits = magnitude < (128 - kBias) << 23 ? tiny : normal > kTop ? Words{} + kTop : normal;
    return magnitude > 0x7f800000 ? Words{} + kNan : bits | (((Words)value >> 24) & 0x80);
  }
  static void load(const std::byte* from, Floats* values) {
    for (int part = 0; part < kParts; ++part) values[part] = widen(read<Words>(from) >> 8 * part);
  }
  static void store(std::byte* to, const Floats* values) {
    Words bytes{};
    for (int part = 0; part < kParts; ++part) bytes |= narrow(values[part]) << 8 * part;
    write(to, bytes);
  }
};

}  // namespace
}  // namespace shoal
