#pragma once

#include "reduce/dtype.h"

namespace shoal {

struct KernelJob {
  std::byte* to;
  const std::byte* const* sources;
  size_t source_count;
  size_t size;  // in bytes
  int divisor;
  const std::byte* upcoming;
};

using Kernel = void (*)(const KernelJob&);
// Null where a reduction has no meaning.
using KernelFinder = Kernel (*)(Dtype, Reduction);

// kernels.cpp is compiled once for each of these, with that level's instructions.
Kernel find_baseline_kernel(Dtype, Reduction);
Kernel find_avx2_kernel(Dtype, Reduction);
Kernel find_avx512_kernel(Dtype, Reduction);

}  // namespace shoal
