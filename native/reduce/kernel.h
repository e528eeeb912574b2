#pragma once

#include "reduce/dtype.h"

namespace shoal {

// A copy, as long as the sources, that a kernel makes along the way. Its loads wait for memory while the
// reduction's wait for another core, so together they take little longer than either.
struct Carry {
  std::byte* to = nullptr;  // on a cache line
  const std::byte* from = nullptr;
  bool streaming = false;
};

struct KernelJob {
  std::byte* to;
  const std::byte* const* sources;
  size_t source_count;
  size_t size;  // in bytes
  int divisor;
  Carry carry;
};

using Kernel = void (*)(const KernelJob&);

struct SimdLevel {
  const char* name;
  Kernel (*find)(Dtype, Reduction);  // null where a reduction has no meaning
  void (*stream_copy)(std::byte* to, const std::byte* from, size_t size);
};

// kernels.cpp is compiled once for each of these, with that level's instructions.
extern const SimdLevel baseline_level, avx2_level, avx512_level;

}  // namespace shoal
