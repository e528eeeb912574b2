// Collectives on one host whose ranks all have their inputs in shared memory (base/shared_memory.h). Each
// rank reads the others' inputs where they are, and writes only its own output. The results have the same
// bits as those of direct_reduce().
#pragma once

#include "collectives/operations.h"
#include "collectives/patterns.h"

namespace shoal {

// Whether a call of `size` bytes is worth the exchange that finds out if the inputs are shared.
inline bool may_be_zero_copy(const Topology& topology, const Choice& choice, size_t size) {
  return size >= 1 * MiB && topology.host_count() == 1 && topology.size() > 1 &&
         choice.scale_up == Algorithm::automatic;
}

// Each runs `otherwise` instead unless every rank can map every input.
Task zero_copy_all_reduce(Context&, const Topology&, const Call&, Choice&, Implementation* otherwise);
Task zero_copy_reduce_scatter(Context&, const Topology&, const Call&, Choice&, Implementation* otherwise);
Task zero_copy_all_gather(Context&, const Topology&, const Call&, Choice&, Implementation* otherwise);

}  // namespace shoal
