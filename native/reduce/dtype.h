#pragma once

#include <cstddef>
#include <cstdint>

namespace shoal {

enum class Dtype : uint8_t {
  boolean,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  complex32,
  complex64,
  complex128,
  float8_e4m3fn,
  float8_e5m2,
  // These can be moved but not reduced.
  float8_e4m3fnuz,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  float4_e2m1fn_x2,
};

struct DtypeInfo {
  const char* name;  // as torch and NumPy spell it
  size_t size;
};

inline constexpr DtypeInfo kDtypes[] = {
    {"bool", 1},
    {"int8", 1},
    {"uint8", 1},
    {"int16", 2},
    {"uint16", 2},
    {"int32", 4},
    {"uint32", 4},
    {"int64", 8},
    {"uint64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex32", 4},
    {"complex64", 8},
    {"complex128", 16},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
    {"float4_e2m1fn_x2", 1},
};

constexpr const DtypeInfo& info(Dtype dtype) { return kDtypes[static_cast<size_t>(dtype)]; }

enum class Reduction : uint8_t { sum, product, min, max, avg, band, bor, bxor };

inline constexpr const char* kReductionNames[] = {"sum", "product", "min", "max",
                                                  "avg", "band",    "bor", "bxor"};

constexpr const char* name_of(Reduction reduction) { return kReductionNames[static_cast<size_t>(reduction)]; }

}  // namespace shoal
