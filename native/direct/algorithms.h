// Turns a call into runs of the kernel, and across hosts also into a step on the links.
#pragma once

#include "direct/mailboxes.h"
#include "direct/pipeline.h"

namespace shoal::direct {

struct Plan {
  std::vector<Exchange> reductions;  // These run first, on the caller's stream.
  std::optional<Pipeline::Step> across;
  std::optional<Exchange> copy;  // This runs last.
};

// Whether the ranks of a host use kernels. Across hosts that needs equally many ranks on each.
inline bool uses_kernels(const Topology& topology) {
  return topology.host_count() == 1 || (topology.rails == topology.max_per_host && topology.rails > 1);
}

// Returns the bytes of device memory that plan() needs as its `scratch`.
size_t scratch_size(const Topology& topology, const Call& call);
Plan plan(const Topology& topology, const Call& call, std::byte* scratch);

}  // namespace shoal::direct
