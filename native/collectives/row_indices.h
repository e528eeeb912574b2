// The index arrays of a hop. With caches cold from the rows, each call of NumPy costs more than a loop here.
// Callers vouch for the numbers, and give outputs that are long enough.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

namespace shoal {

using Indices = std::span<int64_t>;

// Lists by rank the tokens that want one of its `local` experts, and gives the length of that list.
inline size_t list_sends(std::span<const int32_t> experts, size_t top_k, int32_t local, Indices sent,
                         Indices counts) {
  auto for_each_send = [&](auto visit) {
    std::vector<int64_t> last_token(counts.size(), -1);
    for (size_t first = 0, token = 0; first < experts.size(); first += top_k, ++token) {
      for (int32_t expert : experts.subspan(first, top_k)) {
        if (expert < 0 || last_token[expert / local] == static_cast<int64_t>(token)) continue;
        last_token[expert / local] = token;
        visit(expert / local, token);
      }
    }
  };
  std::ranges::fill(counts, 0);
  for_each_send([&](size_t rank, size_t) { ++counts[rank]; });
  std::vector<int64_t> next(counts.size());
  std::exclusive_scan(counts.begin(), counts.end(), next.begin(), int64_t{0});
  for_each_send([&](size_t rank, size_t token) { sent[next[rank]++] = token; });
  return next.back();
}

// A label is `width` numbers, of which `top_k` after the first are experts. Those from `first` on, one for
// each of the `counts`, are this rank's and get their local number; the others get -1.
inline void keep_own(std::span<const int32_t> labels, size_t width, size_t top_k, int64_t first, Indices own,
                     Indices counts) {
  std::ranges::fill(counts, 0);
  for (size_t label = 0, at = 0; label < labels.size(); label += width) {
    for (int32_t expert : labels.subspan(label + 1, top_k)) {
      const size_t number = expert - first;
      const bool is_own = number < counts.size();
      own[at++] = is_own ? number : -1;
      counts[is_own ? number : 0] += is_own;
    }
  }
}

// Gives each entry that is not -1 the `next` row of its expert, and moves that on.
inline void place_by_expert(Indices experts, Indices next, Indices places) {
  for (size_t entry = 0; entry < experts.size(); ++entry)
    places[entry] = experts[entry] < 0 ? -1 : next[experts[entry]]++;
}

// Lists the token and the expert of each wish in [ranks, most tokens, local experts], and counts them by
// rank.
inline void list_wishes(std::span<const char> wishes, size_t local, Indices tokens, Indices experts,
                        Indices counts) {
  const size_t per_rank = wishes.size() / counts.size();
  for (size_t rank = 0, found = 0; rank < counts.size(); ++rank) {
    const char *const start = wishes.data() + rank * per_rank, *const end = start + per_rank;
    counts[rank] = 0;
    for (const char* at = start; (at = static_cast<const char*>(std::memchr(at, 1, end - at))); ++at) {
      tokens[found] = (at - start) / local;
      experts[found++] = (at - start) % local;
      ++counts[rank];
    }
  }
}

}  // namespace shoal
