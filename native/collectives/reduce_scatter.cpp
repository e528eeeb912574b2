// On one host, each rank reduces its own block directly. Across hosts, short blocks are packed and
// all-reduced, which takes few steps.
//
// Long blocks are cut into chunks. A block's *owner* is the rank that gets its result. Rail r (see
// topology.h) serves the owners with local index `first_owner + r`. Each host reduces their chunks on its
// rank of that rail, and the rail then reduces on a ring. If hosts are equally large, `first_owner` stays 0,
// and a rail's ranks are the owners. Otherwise further rounds serve the other owners.
#include "collectives/operations.h"
#include "collectives/zero_copy.h"

namespace shoal {
namespace {

constexpr size_t kMaxBytesToPack = 64 * KiB;
constexpr size_t kScratch = 4 * MiB;

Task by_all_reduce(Context& context, const Topology& topology, Bytes output, Blocks inputs, size_t total,
                   Reducer reducer) {
  const Buffer packed(total);
  std::byte *next = packed.data(), *own = nullptr;
  for (int rank = 0; rank < topology.size(); ++rank) {
    if (rank == topology.rank) own = next;
    next = std::ranges::copy(inputs[rank], next).out;
  }
  Choice choice;
  const Call whole{.buffer = packed.span(), .reducer = reducer};
  co_await all_reduce(context, topology, whole, choice);
  std::copy_n(own, output.size(), output.data());
}

Task in_two_levels(Context& context, const Topology& topology, Bytes output, Blocks inputs, Reducer reducer) {
  const Team& local = topology.local;
  const int hosts = topology.host_count(), own_host = topology.host_of[topology.rank];
  const bool in_rail = local.me < topology.rails;
  const size_t longest = max_size(inputs);
  const size_t chunk = std::min(longest, round_up(std::max(kScratch / hosts, 16 * KiB), 64));
  const Buffer scratch(in_rail ? hosts * chunk : 0);
  Array<Bytes> to_rails(local.size()), sums(hosts);
  Message message;
  for (size_t offset = 0; offset < longest; offset += chunk) {
    const Bytes own_output = clip(output, offset, chunk);
    for (int first_owner = 0; first_owner < topology.max_per_host; first_owner += topology.rails) {
      for (int host = 0; host < hosts; ++host) {
        const std::vector<int>& owners = topology.hosts[host];
        for (int rail = 0; rail < topology.rails; ++rail) {
          const size_t owner = first_owner + rail;
          to_rails[rail] = owner < owners.size() ? clip(inputs[owners[owner]], offset, chunk) : Bytes();
        }
        sums[host] = clip(scratch.span(), host * chunk, to_rails[local.me].size());
        co_await direct_reduce(context, local, to_rails.span(), sums[host], reducer.partial());
      }
      if (in_rail) {
        const Bytes result = first_owner == 0 ? own_output : sums[own_host];
        co_await ring_reduce(context, topology.rail, sums.span(), result, reducer);
        if (first_owner > 0 && !result.empty())
          context.send(message, local.ranks[first_owner + local.me], result);
      } else if (local.me >= first_owner && local.me < first_owner + topology.rails && !own_output.empty()) {
        context.receive(message, local.ranks[local.me - first_owner], own_output);
      }
      co_await context.wait(message);
    }
  }
}

Task with_messages(Context& context, const Topology& topology, const Call& call, Choice& choice) {
  const Blocks inputs = call.inputs.span();
  const Bytes output = call.buffer;
  const Reducer& reducer = call.reducer;
  if (topology.size() == 1) return copy(context, output, inputs[0]);
  if (topology.host_count() == 1) {
    const bool round_a_ring = set_default(choice.scale_up, Algorithm::direct) == Algorithm::ring;
    return (round_a_ring ? ring_reduce : direct_reduce)(context, topology.everyone, inputs, output, reducer);
  }
  const size_t total = total_size(inputs);
  set_default(choice.scale_out,
              total <= kMaxBytesToPack && topology.size() > 2 ? Algorithm::all_reduce : Algorithm::ring);
  if (topology.max_per_host > 1)
    choice.scale_up = choice.scale_out == Algorithm::ring ? Algorithm::direct : choice.scale_out;
  if (choice.scale_out == Algorithm::all_reduce)
    return by_all_reduce(context, topology, output, inputs, total, reducer);
  if (choice.scale_out == Algorithm::direct)
    return direct_reduce(context, topology.everyone, inputs, output, reducer);
  if (topology.max_per_host == 1) return ring_reduce(context, topology.everyone, inputs, output, reducer);
  return in_two_levels(context, topology, output, inputs, reducer);
}

}  // namespace

Task reduce_scatter(Context& context, const Topology& topology, const Call& call, Choice& choice) {
  if (may_be_zero_copy(topology, choice, total_size(call.inputs.span())))
    return zero_copy_reduce_scatter(context, topology, call, choice, with_messages);
  return with_messages(context, topology, call, choice);
}

}  // namespace shoal
