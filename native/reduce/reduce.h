// Element-wise reduction of several arrays, with the same bits at every SIMD level.
//
// Sources are combined from first to last. Half types accumulate in float32 and round once. Every NaN result
// is the one canonical NaN, and min and max pass NaN on. Integers wrap, and their average is truncated.
#pragma once

#include <string_view>
#include <vector>

#include "reduce/kernel.h"

namespace shoal {

struct SimdLevel {
  const char* name;
  KernelFinder find;
};

// The levels this CPU can run, the best last.
std::vector<SimdLevel> supported_simd_levels();
const SimdLevel& simd_level();
// For the whole process; call it before any reduction.
void choose_simd_level(std::string_view name);

class Reducer {
 public:
  Reducer() = default;
  // Throws if `reduction` has no meaning for `dtype`. An average is over `ranks`.
  Reducer(Dtype dtype, Reduction reduction, int ranks, const SimdLevel& level = simd_level());

  // The same without an average's division, for sums that are not complete yet.
  Reducer partial() const {
    Reducer copy = *this;
    copy.divisor_ = 1;
    return copy;
  }

  // `to` may be one of the sources. `upcoming` is as long as they are, and is fetched into the cache.
  void operator()(std::byte* to, const std::byte* const* sources, size_t source_count, size_t size,
                  const std::byte* upcoming = nullptr) const;

 private:
  Kernel kernel_ = nullptr;
  int divisor_ = 1;
};

}  // namespace shoal
