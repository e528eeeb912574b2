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

Task across_hosts(Strand& strand, const Layout& layout, Bytes share, Reducer reducer) {
  const Team& lane = layout.lane;
  if (share.size() <= std::clamp<size_t>(lane.size() * 16 * KiB, 128 * KiB, 4 * MiB)) {
    co_await doubling_reduce(strand, layout.lane_steps, layout.rank, share, reducer);
    co_return;
  }
  Array<Bytes> blocks(lane.size());
  split(share, lane.size(), blocks);
  co_await ring_reduce(strand, lane, blocks.span(), blocks[lane.me], reducer);
  co_await ring_gather(strand, lane, blocks.span());
}

Task in_two_levels(Strand& strand, const Layout& layout, Bytes buffer, Reducer reducer) {
  const Team& local = layout.local;
  const bool one_host = layout.host_count() == 1;
  const size_t lanes = std::clamp<size_t>(buffer.size() / kLeastShare, 1, layout.lanes);
  const size_t chunk = lanes * (one_host ? kLocalShare : layout.host_count() * kShareForEachHost);
  Array<Bytes> shares(local.size()), own(local.size());
  for (size_t offset = 0; offset < buffer.size(); offset += chunk) {
    split(clip(buffer, offset, chunk), lanes, shares);
    const Bytes share = shares[local.me];
    if (local.size() > 1) {
      co_await direct_reduce(strand, local, shares.span(), share, one_host ? reducer : reducer.partial());
    }
    if (!one_host && !share.empty()) co_await across_hosts(strand, layout, share, reducer);
    std::ranges::fill(own, share);
    if (local.size() > 1) co_await exchange(strand, local, own.span(), shares.span());
  }
}

}  // namespace

Task all_reduce(Strand& strand, const Layout& layout, Bytes buffer, Reducer reducer) {
  const int ranks = layout.size();
  if (ranks == 1) return {};
  const bool few_and_short = ranks <= Layout::kMostForAllPairs && buffer.size() <= kMostForOneExchange;
  if (layout.host_count() == 1 && (ranks == 2 || few_and_short)) {
    return in_one_exchange(strand, layout.local, buffer, reducer);
  }
  return in_two_levels(strand, layout, buffer, reducer);
}

}  // namespace shoal
