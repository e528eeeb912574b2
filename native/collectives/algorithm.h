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
  all_reduce
};

inline constexpr const char* kAlgorithmNames[] = {
    "default", "direct", "scatter", "ring", "tree", "recursive_doubling", "bruck", "all_reduce"};

constexpr const char* name_of(Algorithm algorithm) { return kAlgorithmNames[static_cast<size_t>(algorithm)]; }

// How a collective moves data within a host (`up`) and between hosts (`out`). It gets what the user asked
// for, and leaves what it took: `automatic` then stands for a level that had no step of its own.
struct Choice {
  Algorithm up = Algorithm::automatic, out = Algorithm::automatic;
};

// The user's wish, or else `fitting`.
constexpr Algorithm settle(Algorithm& wish, Algorithm fitting) {
  return wish = wish == Algorithm::automatic ? fitting : wish;
}

}  // namespace shoal
