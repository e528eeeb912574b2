// On one host, each rank reduces its own block directly. Across many hosts, short blocks are packed and
// all-reduced, for few steps.
//
// Otherwise blocks are taken in `pieces`. In each `turn`, rail l serves the rank with local index turn + l on
// every host: each host reduces those ranks' pieces on its rail rank, and the rail reduces them round a ring.
// There is more than one turn only if hosts differ in size; then the rail passes the result to its owner.
#include "collectives/operations.h"
#include "collectives/patterns.h"

namespace shoal {
namespace {

constexpr size_t kMaxToPack = 64 * KiB;
constexpr size_t kScratch = 4 * MiB;

Task by_all_reduce(Context& context, const Layout& layout, Bytes output, Blocks inputs, size_t total,
                   Reducer reducer) {
  const Buffer packed(total);
  std::byte *next = packed.data(), *own = nullptr;
  for (int rank = 0; rank < layout.size(); ++rank) {
    if (rank == layout.rank) own = next;
    next = std::ranges::copy(inputs[rank], next).out;
  }
  Choice choice;
  const Call whole{.buffer = packed.span(), .reducer = reducer};
  co_await all_reduce(context, layout, whole, choice);
  std::copy_n(own, output.size(), output.data());
}

Task in_two_levels(Context& context, const Layout& layout, Bytes output, Blocks inputs, Reducer reducer) {
  const Team& local = layout.local;
  const int hosts = layout.host_count(), own_host = layout.host_of[layout.rank];
  const bool in_rail = local.me < layout.rails;
  const size_t longest = std::ranges::max(inputs, {}, &Bytes::size).size();
  const size_t piece = std::min(longest, round_up(std::max(kScratch / hosts, 16 * KiB), 64));
  const Buffer scratch(in_rail ? hosts * piece : 0);
  Array<Bytes> to_rails(local.size()), sums(hosts);
  Message message;
  for (size_t offset = 0; offset < longest; offset += piece) {
    const Bytes own_output = clip(output, offset, piece);
    for (int turn = 0; turn < layout.max_per_host; turn += layout.rails) {
      for (int host = 0; host < hosts; ++host) {
        const std::vector<int>& owners = layout.hosts[host];
        for (int rail = 0; rail < layout.rails; ++rail) {
          const size_t owner = turn + rail;
          to_rails[rail] = owner < owners.size() ? clip(inputs[owners[owner]], offset, piece) : Bytes();
        }
        sums[host] = clip(scratch.span(), host * piece, to_rails[local.me].size());
        co_await direct_reduce(context, local, to_rails.span(), sums[host], reducer.partial());
      }
      if (in_rail) {
        const Bytes result = turn == 0 ? own_output : sums[own_host];
        co_await ring_reduce(context, layout.rail, sums.span(), result, reducer);
        if (turn > 0 && !result.empty()) context.send(message, local.ranks[turn + local.me], result);
      } else if (local.me >= turn && local.me < turn + layout.rails && !own_output.empty()) {
        context.receive(message, local.ranks[local.me - turn], own_output);
      }
      co_await context.wait(message);
    }
  }
}

}  // namespace

Task reduce_scatter(Context& context, const Layout& layout, const Call& call, Choice& choice) {
  const Blocks inputs = call.inputs.span();
  const Bytes output = call.buffer;
  const Reducer& reducer = call.reducer;
  if (layout.size() == 1) return copy(context, output, inputs[0]);
  if (layout.host_count() == 1) {
    const bool round_a_ring = settle(choice.up, Algorithm::direct) == Algorithm::ring;
    return (round_a_ring ? ring_reduce : direct_reduce)(context, layout.everyone, inputs, output, reducer);
  }
  size_t total = 0;
  for (Bytes block : inputs) total += block.size();
  settle(choice.out, total <= kMaxToPack && layout.size() > 2 ? Algorithm::all_reduce : Algorithm::ring);
  if (layout.max_per_host > 1) choice.up = choice.out == Algorithm::ring ? Algorithm::direct : choice.out;
  if (choice.out == Algorithm::all_reduce)
    return by_all_reduce(context, layout, output, inputs, total, reducer);
  if (choice.out == Algorithm::direct)
    return direct_reduce(context, layout.everyone, inputs, output, reducer);
  if (layout.max_per_host == 1) return ring_reduce(context, layout.everyone, inputs, output, reducer);
  return in_two_levels(context, layout, output, inputs, reducer);
}

}  // namespace shoal
