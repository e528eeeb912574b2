// Blocks are cut into slices that fit the cache. For each slice, a member sends inputs[i] to each member i,
// and reduces what it receives in one pass over the link's memory. `depth` slices are in flight at once, so
// that nobody waits for a member that is slightly behind. Where it can, the same pass also copies a later
// slice into the next member's shared memory.
#include "collectives/patterns.h"

namespace shoal {
namespace {

struct Pair {
  Message out, in;
};

}  // namespace

Task direct_reduce(Context& context, const Team& team, Blocks inputs, Bytes output, Reducer reducer) {
  const int members = team.size(), me = team.me, next = team.shifted(1);
  // Several threads need long slices, which the link can copy with several threads too.
  const bool is_parallel = context.threads > 1 && max_size(inputs) >= 512 * KiB;
  const size_t slice = is_parallel                                 ? 256 * KiB * context.threads
                       : members <= Topology::kMaxRanksForAllPairs ? 64 * KiB
                                                                   : 16 * KiB;
  const size_t slices = ceil_div(max_size(inputs), slice);
  // No reduction overlaps the copies of the first `depth` slices, so two ranks with short blocks use few.
  const size_t depth = std::min<size_t>(slices, is_parallel ? 2 : members > 2 ? 4 : slices > 16 ? 2 : 1);
  SmallArray<Pair, 2> pairs(depth * (members - 1));
  SmallArray<const std::byte*, 8> sources(members);
  auto pair_with = [&](int member, size_t index) -> Pair& {
    return pairs[index % depth * (members - 1) + member - (member > me)];
  };
  auto post = [&](size_t index, bool next_has_slice) {
    const size_t own_size = clip(inputs[me], index * slice, slice).size();
    for (int distance = 1; distance < members; ++distance) {
      const int member = team.shifted(distance);
      const Bytes theirs = clip(inputs[member], index * slice, slice);
      if (!theirs.empty() && !(next_has_slice && distance == 1))
        context.send(pair_with(member, index).out, team.ranks[member], theirs);
      if (own_size > 0) context.receive_loan(pair_with(member, index).in, team.ranks[member], own_size);
    }
  };

  for (size_t index = 0; index < depth; ++index) post(index, /*next_has_slice=*/false);
  for (size_t index = 0; index < slices; ++index) {
    for (int member = 0; member < members; ++member) {
      if (member == me) continue;
      co_await context.wait(pair_with(member, index).in);
      co_await context.wait(pair_with(member, index).out);  // `output` may be the memory that is sent.
    }
    Slot slot;
    if (const Bytes own = clip(inputs[me], index * slice, slice); !own.empty()) {
      const Bytes later = members > 1 ? clip(inputs[next], (index + depth) * slice, slice) : Bytes();
      if (!is_parallel && own.size() == slice && later.size() == slice)
        slot = context.borrow(team.ranks[next], slice);
      for (int member = 0; member < members; ++member) {
        sources[member] = member == me ? own.data() : pair_with(member, index).in.loan->data;
      }
      const Bytes result = output.subspan(index * slice, own.size());
      if (is_parallel) {
        reduce_in_parallel(context, reducer, result, sources.span());
      } else {
        reducer(result.data(), sources.data(), members, own.size(),
                {slot.data, later.data(), slot.streaming});
      }
      if (slot.data) context.commit(team.ranks[next], slice);
      for (int member = 0; member < members; ++member) {
        if (member != me) pair_with(member, index).in.loan.reset();
      }
    }
    if (index + depth >= slices) continue;
    post(index + depth, slot.data);
    co_await context.yield();
  }
}

}  // namespace shoal
