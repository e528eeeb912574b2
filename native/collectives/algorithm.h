// The algorithms that users can choose with SHOAL_SCALE_UP and SHOAL_SCALE_OUT.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shoal {

enum class Algorithm : uint8_t {
  automatic,
  direct,
  scatter,
  ring,
  tree,
  recursive_doubling,
  bruck,
  all_reduce,
  zero_copy,  // This one runs by itself where it can, and cannot be requested.
};

inline constexpr const char* kAlgorithmNames[] = {
    "default", "direct", "scatter", "ring", "tree", "recursive_doubling", "bruck", "all_reduce", "zero_copy"};

constexpr const char* name_of(Algorithm algorithm) { return kAlgorithmNames[static_cast<size_t>(algorithm)]; }

// How a collective moves data within a host (`scale_up`, for scale-up) and between hosts (`scale_out`, for
// scale-out). Before a call it holds the user's request. Afterwards it holds what ran, or `automatic` if
// nothing did.
struct Choice {
  Algorithm scale_up = Algorithm::automatic, scale_out = Algorithm::automatic;
};

// Replaces `automatic` with `preferred`, and returns the result.
constexpr Algorithm set_default(Algorithm& requested, Algorithm preferred) {
  return requested = requested == Algorithm::automatic ? preferred : requested;
}

}  // namespace shoal
