#pragma once

#include <optional>

#include "collectives/call.h"
#include "collectives/context.h"
#include "collectives/topology.h"

namespace shoal {

// Another rank's call that does not fit this rank's.
struct Mismatch {
  int rank;
  Signature theirs;
  std::optional<uint64_t> bytes_sent;  // set if the signatures agree, but not the split between the two
};

// Ends with `mismatch` empty only if every rank has made the same call. If only other ranks see the
// difference, the task may never end here; their error then fails the group.
Task check_signature(Context& context, const Topology& topology, const Call& call,
                     std::optional<Mismatch>& mismatch);

}  // namespace shoal
