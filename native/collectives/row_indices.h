// Loops that compute the index arrays of a dispatch, without checking bounds. They are in C++ because moving
// the rows empties the caches, after which one NumPy call costs more than a whole loop.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

namespace shoal {

using Indices = std::span<int64_t>;

// Fills a layout's send indices and counts, and returns the number of indices. Each rank has `local` experts.
inline size_t list_sends(std::span<const int32_t> experts, size_t top_k, int32_t local, Indices send_indices,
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
  for_each_send([&](size_t rank, size_t token) { send_indices[next[rank]++] = token; });
  return next.back();
}

// A token's metadata is `width` numbers: its position, `top_k` experts, and any weights. This rank's experts
// start at `first`. Writes each expert's local number, or -1 for another rank's, and counts the local ones.
inline void localize_experts(std::span<const int32_t> metadata, size_t width, size_t top_k, int64_t first,
                             Indices localized, Indices counts) {
  std::ranges::fill(counts, 0);
  for (size_t start = 0, at = 0; start < metadata.size(); start += width) {
    for (int32_t expert : metadata.subspan(start + 1, top_k)) {
      const size_t number = expert - first;
      const bool is_own = number < counts.size();
      localized[at++] = is_own ? number : -1;
      counts[is_own ? number : 0] += is_own;
    }
  }
}

// Gives each entry that is not -1 the `next` free row of its expert, and advances `next`.
inline void assign_rows(Indices experts, Indices next, Indices row_indices) {
  for (size_t entry = 0; entry < experts.size(); ++entry)
    row_indices[entry] = experts[entry] < 0 ? -1 : next[experts[entry]]++;
}

// Lists the token and the expert of each true entry of a routing map, and counts the entries by rank.
inline void list_map_entries(std::span<const char> map, size_t local, Indices tokens, Indices experts,
                             Indices counts) {
  const size_t per_rank = map.size() / counts.size();
  for (size_t rank = 0, found = 0; rank < counts.size(); ++rank) {
    const char *const start = map.data() + rank * per_rank, *const end = start + per_rank;
    counts[rank] = 0;
    for (const char* at = start; (at = static_cast<const char*>(std::memchr(at, 1, end - at))); ++at) {
      tokens[found] = (at - start) / local;
      experts[found++] = (at - start) % local;
      ++counts[rank];
    }
  }
}

}  // namespace shoal
