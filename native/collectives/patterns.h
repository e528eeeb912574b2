// The ways of moving data that the collectives are put together from. Lists have one block per member of the
// team, and outlive the task.
#pragma once

#include "collectives/context.h"
#include "collectives/layout.h"
#include "reduce/reduce.h"

namespace shoal {

using Blocks = std::span<const Bytes>;

// Copies in slices, so that a long copy holds nobody up.
Task copy(Context& context, Bytes to, Bytes from);

// Sends `inputs[i]` to member i, and receives `outputs[i]` from it. Empty blocks cause no message.
Task exchange(Context& context, const Team& team, Blocks inputs, Blocks outputs);

// Member i gets the reduction of everyone's `inputs[i]`, in team order and rounded once.
Task direct_reduce(Context& context, const Team& team, Blocks inputs, Bytes output, Reducer reducer);

// The same result round a ring, with partial results in the input's dtype.
Task ring_reduce(Context& context, const Team& team, Blocks inputs, Bytes output, Reducer reducer);

// Member i has `blocks[i]`; afterwards all have all.
Task ring_gather(Context& context, const Team& team, Blocks blocks);

// An all-reduce in place, in about log2(members) exchanges of the whole buffer.
Task doubling_reduce(Context& context, const std::vector<Step>& steps, int rank, Bytes buffer,
                     Reducer reducer);

// Passes a buffer down a tree, slice by slice.
Task relay(Context& context, const TreeNode& node, Bytes buffer, size_t slice);

}  // namespace shoal
