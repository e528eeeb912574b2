// Two ranks of one host, or a few with a short buffer, each reduce the whole buffer in one exchange.
//
// Otherwise the buffer is taken in `chunks` that stay in the cache, and a chunk is split between the `rails`.
// A host reduces each rail's share on that rail's rank; the rail all-reduces it across hosts, by recursive
// doubling if it is short and round a ring if not; and the host's ranks hand each other their shares.
#include "collectives/operations.h"
#include "collectives/patterns.h"

namespace shoal {
namespace {

constexpr size_t kMaxForOneExchange = 32 * KiB;
constexpr size_t kMinShare = 8 * KiB;
constexpr size_t kLocalShare = 256 * KiB;
constexpr size_t kShareForEachHost = 1 * MiB;

// Cuts on cache lines, and so between elements. Blocks past the first `parts` are empty.
void split(Bytes whole, size_t parts, Array<Bytes>& blocks) {
  const size_t size = round_up(ceil_div(whole.size(), parts), 64);
  for (size_t index = 0; index < blocks.size(); ++index) blocks[index] = clip(whole, index * size, size);
}

Task in_one_exchange(Context& context, const Team& team, Bytes buffer, Reducer reducer) {
  Array<Bytes> whole(team.size());
  std::ranges::fill(whole, buffer);
  co_await direct_reduce(context, team, whole.span(), buffer, reducer);
}

// Member i gets the reduction of everyone's `shares[i]`, in place.
Task reduce_shares(Context& context, const Team& team, Blocks shares, Reducer reducer, Algorithm algorithm) {
  return (algorithm == Algorithm::ring ? ring_reduce : direct_reduce)(context, team, shares, shares[team.me],
                                                                      reducer);
}

Task hand_out_directly(Context& context, const Team& team, Blocks shares) {
  Array<Bytes> own(team.size());
  std::ranges::fill(own, shares[team.me]);
  co_await exchange(context, team, own.span(), shares);
}

Task hand_out(Context& context, const Team& team, Blocks shares, Algorithm algorithm) {
  return (algorithm == Algorithm::ring ? ring_gather : hand_out_directly)(context, team, shares);
}

Task across_hosts(Context& context, const Layout& layout, Bytes share, Reducer reducer, Algorithm algorithm) {
  const Team& rail = layout.rail;
  if (algorithm == Algorithm::recursive_doubling) {
    co_await doubling_reduce(context, layout.rail_steps, layout.rank, share, reducer);
  } else if (algorithm == Algorithm::direct) {
    co_await in_one_exchange(context, rail, share, reducer);
  } else {
    Array<Bytes> blocks(rail.size());
    split(share, rail.size(), blocks);
    co_await reduce_shares(context, rail, blocks.span(), reducer, algorithm);
    co_await hand_out(context, rail, blocks.span(), algorithm);
  }
}

Task in_two_levels(Context& context, const Layout& layout, Bytes buffer, Reducer reducer, Choice& choice) {
  const Team& local = layout.local;
  const bool one_host = layout.host_count() == 1;
  const size_t rails = std::clamp<size_t>(buffer.size() / kMinShare, 1, layout.rails);
  // Chunks keep a host's own steps in the cache. Without those they would only make the network wait.
  const bool is_whole =
      layout.max_per_host == 1 && (choice.out == Algorithm::ring || choice.out == Algorithm{});
  const size_t chunk =
      is_whole ? buffer.size() : rails * (one_host ? kLocalShare : layout.host_count() * kShareForEachHost);
  const size_t max_for_doubling = std::clamp<size_t>(layout.host_count() * 16 * KiB, 128 * KiB, 4 * MiB);
  const Algorithm wish = choice.out;
  if (layout.max_per_host > 1) settle(choice.up, Algorithm::scatter);
  Array<Bytes> shares(local.size());
  for (size_t offset = 0; offset < buffer.size(); offset += chunk) {
    const Bytes whole = clip(buffer, offset, chunk);
    split(whole, rails, shares);
    const Bytes share = shares[local.me];
    const Reducer within = one_host ? reducer : reducer.partial();
    if (local.size() > 1 && choice.up == Algorithm::direct) {
      co_await in_one_exchange(context, local, whole, within);
    } else if (local.size() > 1) {
      co_await reduce_shares(context, local, shares.span(), within, choice.up);
    }
    if (!one_host) {
      Algorithm across = wish;
      settle(across, shares[0].size() <= max_for_doubling ? Algorithm::recursive_doubling : Algorithm::ring);
      if (offset == 0) choice.out = across;
      if (!share.empty()) co_await across_hosts(context, layout, share, reducer, across);
    }
    if (local.size() > 1) co_await hand_out(context, local, shares.span(), choice.up);
  }
}

}  // namespace

Task all_reduce(Context& context, const Layout& layout, const Call& call, Choice& choice) {
  const int ranks = layout.size();
  if (ranks == 1) return {};
  const bool few_and_short = ranks <= Layout::kMaxForAllPairs && call.buffer.size() <= kMaxForOneExchange;
  const Algorithm fitting = ranks == 2 || few_and_short ? Algorithm::direct : Algorithm::scatter;
  if (layout.host_count() == 1 && settle(choice.up, fitting) == Algorithm::direct) {
    return in_one_exchange(context, layout.local, call.buffer, call.reducer);
  }
  return in_two_levels(context, layout, call.buffer, call.reducer, choice);
}

}  // namespace shoal
