// Two ranks of one host, or a few with a short buffer, each reduce the whole buffer in one exchange.
//
// Otherwise the buffer is taken in `chunks` that stay in the cache, and a chunk is split between the `lanes`.
// A host reduces each lane's share on that lane's rank; the lane all-reduces it across hosts, by recursive
// doubling if it is short and round a ring if not; and the host's ranks hand each other their shares.
#include "collectives/collectives.h"

namespace shoal {
namespace {

constexpr size_t kMostForOneExchange = 32 * KiB;
constexpr size_t kLeastShare = 8 * KiB;
constexpr size_t kLocalShare = 256 * KiB;
constexpr size_t kShareForEachHost = 1 * MiB;

// Cuts on cache lines, and so between elements. Blocks past the first `parts` are empty.
void split(Bytes whole, size_t parts, Array<Bytes>& blocks) {
  const size_t size = round_up(ceil_div(whole.size(), parts), 64);
  for (size_t index = 0; index < blocks.size(); ++index) blocks[index] = clip(whole, index * size, size);
}

Task in_one_exchange(Strand& strand, const Team& team, Bytes buffer, Reducer reducer) {
  Array<Bytes> whole(team.size());
  std::ranges::fill(whole, buffer);
  co_await direct_reduce(strand, team, whole.span(), buffer, reducer);
}

// Member i gets the reduction of everyone's `shares[i]`, in place.
Task reduce_shares(Strand& strand, const Team& team, Blocks shares, Reducer reducer, Algorithm algorithm) {
  return (algorithm == Algorithm::ring ? ring_reduce : direct_reduce)(strand, team, shares, shares[team.me],
                                                                      reducer);
}

Task hand_out_directly(Strand& strand, const Team& team, Blocks shares) {
  Array<Bytes> own(team.size());
  std::ranges::fill(own, shares[team.me]);
  co_await exchange(strand, team, own.span(), shares);
}

Task hand_out(Strand& strand, const Team& team, Blocks shares, Algorithm algorithm) {
  return (algorithm == Algorithm::ring ? ring_gather : hand_out_directly)(strand, team, shares);
}

Task across_hosts(Strand& strand, const Layout& layout, Bytes share, Reducer reducer, Algorithm algorithm) {
  const Team& lane = layout.lane;
  if (algorithm == Algorithm::recursive_doubling) {
    co_await doubling_reduce(strand, layout.lane_steps, layout.rank, share, reducer);
  } else if (algorithm == Algorithm::direct) {
    co_await in_one_exchange(strand, lane, share, reducer);
  } else {
    Array<Bytes> blocks(lane.size());
    split(share, lane.size(), blocks);
    co_await reduce_shares(strand, lane, blocks.span(), reducer, algorithm);
    co_await hand_out(strand, lane, blocks.span(), algorithm);
  }
}

Task in_two_levels(Strand& strand, const Layout& layout, Bytes buffer, Reducer reducer, Choice& choice) {
  const Team& local = layout.local;
  const bool one_host = layout.host_count() == 1;
  const size_t lanes = std::clamp<size_t>(buffer.size() / kLeastShare, 1, layout.lanes);
  // Chunks keep a host's own steps in the cache. Without those they would only make the network wait.
  const bool is_whole =
      layout.most_per_host == 1 && (choice.out == Algorithm::ring || choice.out == Algorithm{});
  const size_t chunk =
      is_whole ? buffer.size() : lanes * (one_host ? kLocalShare : layout.host_count() * kShareForEachHost);
  const size_t most_for_doubling = std::clamp<size_t>(layout.host_count() * 16 * KiB, 128 * KiB, 4 * MiB);
  const Algorithm wish = choice.out;
  if (layout.most_per_host > 1) settle(choice.up, Algorithm::scatter);
  Array<Bytes> shares(local.size());
  for (size_t offset = 0; offset < buffer.size(); offset += chunk) {
    const Bytes whole = clip(buffer, offset, chunk);
    split(whole, lanes, shares);
    const Bytes share = shares[local.me];
    const Reducer within = one_host ? reducer : reducer.partial();
    if (local.size() > 1 && choice.up == Algorithm::direct) {
      co_await in_one_exchange(strand, local, whole, within);
    } else if (local.size() > 1) {
      co_await reduce_shares(strand, local, shares.span(), within, choice.up);
    }
    if (!one_host) {
      Algorithm across = wish;
      settle(across, shares[0].size() <= most_for_doubling ? Algorithm::recursive_doubling : Algorithm::ring);
      if (offset == 0) choice.out = across;
      if (!share.empty()) co_await across_hosts(strand, layout, share, reducer, across);
    }
    if (local.size() > 1) co_await hand_out(strand, local, shares.span(), choice.up);
  }
}

}  // namespace

Task all_reduce(Strand& strand, const Layout& layout, Bytes buffer, Reducer reducer, Choice& choice) {
  const int ranks = layout.size();
  if (ranks == 1) return {};
  const bool few_and_short = ranks <= Layout::kMostForAllPairs && buffer.size() <= kMostForOneExchange;
  const Algorithm fitting = ranks == 2 || few_and_short ? Algorithm::direct : Algorithm::scatter;
  if (layout.host_count() == 1 && settle(choice.up, fitting) == Algorithm::direct) {
    return in_one_exchange(strand, layout.local, buffer, reducer);
  }
  return in_two_levels(strand, layout, buffer, reducer, choice);
}

}  // namespace shoal
